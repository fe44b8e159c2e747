"""A classifier's older formats, and the experiments that stood for classifiers before it existed.

An experiment with one closed-form head is read as a classifier, and becomes one at its next change. It kept no digests,
so the examples that it learned are unrecorded: they cannot be recognised or forgotten one by one.
"""

import hashlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cl_jax.config.schema import settings_that
from cl_jax.errors import InputError
from cl_jax.storage.digests import combined, digest_of, ranks_among_equals
from cl_jax.storage.files import Content, listed, read_json, reading
from cl_jax.storage.folder import Arrays, Folder, Version, VersionMigrations, new_entry

UNRECORDED_EXAMPLE = (
    "has no digest. This folder was stored by an earlier release, and the rows that it learned "
    "then cannot be forgotten: learn the remaining rows into a new folder"
)
UNRECORDED_SOURCE = (
    "{source} holds examples that {folder} learned as an experiment, which kept no digests to skip or move "
    "them by. Give only new rows, or learn all the data into a new folder"
)

# Each head of an experiment has a setting with the regularisers that it chose from, except ncm.
REGULARISERS = {"ncm": "", "slda": "slda.shrinkages", "fecam": "fecam.shrinkages", "ranpac": "ranpac.ridges"}
CONVERTED_RELEASES = ("0.1.", "0.2.")  # The experiments of later ones go on as experiments.
# An experiment with any of these settings does not learn the user's own frozen features.
UNSUITED = ("model", "backbone.rank", "benchmark", "task_order", "data.show_examples")
BACKBONE_SETTINGS = (
    "backbone.crop",
    "backbone.size",
    "backbone.precision",
    "data.channels",
    "data.pixel_range",
    "text",
)


def _note_how_rows_were_learned(facts: Content, arrays: Arrays) -> tuple[Content, Arrays]:
    """Turn format 1 into 2, which gives each example an id and a reading, and keeps the hits of cross-validation.

    In format 1 all rows were read alike.
    """
    kind, inputs = facts["inputs"]
    digests = arrays["ledger/digests"]
    ids = digests
    if kind == "table" or (kind == "arrays" and inputs["kind"] != "images"):
        keys = combined(digests, arrays["ledger/sources"])
        ids = combined(keys, ranks_among_equals(keys))
    zeros = np.zeros(len(digests), np.uint64)
    arrays = arrays | {"ledger/ids": ids, "ledger/others": zeros, "ledger/readings": zeros, "hits": np.zeros(0, bool)}
    if kind == "arrays":
        arrays["inputs/sizes"] = np.zeros(0, int)
    if kind == "table":
        facts = _with_digested_categories(facts, is_empty=not len(digests))
        for key in ("ids", "columns", "values", "spellings"):
            arrays[f"inputs/rare/{key}"] = np.zeros(0, np.uint64)
    return facts, arrays


def _with_digested_categories(facts: Content, is_empty: bool) -> Content:
    """Replace the names of a table's categories by digests. In format 1, each category had a named feature."""
    kind, inputs = facts["inputs"]
    head_name, head = facts["head"]
    features = []
    names = []
    for (column, part), name in zip(inputs["features"], head["names"], strict=True):
        column_key, share, _ = json.loads(name)
        value = combined(np.array([digest_of(part.encode())], np.uint64), digest_of(column_key.encode()))
        seed = hashlib.sha256(name.encode()).hexdigest()
        features.append([column, share, int(value[0]), seed, is_empty])
        names.append(json.dumps([column_key, share, seed]))
    readings = [[0, [inputs["schema"], inputs["columns"]]]]
    # A model with no example is a shard, or has forgotten all. It keeps its decisions, as it did.
    inputs = inputs | {"features": features, "readings": readings, "is_settled": is_empty}
    return facts | {"inputs": [kind, inputs], "head": [head_name, head | {"names": names}]}


STEPS: VersionMigrations = (_note_how_rows_were_learned,)


def can_convert(path: Path) -> bool:
    """Return whether an old experiment has one closed-form head on the user's frozen features, and no task label."""
    try:
        results = read_json(path / "results.json")
    except InputError:
        return False
    config = results["config"]
    is_single_run = len(results["runs"]) == 1 and not results["custom"]
    is_unsuited = any(config.get(key) for key in UNSUITED)
    is_one_head = is_single_run and config["method"] in REGULARISERS and config["scenario"] == "class"
    return is_one_head and not is_unsuited and results["versions"]["cl_jax"].startswith(CONVERTED_RELEASES)


def latest_version(folder: Folder) -> Version:
    """Return the latest version of a classifier, or of an experiment that can be converted, in today's format."""
    if folder.product == "classifier":
        return folder.read_version(folder.history[-1], STEPS)
    facts, arrays = _from_experiment(folder.path)
    for step in STEPS:
        facts, arrays = step(facts, arrays)
    return Version(facts, arrays)


def history_to_extend(folder: Folder) -> list[Content]:
    """Return the history that a change follows. An experiment's begins with its sums. The caller holds the lock."""
    if folder.product != "experiment":
        return folder.history
    file = folder.write_version(latest_version(folder), STEPS)
    return [new_entry([], "convert", "took over an experiment's sums", file=file)]


def was_learned_unrecorded(path: Path, compute_features: Callable[[], np.ndarray]) -> bool:
    """Return whether the experiment learned the source with these features, as the examples that it kept show."""
    samples = []
    for file in listed(path / "kept"):
        if file.match("source-*.npz"):
            sample = _read_arrays(file, "x_train")["x_train"][:20]
            if len(np.unique(sample, axis=0)) > 1:
                samples.append(sample.reshape(len(sample), -1))
    if not samples:
        return False
    features = compute_features()

    def is_in_source(row: np.ndarray) -> bool:
        return bool(np.isclose(features, row, rtol=1e-3, atol=1e-4).all(axis=1).any())

    return any(all(map(is_in_source, sample)) for sample in samples)


def _from_experiment(path: Path) -> Version:
    """Return an experiment's last finished model as a version of format 1. Its priors stay equal, as they were."""
    from cl_jax.storage.checkpoints import Checkpoints

    results = read_json(path / "results.json")
    checkpoint = Checkpoints(path / results["checkpoints"][0]).serving()
    if checkpoint is None:
        raise InputError(f"{path} has no intact checkpoint of its finished tasks: run its training command again")
    about = checkpoint.record["about"]
    config = about["config"]
    class_names: dict[int, str] = {}  # The head's output units are the keys.
    for task in about["tasks"][: checkpoint.record["cursor"]["task"]]:
        class_names.update(zip(task["outputs"], task["classes"], strict=True))

    width = int(np.prod(about["preprocessing"]["shape"]))
    head_facts, head_arrays = _head(config, checkpoint.arrays, list(class_names), width)
    input_kind, input_facts, input_arrays = _inputs(path, config, about["preprocessing"])
    facts = {
        "options": _options(config),
        "classes": [list(class_names.values()), [False] * len(class_names)],
        "merges_names": config["data.merge_names"],
        "head": [config["method"], head_facts],
        "inputs": [input_kind, input_facts],
    }
    threshold = checkpoint.record["record"].get("calibration", {}).get("threshold")
    arrays = {
        "novelties": np.array([] if threshold is None else [threshold]),
        "ledger/digests": np.zeros(0, np.uint64),
        "ledger/classes": np.zeros(0, np.int32),
        "ledger/sources": np.zeros(0, np.uint64),
    }
    arrays |= {f"head/{key}": array for key, array in head_arrays.items()}
    arrays |= {f"inputs/{key}": array for key, array in input_arrays.items()}
    return Version(facts, arrays)


def _options(config: Content) -> Content:
    """Return the estimator's parameters that stand for an experiment's settings."""
    keys = [*settings_that("for_classifier"), *REGULARISERS.values(), "ranpac.width"]
    return {
        "backbone": config["backbone"] or None,
        "head": config["method"],
        "text": config["text"] or None,
        "class_weight": "balanced",
        "temperature": None,
        "settings": {key: config[key] for key in keys if key in config and config[key] != []},
    }


def _head(config: Content, checkpoint: Arrays, units: list[int], width: int) -> tuple[Content, Arrays]:
    """Return the facts and the arrays of a head that has these output `units`, and `width` inputs."""
    from cl_jax.ops.calibration import SHARPNESSES

    method = config["method"]
    state = f"run/learner/state/{method}"
    body = "run/learner/shared/body"

    def total(name: str) -> np.ndarray:
        """Return a float32 sum together with what its rounding had lost."""
        return checkpoint[f"{state}/sums/{name}"].astype(float) + checkpoint[f"{state}/lost/{name}"]

    grams = []
    if f"{state}/sums/grams" in checkpoint:
        grams = list(total("grams")[0, units])
    elif f"{state}/sums/gram" in checkpoint:
        grams = [total("gram")]

    regularisers = list(config[REGULARISERS[method]]) if REGULARISERS[method] else [0.0]
    regulariser = regularisers[int(checkpoint[f"{state}/choice"])]
    sharpness = float(checkpoint[f"{body}/sharpness"])
    tested = float(checkpoint[f"{state}/held_out"])
    # The evidence favours the experiment's choice by so much that a few new examples cannot overturn it.
    is_other_regulariser = np.array(regularisers) != regulariser
    distances = np.log2(SHARPNESSES / sharpness) ** 2 + is_other_regulariser[:, None]

    facts = {
        "name": method,
        "names": [str(feature) for feature in range(width)],
        "temperature": None,
        "regularisers": regularisers,
        "regulariser": regulariser,
        "sharpness": sharpness,
        "tested": tested,
    }
    arrays = {
        "counts": total("counts")[0, units].round(),
        "totals": total("sums")[0, units],
        "triangles": np.array([_upper_triangle(gram) for gram in grams]),
        "drawn": checkpoint.get(f"{body}/drawn", np.zeros((0, 0))).astype(float),
        "evidence": -0.05 * tested * distances,
    }
    return facts, arrays


def _upper_triangle(matrix: np.ndarray) -> np.ndarray:
    return np.concatenate([row[diagonal:] for diagonal, row in enumerate(matrix)])


def _inputs(path: Path, config: Content, spec: Content) -> tuple[str, Content, Arrays]:
    """Return the kind, the facts and the arrays of the inputs that an experiment's preprocessing stands for."""
    if not config["backbone"]:
        return "arrays", spec, {}
    facts = {
        "name": config["backbone"],
        "identity": spec["backbone"],
        "width": spec["shape"][0],
        "settings": {key: config[key] for key in BACKBONE_SETTINGS},
        "decoder": spec["decoder"],
    }
    filters = {}
    if config["backbone"].lower() == "patches":
        filters = _read_arrays(path / "kept" / "patches.npz", "filters.weight", "filters.bias")
    return "backbone", facts, filters


def _read_arrays(file: Path, *keys: str) -> Arrays:
    try:
        with reading(file), np.load(file, allow_pickle=False) as archive:
            return {key: archive[key] for key in keys}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is missing or damaged ({error})") from error
