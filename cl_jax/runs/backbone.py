"""A run's backbone. A pretrained one is fetched again by name; the filters of `patches` stay in the run's folder."""

import dataclasses
import math
from pathlib import Path

import jax
import numpy as np

from cl_jax.backbones.backbone import Backbone, load_backbone, transformer_width
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.npz import read_npz
from cl_jax.errors import InputError
from cl_jax.files import NewerFormat, check_format
from cl_jax.runs.kept import LIMITS
from cl_jax.settings.benchmarks import FOR_NARROW_BACKBONE, NARROW_BACKBONE, WITH_BACKBONE
from cl_jax.settings.methods import METHOD_SETTINGS
from cl_jax.settings.request import Request
from cl_jax.settings.setting import Settings
from cl_jax.storage.disk import write_npz

FILTERS, FORMAT = Path("kept", "patches.npz"), 1
ARRAYS = ("filters.weight", "filters.bias")


def with_default_head(request: Request) -> Request:
    """Where the request names a backbone and no method, nor a setting of one."""
    if request.get("method") != WITH_BACKBONE["method"] or request.common.keys() & {"method", *METHOD_SETTINGS}:
        return request
    if not request.get("backbone") or (transformer_width(request.get("backbone")) or math.inf) > NARROW_BACKBONE:
        return request
    return dataclasses.replace(request, common=request.common | {"method": [FOR_NARROW_BACKBONE]})


def backbone_of(settings: Settings, stored: InputSpec | None, folder: Path) -> Backbone | None:
    """`folder` is the run's, or that of one of its methods. Filters that are not there are left to be drawn."""
    if not settings["backbone"]:
        return None
    identity = stored.backbone if stored else ()
    backbone = load_backbone(settings["backbone"], settings["backbone.crop"], identity, settings["backbone.size"])
    if backbone.reads_text != bool(settings["text"]):
        reads = "texts: give a table as --data, with --text" if backbone.reads_text else "images, not --text"
        raise InputError(f"the backbone {settings['backbone']} reads {reads}")
    if (own := (settings["backbone.precision"], settings["backbone.rank"])) != (backbone.precision, backbone.rank):
        backbone = dataclasses.replace(backbone, precision=own[0], rank=own[1])
    if backbone.weights:
        return backbone
    if backbone.rank:
        raise InputError("patches has no layers to adapt: leave out backbone.rank")
    for place in (folder, folder.parent) if identity else ():
        if (kept := backbone.with_filters(_read_filters(place / FILTERS))).checksum == identity[1]:
            return kept
    return backbone


def check_filters(backbone: Backbone | None, stored: InputSpec | None, folder: Path) -> None:
    if backbone and stored and backbone.checksum != stored.backbone[1]:
        raise InputError(
            f"{folder / FILTERS} is missing or damaged: run the training command again, with its first source"
        )


def keep_filters(folder: Path, settings: Settings, backbone: Backbone | None) -> None:
    if backbone and settings["backbone"].lower() == "patches":
        kept = backbone.with_filters(_read_filters(folder / FILTERS))
        if kept.checksum != backbone.checksum:
            write_npz(folder / FILTERS, {"format": np.array(FORMAT)} | jax.device_get(dict(backbone.weights)))


def _read_filters(path: Path) -> dict[str, jax.Array]:
    try:
        file = read_npz(path, LIMITS, ("format", *ARRAYS))
        check_format(file["format"].item(), FORMAT, path)
        return jax.device_put({name: file[name] for name in ARRAYS})
    except NewerFormat:
        raise
    except (InputError, KeyError):
        return {}
