"""The AlexNet and the MLP are both a stack of layers."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from cl_jax.core.model import activation
from cl_jax.models.primitives import convolve, dropout, dropout_and_pool
from cl_jax.ops.trees import Params

xavier = nn.initializers.xavier_uniform()


def within_pytorch_bound(kernel: jax.Array) -> jax.Array:
    """Rescale Xavier's uniform weights to PyTorch's default bound, 1 / sqrt(inputs)."""
    inputs, outputs = kernel.shape[-2:]
    return kernel * ((inputs + outputs) / (6 * inputs)) ** 0.5


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer is either dense, or a convolution with 2x2 max-pooling."""

    width: int
    dropout: float = 0.0
    kernel: int = 0  # This is the side of a convolution's kernel, or 0 for a dense layer.
    precision: str = "float32"  # The products have this type while training.

    def init(self, key: jax.Array, input_shape: Sequence[int]) -> Params:
        """Draw the parameters for a batch of the given shape."""
        x = jax.ShapeDtypeStruct(input_shape[1:], jnp.float32)
        fan_in = (self.kernel, self.kernel, x.shape[-1]) if self.kernel else (x.size,)
        return {"kernel": xavier(key, (*fan_in, self.width)), "bias": jnp.zeros(self.width)}

    def output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        sides = [(side - self.kernel + 1) // 2 for side in input_shape[1:3]] if self.kernel else []
        return (input_shape[0], *sides, self.width)

    def project(self, x: jax.Array, kernel: jax.Array, train: bool) -> jax.Array:
        if train:
            x, kernel = x.astype(self.precision), kernel.astype(self.precision)
        return (convolve(x, kernel) if self.kernel else x.reshape(x.shape[0], -1) @ kernel).astype(jnp.float32)

    def finish(self, h: jax.Array, key: jax.Array, train: bool) -> jax.Array:
        """Apply what follows the activation: dropout, and after a convolution also pooling."""
        rate = self.dropout * train
        return dropout_and_pool(key, h, rate) if self.kernel else dropout(key, h, rate) if rate else h


def layer_name(index: int) -> str:
    return f"layer{index}"


class StackModule(nn.Module):
    layers: tuple[Layer, ...]

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array, train: bool) -> jax.Array:
        for index, layer in enumerate(self.layers):
            name = layer_name(index)
            params = self.variable("params", name, lambda x=x, layer=layer: layer.init(self.make_rng(), x.shape)).value
            h = activation(layer.project(x, params["kernel"], train) + params["bias"])
            x = layer.finish(h, jax.random.fold_in(key, index), train)
        return x


@dataclasses.dataclass(frozen=True)
class Stack:
    layers: tuple[Layer, ...]
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        return self._module().init(key, inputs, key, False)["params"], None

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        return jnp.asarray(self._module().apply({"params": params}, inputs, key, train)), None

    def narrowed(self, share: float) -> tuple[Layer, ...]:
        return tuple(dataclasses.replace(layer, width=max(1, round(layer.width * share))) for layer in self.layers)

    def _module(self) -> StackModule:
        """Without `parent=None`, a Linen module that is predicting with this model would adopt it."""
        return StackModule(self.layers, parent=None)


def make_stack(
    widths: Sequence[int], dropouts: Sequence[float], kernels: Sequence[int] = (), precision: str = "float32"
) -> Stack:
    """Stack convolutions with the given kernel sides, and then dense layers. The last dropout rate repeats."""
    sides = [*kernels, *[0] * len(widths)]
    rates = [*dropouts, *[dropouts[-1]] * len(widths)]
    return Stack(tuple(Layer(width, rates[i], sides[i], precision) for i, width in enumerate(widths)))
