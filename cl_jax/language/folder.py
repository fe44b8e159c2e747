"""A language model's folder.

It holds the settings in a manifest, checkpoints of the adapters, and the token ids of what each report scores. Which
sources have been learned stands in the checkpoints, so a task counts only once its last checkpoint is whole.
"""

from pathlib import Path

import numpy as np

from cl_jax.data.readers.arrays import read_npz
from cl_jax.data.readers.layouts import Columns
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params
from cl_jax.pretrained.tokenizer import Example
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints, check_place
from cl_jax.storage.disk import write_npz
from cl_jax.storage.files import Content, NewerFormat, check_format, reading
from cl_jax.storage.folder import open_folder

FORMAT = 1  # This is the format of the kept examples. The manifest and the checkpoints have their own.
SERVING = "serving/"


class LanguageFolder:
    def __init__(self, path: Path) -> None:
        check_place(path)
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self.folder = open_folder(path)
        self.folder.check_can_hold("language")

    @property
    def manifest(self) -> Content:
        return self.folder.facts

    @property
    def columns(self) -> Columns:
        """The columns that `--text` and `--label` last named."""
        return Columns(*self.manifest.get("columns", ()))

    def record(self, changes: Content) -> None:
        self.folder.commit("language", self.manifest | changes)

    def finished(self) -> Checkpoint:
        if not (checkpoint := self.checkpoints.serving()):
            raise InputError(f"{self.path} has finished no task yet: run its training command again")
        return checkpoint

    def keep(self, name: str, examples: list[Example]) -> None:
        ids, scored = (np.concatenate(column) for column in zip(*examples, strict=True))
        ends = np.cumsum([len(example.ids) for example in examples])
        write_npz(self._kept(name), {"format": np.array(FORMAT), "ids": ids, "scored": scored, "ends": ends})

    def kept(self, name: str) -> list[Example]:
        try:
            with reading(self._kept(name)):
                file = read_npz(self._kept(name), Limits(), ("format", "ids", "scored", "ends"))
            check_format(file["format"].item(), FORMAT, self._kept(name))
            return list(map(Example, *(np.split(file[key], file["ends"][:-1]) for key in ("ids", "scored"))))
        except NewerFormat:
            raise
        except (InputError, KeyError) as error:
            raise InputError(
                f"{self._kept(name)} is missing or damaged: give the source that it was made from again"
            ) from error

    def _kept(self, name: str) -> Path:
        return self.path / "kept" / f"{name}.npz"


def serving_adapters(checkpoint: Checkpoint) -> Params:
    """Return the adapters that predict. They are stored as they were deployed, so loading them needs no method."""
    adapters: Params = {}
    for key, array in checkpoint.arrays.items():
        if key.startswith(SERVING):
            layer, factor = key.removeprefix(SERVING).split("/")
            adapters.setdefault(layer, {})[factor] = array
    return adapters
