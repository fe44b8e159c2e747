"""A pretrained language model, opened in two steps: its description at once, and its weights when they are needed."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil

from cl_jax.core.values import Batch
from cl_jax.errors import InputError
from cl_jax.language.batching import Group
from cl_jax.language.config import LanguageConfig
from cl_jax.ops.trees import Params
from cl_jax.pretrained.generation import SAMPLING_CACHE_BYTES
from cl_jax.pretrained.hub import CONFIG, checksum_of, open_model, reading_model, weight_files
from cl_jax.pretrained.language_model import LanguageModel, Tokens
from cl_jax.pretrained.language_model_files import HEAD, Architecture, architecture_of, read_base
from cl_jax.pretrained.tokenizer import Tokenizer
from cl_jax.runtime.devices import Devices


class Identity(NamedTuple):
    """What a run stores to recognise its model. Each part is empty until it is known."""

    revision: str = ""
    checksum: str = ""  # It covers the weights and the JSON files that describe the model.
    tokenizer_checksum: str = ""  # It covers the chat template's files and the map of special tokens.


class Pretrained:
    """A model and its tokenizer. The files must still have the `identity` that a run has stored."""

    def __init__(self, config: LanguageConfig, devices: Devices, identity: Sequence[str] = ()) -> None:
        self.config = config
        self.devices = devices
        self.identity = Identity(*identity)
        with reading_model(self.config.backbone):
            self._files = open_model(config.backbone, self.identity.revision)
            architecture = architecture_of(self._files.read(CONFIG))
            self.longest = min(config.size, architecture.max_positions)
            self.check_memory(architecture)
            self.tokenizer = Tokenizer(self._files)
        if self.identity.tokenizer_checksum not in ("", self.tokenizer.checksum):
            raise self._files.unverified or InputError(
                f"the files of the backbone {config.backbone} differ from those that the run began with: "
                "its chat template or its special tokens have changed"
            )
        layers = _adapted_layers(config.layers, architecture)
        adds_start = bool(self.tokenizer.prefix)
        self.model = LanguageModel(
            architecture, layers, config.rank, self.tokenizer.start, adds_start, config.rematerialise
        )

    def with_config(self, config: LanguageConfig) -> "Pretrained":
        """Return the same model with another task's settings."""
        other = copy.copy(self)
        other.config = config
        other.longest = min(config.size, self.model.architecture.max_positions)
        other.model = dataclasses.replace(self.model, rematerialise=config.rematerialise)
        return other

    @cached_property
    def verbatim_tokenizer(self) -> Tokenizer:
        with reading_model(self.config.backbone):
            return Tokenizer(self._files, verbatim=True)

    def weights(self) -> Params:
        """Download and read them, and complete the `identity`."""
        with reading_model(self.config.backbone):
            files = weight_files(self._files, self._files.read(CONFIG))
            checksum = checksum_of(self._files, files, self.identity.checksum)
            self.identity = Identity(self._files.revision, checksum, self.tokenizer.checksum)
            return read_base(files, self.model.architecture, self.config.precision, self.devices)

    def batch(self, group: Group, task: int = 0) -> Batch:
        """Pad a group of examples. Several devices each take whole texts, so only one device skips the padding."""
        return group.padded(self.devices.padded(self.config.batch_size), task, packs=self.devices.mesh is None)

    def check_memory(self, architecture: Architecture, inputs: Sequence[Tokens] = (), state_bytes: int = 0) -> None:
        """Refuse a model whose weights cannot fit, with a state of that size and a training step on the `inputs`."""
        needed = architecture.num_parameters * jnp.dtype(self.config.precision).itemsize
        if inputs:
            # A step and a method's sampling never run at once. Each may hold its cache or the state twice.
            sampling = 2 * min(SAMPLING_CACHE_BYTES, 64 * self.longest * architecture.cache_bytes)
            needed += 2 * state_bytes + max(sampling, _step_bytes(architecture, inputs, self.config.rematerialise))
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


def _step_bytes(architecture: Architecture, inputs: Sequence[Tokens], rematerialise: bool) -> int:
    """Estimate what a training step keeps for its gradient."""
    tokens = sum(batch.token_count for batch in inputs)
    in_block = tokens * (4 * architecture.intermediate_size + 6 * architecture.hidden_size)
    for batch in inputs:  # Attention runs on the padded texts.
        in_block += batch.ids.size * (4 * architecture.hidden_size + 2 * architecture.num_heads * batch.ids.shape[1])
    kept = (
        architecture.num_layers * tokens * architecture.hidden_size + in_block
        if rematerialise
        else architecture.num_layers * in_block
    )
    logits = sum(batch.places.size for batch in inputs) * architecture.vocab_size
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
