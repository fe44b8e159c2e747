"""A pretrained language model, opened in two steps: its description at once, and its weights when they are needed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import psutil

from cl_jax.backbones.checksum import checksum_of
from cl_jax.backbones.hub import CONFIG, open_model
from cl_jax.backbones.weights import weight_files
from cl_jax.errors import InputError
from cl_jax.experiment.job.devices import Devices
from cl_jax.language.base_weights import read_base
from cl_jax.language.config import LanguageConfig
from cl_jax.language.published import architecture_of
from cl_jax.language.tokeniser import Tokeniser
from cl_jax.models.language.architecture import HEAD, Architecture
from cl_jax.models.language.model import LanguageModel
from cl_jax.ops.trees import Params


class Pretrained:
    """`identity` is the revision and the checksum that a run has stored. The files must still have them."""

    def __init__(self, config: LanguageConfig, devices: Devices, identity: Sequence[str] = ("", "")) -> None:
        if not all(map(find_spec, ("huggingface_hub", "safetensors", "tokenizers"))):
            raise InputError("a language model needs cl_jax's extra: pip install '.[backbones]'")
        self.config, self.devices, self.identity = config, devices, tuple(identity)
        with self._reading():
            self._files = open_model(config.backbone, identity[0])
            sizes = architecture_of(self._files.read(CONFIG))
            self.check_memory(sizes)
            self.tokeniser = tokeniser = Tokeniser(self._files)
        layers = _adapted_layers(config.layers, sizes)
        self.model = LanguageModel(
            sizes, layers, config.rank, tokeniser.start, bool(tokeniser.prefix), config.rematerialise
        )
        self.longest = min(config.size, sizes.context)

    def weights(self) -> Params:
        """Download and read them, and complete the `identity`."""
        with self._reading():
            files = weight_files(self._files, self._files.read(CONFIG))
            self.identity = self._files.revision, checksum_of(self._files, files, self.identity[1])
            return read_base(files, self.model.sizes, self.config.precision, self.devices)

    def check_memory(self, sizes: Architecture, tokens: int = 0, scored: int = 0) -> None:
        """Estimate the weights, and what a training step on so many tokens keeps for its gradient."""
        weights = sizes.parameters * jnp.dtype(self.config.precision).itemsize
        in_block = 4 * sizes.inner + 10 * sizes.width + 2 * sizes.heads * tokens // self.config.batch_size
        kept = sizes.depth * sizes.width + in_block if self.config.rematerialise else sizes.depth * in_block
        needed = weights + 4 * (tokens * kept + 3 * scored * sizes.vocabulary)
        # The devices that a CPU simulates all share the host's memory.
        count = self.devices.mesh.size if self.devices.mesh else 1
        memory = psutil.virtual_memory().total if jax.default_backend() == "cpu" else count * self.devices.memory()
        if needed > memory:
            remedies = ["backbone.precision=bfloat16"] * (self.config.precision == "float32")
            remedies += ["train.remat=true", "a smaller train.batch_size with train.accumulate"] * bool(tokens)
            raise InputError(
                f"{self.config.backbone} needs about {math.ceil(needed / 1e9):,} GB here, but there are "
                f"{memory / 1e9:.3g}: use {', '.join([*remedies, 'more devices'])}, or a smaller model"
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The tokeniser's and the weights' libraries raise plain exceptions.
            raise InputError(
                f"cannot read the backbone {self.config.backbone}: {type(error).__name__}: {error}"
            ) from error


def _adapted_layers(wanted: Sequence[str], sizes: Architecture) -> tuple[str, ...]:
    """As in PEFT, a name picks every layer whose path ends with it."""
    known = [*sizes.linear_layers, HEAD]
    found = {name: [layer for layer in known if f".{layer}".endswith(f".{name.lower()}")] for name in wanted}
    for name in (name for name, layers in found.items() if not layers):
        raise InputError(f"this model has no linear layer '{name}'. It has {', '.join(known)}")
    return tuple(layer for layer in known if any(layer in own for own in found.values())) or tuple(sizes.linear_layers)
