"""A progressive network."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

from cl_jax.models.stack import Layer, layer_name, xavier
from cl_jax.ops.trees import Params, tree_row, tree_set_row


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
