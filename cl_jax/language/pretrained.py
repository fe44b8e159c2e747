"""A pretrained language model, opened in two steps: its description at once, and its weights when they are needed."""

import copy
import dataclasses
import datetime
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from cl_jax.core.values import Batch
from cl_jax.errors import InputError
from cl_jax.language.batching import Group
from cl_jax.language.config import LanguageConfig
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import QUERY_BLOCK
from cl_jax.pretrained.generation import SAMPLING_CACHE_BYTES
from cl_jax.pretrained.hub import CONFIG, ModelFolder, checksum_of, open_model, reading_model, weight_files
from cl_jax.pretrained.language_model import MOST_LOGITS, LanguageModel, Tokens
from cl_jax.pretrained.language_model_files import HEAD, Architecture, architecture_of, read_base, read_embedding
from cl_jax.pretrained.tokenizer import Tokenizer
from cl_jax.runtime.devices import Devices

SAMPLES_DATE = datetime.datetime(2025, 1, 1)  # A chat template that writes the date has this one in all samples.


class Identity(NamedTuple):
    """What a run stores to recognise its model. Each part is empty until it is known."""

    revision: str = ""
    checksum: str = ""  # It covers the weights and the JSON files that describe the model.
    tokenizer_checksum: str = ""  # It covers the chat template's files and the map of special tokens.


@dataclasses.dataclass
class _Weights:
    """A model's weights, which are downloaded, checked and read only when they are first needed."""

    files: ModelFolder
    architecture: Architecture
    precision: str
    devices: Devices
    stored_checksum: str

    @cached_property
    def checked(self) -> tuple[list[Path], str]:
        """The files, and their checksum."""
        with reading_model(self.files.name):
            paths = weight_files(self.files, self.files.read(CONFIG))
            return paths, checksum_of(self.files, paths, self.stored_checksum)

    @cached_property
    def base(self) -> Params:
        with reading_model(self.files.name):
            return read_base(self.checked[0], self.architecture, self.precision, self.devices)


class Pretrained:
    """A model and its tokenizer. The files must still have the `identity` that a run has stored."""

    def __init__(self, config: LanguageConfig, devices: Devices, identity: Sequence[str] = ()) -> None:
        self.config = config
        self.devices = devices
        stored = Identity(*identity)
        with reading_model(self.config.backbone):
            self.files = open_model(config.backbone, stored.revision)
            architecture = architecture_of(self.files.read(CONFIG))
            self.longest = min(config.size, architecture.max_positions)
            self.check_memory(architecture)
            self.tokenizer = Tokenizer(self.files)
        if stored.tokenizer_checksum not in ("", self.tokenizer.checksum):
            raise self.files.unverified or InputError(
                f"the files of the backbone {config.backbone} differ from those that the run began with: "
                "its chat template or its special tokens have changed"
            )
        self._weights = _Weights(self.files, architecture, config.precision, devices, stored.checksum)
        self.model = LanguageModel(
            architecture,
            _adapted_layers(config.layers, architecture),
            config.rank,
            self.tokenizer.start,
            adds_start=bool(self.tokenizer.prefix),
            rematerialise=config.rematerialise,
            chat=self.tokenizer.chat_format(SAMPLES_DATE),
            stops=self.tokenizer.stops,
        )

    def with_config(self, config: LanguageConfig) -> "Pretrained":
        """Return the same model with another task's settings."""
        other = copy.copy(self)
        other.config = config
        other.longest = min(config.size, self.model.architecture.max_positions)
        other.model = dataclasses.replace(self.model, rank=config.rank, rematerialise=config.rematerialise)
        return other

    @cached_property
    def verbatim_tokenizer(self) -> Tokenizer:
        with reading_model(self.config.backbone):
            return Tokenizer(self.files, verbatim=True)

    @property
    def identity(self) -> Identity:
        return Identity(self.files.revision, self._weights.checked[1], self.tokenizer.checksum)

    @property
    def weight_files(self) -> list[Path]:
        return self._weights.checked[0]

    def weights(self) -> Params:
        """Return the published weights on the devices."""
        return self._weights.base

    def embedding(self) -> np.ndarray:
        """Read the tokens' embeddings, and none of the blocks."""
        with reading_model(self.config.backbone):
            return read_embedding(self.weight_files, self.model.architecture)

    def batch(self, group: Group, task: int = 0) -> Batch:
        """Pad a group of examples. Several devices each take whole texts, so only one device skips the padding."""
        return group.padded(self.devices.padded(self.config.batch_size), task, packs=self.devices.mesh is None)

    def check_memory(
        self, architecture: Architecture, inputs: Sequence[Tokens] = (), state_bytes: int = 0, all_logits: bool = False
    ) -> None:
        """Refuse a model whose weights cannot fit, with a state of that size and a training step on the `inputs`.

        The first of those is the step's own batch, whose logits come in parts unless the method needs `all_logits`.
        """
        needed = architecture.num_parameters * jnp.dtype(self.config.precision).itemsize
        if inputs:
            # A step and a method's sampling never run at once. Each may hold its cache or the state twice.
            sampling = 2 * min(SAMPLING_CACHE_BYTES, 64 * self.longest * architecture.cache_bytes)
            step = _step_bytes(architecture, inputs, self.config.rematerialise, all_logits)
            needed += 2 * state_bytes + max(sampling, step)
        # The devices that a CPU simulates all share the host's memory.
        count = self.devices.mesh.size if self.devices.mesh else 1
        memory = psutil.virtual_memory().total if jax.default_backend() == "cpu" else count * self.devices.memory()
        if needed <= memory:
            return
        remedies = []
        if self.config.precision == "float32":
            remedies.append("backbone.precision=bfloat16")
        if inputs:
            remedies += ["train.remat=true", "a smaller train.batch_size with train.accumulate"]
        raise InputError(
            f"{self.config.backbone} needs about {math.ceil(needed / 1e9):,} GB here, but there are "
            f"{memory / 1e9:.3g}: use {', '.join([*remedies, 'more devices'])}, or a smaller model"
        )


def _step_bytes(architecture: Architecture, inputs: Sequence[Tokens], rematerialise: bool, all_logits: bool) -> int:
    """Estimate what a training step keeps for its gradient."""
    tokens = sum(batch.token_count for batch in inputs)
    in_block = tokens * (4 * architecture.intermediate_size + 6 * architecture.hidden_size)
    for batch in inputs:  # Attention runs on the padded texts.
        scores = architecture.num_heads * min(batch.ids.shape[1], QUERY_BLOCK)
        in_block += batch.ids.size * (4 * architecture.hidden_size + 2 * scores)
    kept = (
        architecture.num_layers * tokens * architecture.hidden_size + in_block
        if rematerialise
        else architecture.num_layers * in_block
    )
    own, *rehearsed = (batch.places.size * architecture.vocab_size for batch in inputs)
    logits = (own if all_logits else min(own, MOST_LOGITS)) + sum(rehearsed)
    return 4 * (kept + 3 * logits)


def _adapted_layers(wanted: Sequence[str], architecture: Architecture) -> tuple[str, ...]:
    """Return the layers that get adapters. As in PEFT, a name picks every layer whose path ends with it."""
    known = [*architecture.linear_layers, HEAD]
    chosen = set()
    for name in wanted:
        matches = {layer for layer in known if f".{layer}".endswith(f".{name.lower()}")}
        if not matches:
            raise InputError(f"this model has no linear layer '{name}'. It has {', '.join(known)}")
        chosen |= matches
    return tuple(layer for layer in known if layer in chosen) or tuple(architecture.linear_layers)
