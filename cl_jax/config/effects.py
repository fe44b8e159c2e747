"""Which settings have an effect on which kind of input. One that has none is refused, and never ignored."""

from collections.abc import Iterable
from typing import Literal

from cl_jax.errors import InputError

InputKind = Literal["a table", "texts", "images that a backbone reads", "arrays or images", "a benchmark"]

TABLES: set[InputKind] = {"a table"}
PIXELS: set[InputKind] = {"images that a backbone reads", "arrays or images"}
BACKBONES: set[InputKind] = {"images that a backbone reads", "texts"}

# A setting that is not listed has an effect on every kind.
AFFECTS: dict[str, set[InputKind]] = {
    "text": {"texts"},
    "encoding": {"a table", "texts"},
    "data.ignore": TABLES,
    "data.categorical": TABLES,
    "data.numeric": TABLES,
    "data.decimal": TABLES,
    "data.kind": {"arrays or images"},
    "data.image_size": {"arrays or images"},
    "data.channels": PIXELS,
    "data.pixel_range": PIXELS,
    "backbone.crop": {"images that a backbone reads"},
    "backbone.size": BACKBONES,
    "backbone.precision": BACKBONES,
}


def check_effects(keys: Iterable[str], kind: InputKind) -> None:
    """Refuse any of these settings that has no effect on this kind of input."""
    for key in keys:
        if kind not in AFFECTS.get(key, {kind}):
            raise InputError(f"{key} has no effect on {kind}: leave it out")
