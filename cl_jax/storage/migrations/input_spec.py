"""The stored `InputSpec`, which stands in `run.json`, in checkpoints and in results."""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from cl_jax.storage.files import Content, is_present, reading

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
