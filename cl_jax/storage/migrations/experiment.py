"""What earlier releases stored of an experiment: its settings, inputs, sources and results.

Those releases held out examples row by row, and may have rounded a source's values or spelled its classes in another
way. So today's readers give such a source another fingerprint, and it is known by what the run kept of it.
"""

import dataclasses
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cl_jax.storage.disk import chunks
from cl_jax.storage.files import Content, is_present, reading

GENERAL: Content = {
    "model": "",
    "backbone": "",
    "label": "",
    "text": "",
    "encoding": "",
    "task_sizes": [],
    "augment": [],
    "objective": "classification",
    "stream": "none",
    "model.init": "xavier",
    "data.ignore": [],
    "data.categorical": [],
    "data.numeric": [],
    "data.test_every": 1,
    "data.kind": "auto",
    "data.pixel_range": 0,
    "data.decimal": "auto",
    "data.merge_names": False,
    "data.show_examples": True,
    "data.calibrate": False,
    "data.resident_gb": 1.0,
    "backbone.crop": False,
    "backbone.size": 0,
    "backbone.rank": 0,
    "backbone.precision": "float32",
    "stream.visits": 1,
    "stream.disjoint": 0.5,
    "stream.blur": 0.1,
    "stream.spread": 0.5,
    "stream.evaluations": 20,
    "stream.test_examples": 1000,
    "train.keep_statistics": False,
    "train.balance_tail": False,
    "train.join_batches": False,
    "train.milestones": [],
    "train.first_milestones": [],
    "train.first_epochs": 0,
    "train.first_learning_rate": 0.0,
}
OF_METHODS: Content = dict.fromkeys(
    ("si.averaged", "si.over_integral", "pathnet.within_epochs", "er.balanced", "derpp.balanced", "agem.balanced"),
    False,
)
# Up to format 3, gates saw a sequence as a whole, and `cbp` changed neither the next bias nor Adam's count of steps.
SINCE_FORMAT_4: Content = dict.fromkeys(
    ("xda.per_step", "sxda.per_step", "ln.per_step", "cbp.keep_mean", "cbp.restart_adam"), False
) | {"ewc.floor": 0.0, "ewc.pretrained_floor": 0.0}
# Up to format 2, a sweep numbered its candidates with the methods' settings in this order.
SWEEP_ORDER = "ewc si xda axda xdg hat packnet pnn pathnet lfl lwf imm er derpp agem"


def current_config(stored: Content) -> Content:
    """Return one method's stored settings, together with those that did not exist when they were stored."""
    sections = {key.partition(".")[0] for key in stored}
    if "ln" in re.split("[+_]", stored.get("method", "")):  # That method had no setting that would show it.
        sections.add("ln")
    of_methods = OF_METHODS | SINCE_FORMAT_4
    implied = GENERAL | {key: value for key, value in of_methods.items() if key.partition(".")[0] in sections}
    return stored | {key: value for key, value in implied.items() if key not in stored}


FORMAT_2_DEFAULTS: Content = {"channels_first": False, "file_range": 0, "offset": [0.0], "backbone": [], "columns": []}


def current_input_spec(stored: Content, folder: Path) -> Content:
    """Return a stored spec in today's format. `folder` is the run's, or that of one of its methods."""
    if "decoder" in stored:
        return stored
    if "kind" not in stored:
        stored = _from_format_1(stored, _kept_examples(folder))
    return _from_format_2(stored)


def _from_format_2(stored: Content) -> Content:
    """Add the decoder and the schema. Format 2 stored no decimal mark, so the next table decides it."""
    spec = FORMAT_2_DEFAULTS | stored
    was_format_1 = spec.pop("format_1")
    file_range = spec.pop("file_range")
    spec["decoder"] = {"file_range": 65535 if was_format_1 else file_range, "colour_profiles": not was_format_1}
    spec["binary"] = not spec.pop("dark")
    spec["schema"] = [[name, "category" if slots else "number"] for name, _, _, slots, _ in spec["columns"]]
    return spec


def _from_format_1(stored: Content, kept: np.ndarray | None) -> Content:
    """Add the range of the pixels. Format 1 did not store it, so the examples that the run `kept` must tell."""
    low, high = stored["span"]
    are_images = len(stored["shape"]) == 3
    white = 255 if are_images and low >= 0 and 2 <= high <= 510 else 0
    has_dark_images = False
    if white and kept is not None:
        peaks = kept.reshape(len(kept), -1).max(axis=1)
        has_dark_images = bool(np.any((peaks > 0) & (peaks <= 1.5)))
        if has_dark_images and kept.dtype != np.uint8:
            white = 0
        elif np.isin(kept, (0, 255)).all():
            white = 1
    spec = {key: stored[key] for key in ("shape", "padding", "mean", "deviation")}
    spec |= {"kind": "images" if are_images else "features", "resizes": are_images, "format_1": True}
    return spec | {"pixel_range": white, "either_range": bool(white), "dark": has_dark_images}


def _kept_examples(folder: Path) -> np.ndarray | None:
    """Return what the run kept of its first source, or None if that cannot be read."""
    is_run = is_present(folder / "run.json")
    places = [folder] if is_run else [folder, folder.parent]
    for place in places:
        path = place / "kept/source-0.npz"
        with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), reading(path), np.load(path) as kept:
            return np.concatenate([kept["x_train"], kept["x_test"]])
    return None


if TYPE_CHECKING:
    from cl_jax.data.tasks.corpus import Source


def keeps_copies_together(entry: Content | None) -> bool:
    """Return whether equal examples go to the same split, as they do for a new source, which has no entry."""
    return entry is None or entry["exact"]


def recognised(
    source: "Source", fingerprint: str, entry: Content, read_kept: Callable[[], "Source | None"]
) -> tuple["Source", str]:
    """Return the source with the classes and the fingerprint that the run knows it by, if it is the same source."""
    if entry["exact"]:
        return source, fingerprint
    kept = read_kept()
    if kept is None or not _is_same(source, kept):
        return source, fingerprint
    return dataclasses.replace(source, classes=kept.classes), entry["fingerprint"]


def _is_same(source: "Source", kept: "Source") -> bool:
    if source.x_test.shape != kept.x_test.shape:
        return False
    if not np.array_equal(source.y_train, kept.y_train) or not np.array_equal(source.y_test, kept.y_test):
        return False
    parts = zip(chunks(source.x_test), chunks(kept.x_test), strict=True)
    return all(np.allclose(new, old, rtol=1e-3, atol=1e-3) for new, old in parts)


CHART_FIELDS = ("name", "kind", "values", "caption")
# The first release stored no charts, and always drew these.
XDA_CHARTS = (
    ("distance", "history", {"xda.distance": "mean |φ − μ|"}, "The distance between thresholds and means."),
    ("distributions", "histograms", {"xda.phi": "φ", "xda.mu": "μ", "xda.activations": "forwarded"}, "Distributions."),
    ("forwarded", "layers", {"share_active": "forwarded (%)"}, "Share of the activations forwarded."),
    ("overlap", "matrix", {"overlap": "overlap of active units (%)"}, "Overlap between tasks."),
    ("maps", "maps", {"xda.image": "input", "xda.map_before": "before", "xda.map_after": "after"}, "The first gate."),
)
CHARTS = {
    "xda.strength": XDA_CHARTS,
    "hat.strength": (("capacity", "layers", {"hat.capacity": "used (%)"}, "Share of each layer that is protected."),),
}


def current_results(stored: Content, folder: Path) -> Content:
    """Return a folder's results with the keys that their release did not write."""
    results = stored | {"config": current_config(stored["config"])}
    if "charts" not in stored:
        charts = [chart for key in CHARTS if key in stored["config"] for chart in CHARTS[key]]
        results["charts"] = [dict(zip(CHART_FIELDS, chart, strict=True)) for chart in charts]
    if "preprocessing" in stored:
        results["preprocessing"] = current_input_spec(stored["preprocessing"], folder)
    return results
