"""PathNet's grid of modules."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import optax

from cl_jax.models.stack import Layer, layer_name
from cl_jax.ops.trees import Params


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
