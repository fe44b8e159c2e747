"""A run's backbone. A pretrained one is fetched again by name; the filters of `patches` stay in the run's folder."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from cl_jax.config.presets import FOR_NARROW_BACKBONE, NARROW_BACKBONE, WITH_BACKBONE
from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.errors import InputError
from cl_jax.experiment.kept import FORMAT, read_kept_arrays
from cl_jax.experiment.request import Request
from cl_jax.methods.names import METHOD_SETTINGS
from cl_jax.pretrained.backbone import Backbone, load_backbone, transformer_width
from cl_jax.storage.disk import write_npz

FILTERS = Path("kept", "patches.npz")
ARRAYS = ("filters.weight", "filters.bias")


def with_default_head(request: Request) -> Request:
    """Choose the head, if the request names a backbone but neither a method nor a method's setting."""
    if request.launch.method != WITH_BACKBONE["method"] or request.common.keys() & {"method", *METHOD_SETTINGS}:
        return request
    name = request.config.backbone.id
    width = transformer_width(name) if name else None
    if not width or width > NARROW_BACKBONE:
        return request
    return dataclasses.replace(request, common=request.common | {"method": [FOR_NARROW_BACKBONE]})


def backbone_of(config: Config, stored: InputSpec | None, folder: Path) -> Backbone | None:
    """Load the run's backbone, if it has one. Filters that the run has not kept are left to be drawn.

    `folder` is the run's, or that of one of its methods.
    """
    if not config.backbone.id:
        return None
    identity = stored.backbone if stored else ()
    backbone = load_backbone(config.backbone.id, config.backbone.crop, identity, config.backbone.size)
    if backbone.reads_text != bool(config.text):
        reads = "texts: give a table as --data, with --text" if backbone.reads_text else "images, not --text"
        raise InputError(f"the backbone {config.backbone.id} reads {reads}")
    if config.backbone.precision != backbone.precision or config.backbone.rank != backbone.rank:
        backbone = dataclasses.replace(backbone, precision=config.backbone.precision, rank=config.backbone.rank)
    if backbone.weights:
        return backbone
    if backbone.rank:
        raise InputError("patches has no layers to adapt: leave out backbone.rank")
    if not identity:
        return backbone
    for place in (folder, folder.parent):
        kept = backbone.with_filters(_read_filters(place / FILTERS))
        if kept.checksum == identity[1]:
            return kept
    return backbone


def check_filters(backbone: Backbone | None, stored: InputSpec | None, folder: Path) -> None:
    """Refuse to go on with other filters than those that the run began with."""
    if backbone and stored and backbone.checksum != stored.backbone[1]:
        raise InputError(
            f"{folder / FILTERS} is missing or damaged: run the training command again, with its first source"
        )


def keep_filters(folder: Path, config: Config, backbone: Backbone | None) -> None:
    """Write the filters of `patches` into the run's folder, unless an intact copy is there."""
    if backbone and config.backbone.id.lower() == "patches":
        kept = backbone.with_filters(_read_filters(folder / FILTERS))
        if kept.checksum != backbone.checksum:
            write_npz(folder / FILTERS, {"format": np.array(FORMAT)} | jax.device_get(dict(backbone.weights)))


def _read_filters(path: Path) -> dict[str, jax.Array]:
    """Return the kept filters, or none if their file is missing or damaged."""
    file = read_kept_arrays(path, ARRAYS)
    if file is None:
        return {}
    return jax.device_put({name: file[name] for name in ARRAYS})
