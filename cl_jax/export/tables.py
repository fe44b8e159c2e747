"""An exported table has one input for its columns of numbers, and another for those of categories."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.classifier.inputs.table import FLAG, TableInputs
from cl_jax.data.names import TRUTHS
from cl_jax.data.preprocessing.fitting import PRECISION_LOST
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.values import NO_CATEGORY
from cl_jax.errors import InputError
from cl_jax.export.graph import Graph, Inputs, described


class Categories(NamedTuple):
    texts: Sequence[str]
    places: Callable[[list[str]], Any]  # It gives -1 for a text that is unknown.


def experiment_table(spec: InputSpec, graph: Graph) -> Inputs:
    by_name = {column.name: column for column in spec.columns}
    columns = [by_name[name] for field in spec.schema for name in field.inputs]
    numbers = {own.name: (own.centre, own.scale) for own in columns if not own.slots}
    categories = {own.name: Categories([*own.spellings, *own.categories], own.places) for own in columns if own.slots}

    def features(values: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([own._replace(centre=0.0).features(values[own.name]) for own in spec.columns], 1)

    return _table(numbers, categories, features, graph)


def classifier_table(inputs: TableInputs, graph: Graph) -> Inputs:
    if not inputs.used:
        raise InputError("the model uses no column yet, since too few rows hold each value: learn more rows first")
    categorical = {field.name for field in inputs.schema if field.kind == "category"}
    numbers = {name: inputs.columns[name][1:3] for name in inputs.used if name not in categorical}
    categories = {
        name: Categories(inputs.texts(name), partial(inputs.places, name))
        for name in inputs.used
        if name in categorical
    }

    def features(values: dict[str, jax.Array]) -> jax.Array:
        places = np.arange(len(inputs.features), dtype=np.float32)
        x: Any = sum(FLAG * (values[name][:, None] == places) for name in categories)
        for name, (_, scale) in numbers.items():
            missing = jnp.isnan(values[name])
            squashed = jnp.arcsinh(jnp.where(missing, 0, values[name]) / (scale or np.inf))
            for place, feature in zip(inputs.number_places(name), (FLAG * ~missing, squashed), strict=True):
                x += feature[:, None] * (places == place)
        return x

    return _table(numbers, categories, features, graph)


def _table(
    numbers: dict[str, Any], categories: dict[str, Categories], features: Callable[..., jax.Array], graph: Graph
) -> Inputs:
    """`numbers` has each one's centre and scale. `features` takes the centred numbers and the categories' places."""
    declared, parts, names = [], [], [*numbers, *categories]
    if numbers:
        # Such values as Unix times differ only in digits that float32 would drop, until they are centred.
        is_coarse = any(abs(centre) > PRECISION_LOST * scale > 0 for centre, scale in numbers.values())
        declared.append(described("features", np.float64 if is_coarse else np.float32, ["N", len(numbers)]))
        centres = np.array([centre for centre, _ in numbers.values()])
        parts.append(graph.cast(graph.add("Sub", graph.cast("features", np.float64), centres), np.float32))
    if categories:
        declared.append(described("categories", object, ["N", len(categories)]))
        parts += [_places(graph, index, own) for index, own in enumerate(categories.values())]
    batches = {graph.add("Concat", *parts, axis=1): jax.ShapeDtypeStruct((len(names),), np.float32)}
    facts = {key: json.dumps([*own]) for key, own in {"features": numbers, "categories": categories}.items() if own}
    return Inputs(declared, batches, lambda _, x: features({name: x[:, at] for at, name in enumerate(names)}), facts)


def _places(graph: Graph, index: int, categories: Categories) -> str:
    """Look a column up in any letter case.

    Only the C locale exists on every machine, and it lowers only ASCII, so other letters are listed in each case.
    """
    cases = (str, str.strip, str.lower, str.upper, str.title, str.capitalize)
    spelled = [case(text) for text in (*categories.texts, "", *NO_CATEGORY, *TRUTHS) for case in cases]
    places = map(float, categories.places(spelled))
    known = dict(zip((text.encode().lower().decode() for text in spelled), places, strict=True))
    cells = graph.add("Gather", "categories", np.int64(index), axis=1)
    lowered = graph.add("StringNormalizer", cells, case_change_action="LOWER", is_case_sensitive=1, locale="C")
    table: dict[str, Any] = {"keys_strings": [*known], "values_floats": [*known.values()], "default_float": -1.0}
    return graph.add("Unsqueeze", graph.add("LabelEncoder", lowered, domain="ai.onnx.ml", **table), [1])
