"""Learning one source into a folder's model, and saying what happened."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier.folder import Stored
from cl_jax.classifier.from_experiment import repeats_experiment
from cl_jax.classifier.inputs.choosing import IMAGE_BACKBONE
from cl_jax.classifier.model import Learned, Model
from cl_jax.classifier.options import DEFAULTS, config_of, new_model
from cl_jax.classifier.sources import Labelled, read_labelled
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.data.preprocessing import fitting
from cl_jax.errors import InputError
from cl_jax.storage.files import Content

OF_A_FILE = ("label", "encoding", "data.max_gb", "data.resident_gb")  # These may differ from source to source.


def with_options(folder: Path, stored: Stored | None, flags: Content, settings: Settings) -> Content:
    """Return the options with those that a command gives. What decides the features cannot change.

    The column of texts can, and the stored model then reads the new one.
    """
    options = stored.options if stored else DEFAULTS
    merged = options | {key: value for key, value in flags.items() if value}
    merged["settings"] = (options["settings"] or {}) | settings
    merged["class_weight"] = None if merged["class_weight"] == "none" else merged["class_weight"]
    old, new = config_of(options).flat(), config_of(merged).flat()
    if stored:
        old |= {"head": stored.model.head.name, "backbone": getattr(stored.model.inputs, "name", "")}
        new |= {"head": merged["head"] or old["head"], "backbone": new["backbone"] or old["backbone"]}
        fixed = old.keys() - {*OF_A_FILE} - ({"text"} if old["backbone"] else set())
        if changed := [
            f"{key} was {old[key] or 'none'}, now {new[key]}" for key in sorted(fixed) if old[key] != new[key]
        ]:
            raise InputError(
                f"{folder} holds a classifier with other settings: {'; '.join(changed)}. Use another folder"
            )
        stored.model.inputs = stored.model.inputs.with_text(new["text"])
    return merged


def learn_source(
    folder: Path, name: str, origin: Any, model: Model | None, options: Content, notes: list[str]
) -> tuple[Model, Learned, list[str]]:
    """Return the model, which is made if there is none, what it learned, and that in words."""
    config = config_of(options)
    source, test = read_labelled(name, origin, model, config, notes)
    lines = []
    if not model:
        if not config.backbone.id and _are_picture_arrays(source, config):
            options["backbone"] = IMAGE_BACKBONE
            notes.append(f"no backbone was named, so this model uses {IMAGE_BACKBONE}")
        model = new_model(name, source.x, options, notes)
    is_first = not model.examples
    if model.unrecorded and repeats_experiment(folder, model, source):
        raise InputError(
            f"{name} holds examples that {folder} learned as an experiment, which kept no digests to skip or move "
            "them by. Give only new rows, or learn all the data into a new folder"
        )
    learned = model.learn(*source, notes)
    if is_first:
        lines += [f"Head: {model.head.name}. Inputs:", *(f"  {line}" for line in model.inputs.describe())]
    lines += [f"{name}: {learned.summary()}.", *(f"  {line}" for line in learned.details())]
    if test:
        shares, _ = model.predict(name, test.x, notes, model.biases(options["class_weight"]))
        right = model.classes.predicted[shares.argmax(axis=1)] == model.classes.with_labels(name, test.labels, [])[1]
        lines.append(
            f"  accuracy on its test split, which is not learned: {right.mean():.1%} of {len(right):,} examples"
        )
    return model, learned, lines


def _are_picture_arrays(source: Labelled, config: Config) -> bool:
    """Tiny pictures, and values that are not pixels, are classified as they are."""
    if getattr(source.x, "ndim", 0) < 3:
        return False
    spec = fitting.infer_spec(source.name, source.x, config, None, decoded=False)
    return bool(spec.pixel_range) and np.min(spec.shape[:2]) >= 28 and spec.shape[2] in (1, 3)
