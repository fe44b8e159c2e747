"""A table as an experiment's source: one column holds the labels, and the others, or one of texts, the inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.arrays import checked_targets
from cl_jax.data.preprocessing.columns import fit_columns, table_features
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.schema import Field, describe_schema, infer_schema, read_with_schema, users_decisions
from cl_jax.data.preprocessing.values import table_labels, table_texts, table_values
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table, read_table
from cl_jax.data.tasks.holdout import equal_groups
from cl_jax.data.tasks.source import Source, labelled_source
from cl_jax.errors import InputError


def table_source(
    name: str, origin: Any, config: Config, stored: InputSpec | None, grouped: bool = True
) -> tuple[Source, InputSpec | None]:
    """Return the source, and the spec with all that this table decides. With `--text` the inputs are the texts."""
    label = config.label
    limits = Limits.of(config)
    numeric = config.objective != "classification"
    if not label:
        header = read_table(name, origin, encoding=config.encoding, limits=limits).frame.columns
        raise InputError(f"{name} is a table: give --label, one of {', '.join(header[:30])}")
    known = stored.schema if stored else ()
    kinds, decimal = users_decisions(config)
    notes: list[str] = []
    texts = [*config.text_columns, *config.data.categorical]
    if not numeric:
        texts.append(label)
    table = read_with_schema(name, origin, known, texts, [label], config.encoding, limits)
    labels = table_labels(table, label, numeric, decimal)
    if numeric:
        labels = checked_targets(f"{name}: the column '{label}'", labels, config.objective)
    elif len(labels.categories) > max(20, len(labels) / 2):
        raise InputError(f"{name}: most rows have a '{label}' of their own. For numbers, give --objective regression")

    def split(inputs: Any) -> Source:
        rows = {"x_train": np.arange(len(table)), "y_train": labels}
        return labelled_source(name, rows, config, equal_groups(inputs) if grouped else None)

    if config.text:
        x = table_texts(table, config.text)
        source = split(x)
        spec = stored
        x_train = x[source.x_train]
        x_test = x[source.x_test]
        notes.append(f"the texts are read from {', '.join(map(repr, config.text_columns))} only")
    else:
        schema = infer_schema(table, label, known, {} if known else kinds, decimal, grows=not known)
        if not (values := table_values(table, schema)):
            raise InputError("; ".join([f"{name} has no column to learn from", *describe_schema(schema)]))
        source = split(values)
        columns = fit_columns(values, source.x_train, stored.columns if stored else ())
        limits.check(name, len(table), 4 * len(table) * sum(column.width for column in columns))
        x_train = table_features(name, columns, values, notes if stored else [], source.x_train)
        x_test = table_features(name, columns, values, [], source.x_test)
        spec = dataclasses.replace(stored or InputSpec("features", x_train.shape[1:]), schema=schema, columns=columns)
    return dataclasses.replace(source, x_train=x_train, x_test=x_test, notes=(*source.notes, *notes)), spec


def read_inputs(name: str, origin: Any, schema: Sequence[Field], config: Config, keep: Sequence[str] = ()) -> Table:
    """Read a table to predict on."""
    limits = Limits(config.data.max_gb)
    return read_with_schema(name, origin, schema, [*config.text_columns, *keep], (), config.encoding, limits)
