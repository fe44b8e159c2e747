"""Networks made of a stack of layers: the MLP and the AlexNet, and the columns and paths that methods make of them."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from cl_jax.core.model import activation
from cl_jax.models.primitives import convolve, dropout, dropout_and_pool
from cl_jax.ops.trees import Params, tree_row, tree_set_row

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


@dataclasses.dataclass(frozen=True)
class Columns:
    """A progressive network: one column of layers a task, fed sideways by the earlier ones (Dinu, 2019, eq. 3.2).

    Its parameters are `"column"`, and optionally `"earlier"`, a stack of columns, with their `"count"`. That stack has
    a fixed size and runs in a loop of traced length, so growth never recompiles.
    """

    layers: tuple[Layer, ...]
    tasks: int
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        column = {}
        shape = inputs.shape
        for index, layer in enumerate(self.layers):
            layer_key, lateral_key, projection_key = jax.random.split(jax.random.fold_in(key, index), 3)
            params = layer.init(layer_key, shape)
            if index > 0:
                task_keys = jax.vmap(partial(jax.random.fold_in, projection_key))(jnp.arange(self.tasks))
                params["scale"] = jnp.full(self.tasks, 0.5)  # It is small, so that old columns do not swamp a new one.
                params["projection"] = jax.vmap(partial(xavier, shape=(shape[-1], shape[-1])))(task_keys)
                params["lateral"] = layer.init(lateral_key, shape)["kernel"]
            column[layer_name(index)] = params
            shape = layer.output_shape(shape)
        return {"column": column}, None

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        earlier_outputs = []
        shape = inputs.shape
        for layer in self.layers:
            shape = layer.output_shape(shape)
            earlier_outputs.append(jnp.zeros((self.tasks, *shape)))

        def run_earlier(index: jax.Array, outputs: list[jax.Array]) -> list[jax.Array]:
            column = tree_row(params["earlier"], index)
            return tree_set_row(outputs, index, self._run_column(column, inputs, outputs, key, train=False))

        if "earlier" in params:
            earlier_outputs = jax.lax.fori_loop(0, params["count"], run_earlier, earlier_outputs)
        return self._run_column(params["column"], inputs, earlier_outputs, key, train)[-1], None

    def _run_column(
        self, column: Params, x: jax.Array, earlier_outputs: list[jax.Array], key: jax.Array, train: bool
    ) -> list[jax.Array]:
        """Return each layer's output. `earlier_outputs` has those of the other columns, and zeros for those to come."""
        outputs = []
        for index, layer in enumerate(self.layers):
            params = column[layer_name(index)]
            z = layer.project(x, params["kernel"], train) + params["bias"]
            if index > 0:
                z += layer.project(_lateral_input(earlier_outputs[index - 1], params), params["lateral"], train)
            x = layer.finish(jax.nn.relu(z), jax.random.fold_in(key, index), train)
            outputs.append(x)
        return outputs


def _lateral_input(earlier_outputs: jax.Array, params: Params) -> jax.Array:
    """Project and scale each earlier column's output of the layer below, and return the ReLU of their sum."""

    def add_column(total: jax.Array, column: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        output, scale, projection = column
        return total + scale * (output @ projection), None

    columns = (earlier_outputs, params["scale"], params["projection"])
    total, _ = jax.lax.scan(add_column, jnp.zeros_like(earlier_outputs[0]), columns)
    return jax.nn.relu(total)


@dataclasses.dataclass(frozen=True)
class Paths:
    """PathNet's grid of modules, of which a path runs a few in each layer (Dinu, 2019, section 3.6).

    Its parameters are each layer's stacked modules, and optionally a `"path"` of `[layers, active]` indices.
    """

    layers: tuple[Layer, ...]
    modules: int
    active: int
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        params = {}
        shape = inputs.shape
        for index, layer in enumerate(self.layers):
            module_keys = jax.random.split(jax.random.fold_in(key, index), self.modules)
            params[layer_name(index)] = jax.vmap(partial(layer.init, input_shape=shape))(module_keys)
            shape = layer.output_shape(shape)
        # A layer sums its active modules, which would multiply the signal by their number at every layer.
        return optax.tree.scale(1 / self.active, params), None

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        path = params.get("path", jnp.zeros((len(self.layers), 1), int))
        x = inputs
        for index, (layer, chosen) in enumerate(zip(self.layers, path, strict=True)):
            kernels = params[layer_name(index)]["kernel"][chosen]
            biases = params[layer_name(index)]["bias"][chosen]
            # The active modules run side by side, as one wide layer.
            z = layer.project(x, jnp.concatenate(list(kernels), axis=-1), train) + biases.ravel()
            h = layer.finish(jax.nn.relu(z), jax.random.fold_in(key, index), train)
            # A module that the path names twice counts once.
            is_repeat = jnp.tril(chosen[:, None] == chosen, k=-1).any(axis=1)
            by_module = h.reshape(*h.shape[:-1], len(chosen), -1)
            x = jnp.sum(by_module * ~is_repeat[:, None], axis=-2)
        return x, None
