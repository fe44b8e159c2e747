"""Networks that are a stack of layers, such as the MLP and the AlexNet."""

import dataclasses
import math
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
    """A dense layer, or a convolution with 2x2 max-pooling."""

    width: int
    dropout: float = 0.0
    kernel: int = 0  # A convolution's kernel has this side. A dense layer has 0.
    precision: str = "float32"  # The products have this type while training.

    def init(self, key: jax.Array, input_shape: Sequence[int]) -> Params:
        """Draw the parameters for a batch of the given shape."""
        fan_in = (self.kernel, self.kernel, input_shape[-1]) if self.kernel else (math.prod(input_shape[1:]),)
        return {"kernel": xavier(key, (*fan_in, self.width)), "bias": jnp.zeros(self.width)}

    def output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        if not self.kernel:
            return (input_shape[0], self.width)
        sides = [(side - self.kernel + 1) // 2 for side in input_shape[1:3]]
        return (input_shape[0], *sides, self.width)

    def project(self, x: jax.Array, kernel: jax.Array, train: bool) -> jax.Array:
        """Apply what precedes the activation, but for the bias."""
        if train:
            x = x.astype(self.precision)
            kernel = kernel.astype(self.precision)
        z = convolve(x, kernel) if self.kernel else x.reshape(x.shape[0], -1) @ kernel
        return z.astype(jnp.float32)

    def finish(self, h: jax.Array, key: jax.Array, train: bool) -> jax.Array:
        """Apply what follows the activation: dropout, and after a convolution also pooling."""
        rate = self.dropout if train else 0.0
        if self.kernel:
            return dropout_and_pool(key, h, rate)
        return dropout(key, h, rate) if rate else h


def layer_name(index: int) -> str:
    return f"layer{index}"


class StackModule(nn.Module):
    """A stack's forward pass. Linen derives the key of each layer's first weights."""

    layers: tuple[Layer, ...]

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array, train: bool) -> jax.Array:
        for index, layer in enumerate(self.layers):
            params = self.variable("params", layer_name(index), self._draw_params, layer, x.shape).value
            h = activation(layer.project(x, params["kernel"], train) + params["bias"])
            x = layer.finish(h, jax.random.fold_in(key, index), train)
        return x

    @nn.nowrap
    def _draw_params(self, layer: Layer, input_shape: Sequence[int]) -> Params:
        return layer.init(self.make_rng(), input_shape)


@dataclasses.dataclass(frozen=True)
class Stack:
    """A model of layers that follow each other, each with an activation site."""

    layers: tuple[Layer, ...]
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        return self._module().init(key, inputs, key, False)["params"], None

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        return jnp.asarray(self._module().apply({"params": params}, inputs, key, train)), None

    def narrowed(self, share: float) -> tuple[Layer, ...]:
        """Return the layers with this share of their width."""
        return tuple(dataclasses.replace(layer, width=max(1, round(layer.width * share))) for layer in self.layers)

    def _module(self) -> StackModule:
        # Without `parent=None`, a Linen module that is predicting with this model would adopt the new one.
        return StackModule(self.layers, parent=None)


def make_stack(
    widths: Sequence[int], dropouts: Sequence[float], kernels: Sequence[int] = (), precision: str = "float32"
) -> Stack:
    """Stack convolutions with the given kernel sides, and then dense layers. The last dropout rate repeats."""
    layers = []
    for index, width in enumerate(widths):
        rate = dropouts[min(index, len(dropouts) - 1)]
        kernel = kernels[index] if index < len(kernels) else 0
        layers.append(Layer(width, rate, kernel, precision))
    return Stack(tuple(layers))
