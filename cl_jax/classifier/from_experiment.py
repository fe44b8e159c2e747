"""Taking over the sums of an experiment with a closed-form head, so that it goes on as a classifier.

Such a folder has no digests, so the rows that it has learned cannot be recognised or forgotten one by one.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier.classes import Classes
from cl_jax.classifier.inputs.arrays import ArrayInputs
from cl_jax.classifier.inputs.base import Inputs
from cl_jax.classifier.model import Model
from cl_jax.classifier.options import DEFAULTS, SETTINGS, config_of
from cl_jax.classifier.sources import Labelled
from cl_jax.config.schema import GENERAL, Config
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.arrays import read_npz
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.heads.choosing import HEADS, first_head
from cl_jax.heads.settings import HEAD_SETTINGS
from cl_jax.heads.sums import Sums
from cl_jax.storage.files import Content, read_json

BODY, STATE = "run/learner/shared/body/", "run/learner/state/"
UNSUITED = ("model", "backbone.rank", "benchmark", "task_order", "data.show_examples")


def can_convert(folder: Path) -> bool:
    """Return whether the folder holds one closed-form head on the user's own frozen features, with no task label."""
    try:
        results = read_json(folder / "results.json")
    except InputError:
        return False
    config, is_single = results["config"], len(results["runs"]) == 1 and not results["custom"]
    return (
        is_single and config["method"] in HEADS and config["scenario"] == "class" and not any(map(config.get, UNSUITED))
    )


def converted(folder: Path) -> tuple[Model, Content] | None:
    """Return the model and its options. Its priors stay equal, as they were."""
    if not can_convert(folder):
        return None
    from cl_jax.storage.checkpoints import Checkpoints

    results = read_json(folder / "results.json")
    if not (checkpoint := Checkpoints(folder / results["checkpoints"][0]).serving()):
        raise InputError(f"{folder} has no intact checkpoint of its finished tasks: run its training command again")
    about, arrays = checkpoint.record["about"], checkpoint.arrays
    stored, method, known = about["config"], about["config"]["method"], GENERAL | HEAD_SETTINGS
    given = {key: stored[key] for key in SETTINGS if key in stored and stored[key] not in (known[key].default, [])}
    options = DEFAULTS | {key: stored[key] or None for key in ("backbone", "text")}
    options |= {"head": method, "class_weight": "balanced", "settings": given}
    config = config_of(options)
    inputs = _inputs(folder, InputSpec.from_stored(about["preprocessing"]), config)

    tasks = about["tasks"][: checkpoint.record["cursor"]["task"]]
    units = {unit: name for task in tasks for unit, name in zip(task["outputs"], task["classes"], strict=True)}
    state = {key.removeprefix(f"{STATE}{method}/"): x for key, x in arrays.items()}
    sums = {key[5:]: x.astype(float) + state[f"lost/{key[5:]}"] for key, x in state.items() if key.startswith("sums/")}
    by_class = {key: x[0, [*units]] for key, x in sums.items() if key != "gram"}
    grams = by_class.get(
        "grams", sums["gram"][None] if "gram" in sums else np.zeros((0, *[sums["sums"].shape[-1]] * 2))
    )

    head: Any = first_head(method, inputs, config, None)
    head.sums = Sums(head.sums.kind, by_class["counts"].round(), by_class["sums"], np.triu(grams))
    head.names, head.drawn = inputs.names, arrays.get(f"{BODY}drawn", np.zeros((0, 0))).astype(float)
    head.regulariser, head.sharpness = head.regularisers[int(state["choice"])], float(arrays[f"{BODY}sharpness"])
    head.rest_on(int(state["held_out"]))
    threshold = checkpoint.record["record"].get("calibration", {}).get("threshold")
    classes = Classes((*units.values(),), (False,) * len(units))
    novelties = np.array([] if threshold is None else [threshold])
    return Model(inputs, head, classes, novelties=novelties, merges_names=config.data.merge_names), options


def repeats_experiment(folder: Path, model: Model, source: Labelled) -> bool:
    """Return whether the experiment had learned this source, which the validation examples that it kept show."""
    kept = [read_npz(path, Limits(), ("x_train",))["x_train"][:20] for path in folder.glob("kept/source-*.npz")]
    if not kept:
        return False
    examples = model.inputs.read(source.name, source.x, [], "learn")
    x = examples.features(np.arange(examples.size))
    samples = (own.reshape(len(own), -1) for own in kept if len(np.unique(own, axis=0)) > 1)
    return any(all(np.isclose(x, row, 1e-3, 1e-4).all(axis=1).any() for row in rows) for rows in samples)


def _inputs(folder: Path, spec: InputSpec, config: Config) -> Inputs:
    if not config.backbone.id:
        return ArrayInputs(spec)
    from cl_jax.classifier.inputs import backbone

    own = backbone.stored_settings(config)
    inputs = backbone.BackboneInputs(config.backbone.id, spec.backbone, spec.shape[0], own, spec.decoder)
    if config.backbone.id.lower() != "patches":
        return inputs
    filters = read_npz(folder / "kept" / "patches.npz", Limits(), ("filters.weight", "filters.bias"))
    return dataclasses.replace(inputs, filters=filters)
