"""The stored `InputSpec`, which stands in `run.json`, in checkpoints and in results."""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from cl_jax.storage.files import Content, is_present, reading

FORMAT_2_DEFAULTS: Content = {"channels_first": False, "file_range": 0, "offset": [0.0], "backbone": [], "columns": []}


def current_input_spec(stored: Content, folder: Path) -> Content:
    """Return it in today's format. `folder` is the run's, or that of one of its methods."""
    if "decoder" in stored:
        return stored
    return _from_format_2(stored if "kind" in stored else _from_format_1(stored, _kept_examples(folder)))


def _from_format_2(stored: Content) -> Content:
    """Format 2 stored no decimal mark, so the next table decides it."""
    spec = FORMAT_2_DEFAULTS | stored
    is_first, file_range = spec.pop("format_1"), spec.pop("file_range")
    spec["decoder"] = {"file_range": 65535 if is_first else file_range, "colour_profiles": not is_first}
    spec["binary"] = not spec.pop("dark")
    spec["schema"] = [[name, "category" if slots else "number"] for name, _, _, slots, _ in spec["columns"]]
    return spec


def _from_format_1(stored: Content, kept: np.ndarray | None) -> Content:
    """Format 1 did not store whether it had scaled its images, so the examples that the run `kept` must tell."""
    (low, high), images = stored["span"], len(stored["shape"]) == 3
    white, dark = 255 if images and low >= 0 and 2 <= high <= 510 else 0, False
    if white and kept is not None:
        peaks = kept.reshape(len(kept), -1).max(axis=1)
        dark = bool(np.any((peaks > 0) & (peaks <= 1.5)))
        white = 0 if dark and kept.dtype != np.uint8 else 1 if np.isin(kept, (0, 255)).all() else 255
    spec = {key: stored[key] for key in ("shape", "padding", "mean", "deviation")}
    spec |= {"kind": "images" if images else "features", "resizes": images, "format_1": True}
    return spec | {"pixel_range": white, "either_range": bool(white), "dark": dark}


def _kept_examples(folder: Path) -> np.ndarray | None:
    for place in [folder] if is_present(folder / "run.json") else [folder, folder.parent]:
        path = place / "kept/source-0.npz"
        with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), reading(path), np.load(path) as kept:
            return np.concatenate([kept["x_train"], kept["x_test"]])
    return None
