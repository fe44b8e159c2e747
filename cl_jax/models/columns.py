"""A progressive network: one column per task, fed sideways by the earlier ones (Dinu, 2019, eq. 3.2).

Earlier columns lie in a stack of fixed size and run in a loop of traced length, so growth never recompiles.
"""

import dataclasses

import jax
import jax.numpy as jnp

from cl_jax.models.stack import Layer, layer_name, xavier
from cl_jax.ops.trees import Params, tree_row, tree_set_row

ADAPTER_SCALE = 0.5  # It is small, so that the old columns do not swamp a new one.


@dataclasses.dataclass(frozen=True)
class Columns:
    """Parameters are `{"column": ...}`, and optionally `"earlier"`, a stack of columns, with their `"count"`."""

    layers: tuple[Layer, ...]
    tasks: int
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        column, shape = {}, inputs.shape
        for index, layer in enumerate(self.layers):
            own_key, lateral_key, projection_key = jax.random.split(jax.random.fold_in(key, index), 3)
            column[layer_name(index)] = layer.init(own_key, shape)
            if index > 0:
                keys = jax.vmap(jax.random.fold_in, (None, 0))(projection_key, jnp.arange(self.tasks))
                column[layer_name(index)] |= {
                    "scale": jnp.full(self.tasks, ADAPTER_SCALE),
                    "projection": jax.vmap(lambda key, n=shape[-1]: xavier(key, (n, n)))(keys),
                    "lateral": layer.init(lateral_key, shape)["kernel"],
                }
            shape = layer.output_shape(shape)
        return {"column": column}, None

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        hidden, shape = [], inputs.shape
        for layer in self.layers:
            shape = layer.output_shape(shape)
            hidden.append(jnp.zeros((self.tasks, *shape)))

        def run_earlier(index: jax.Array, hidden: list[jax.Array]) -> list[jax.Array]:
            column = tree_row(params["earlier"], index)
            return tree_set_row(hidden, index, self._column(column, inputs, hidden, key, train=False))

        if "earlier" in params:
            hidden = jax.lax.fori_loop(0, params["count"], run_earlier, hidden)
        return self._column(params["column"], inputs, hidden, key, train)[-1], None

    def _column(
        self, column: Params, x: jax.Array, earlier: list[jax.Array], key: jax.Array, train: bool
    ) -> list[jax.Array]:
        """Return each layer's output. `earlier` holds those of the other columns, and zeros for columns to come."""
        outputs = []
        for index, layer in enumerate(self.layers):
            params = column[layer_name(index)]
            z = layer.project(x, params["kernel"], train) + params["bias"]
            if index > 0:
                z += layer.project(_adapt(earlier[index - 1], params), params["lateral"], train)
            x = layer.finish(jax.nn.relu(z), jax.random.fold_in(key, index), train)
            outputs.append(x)
        return outputs


def _adapt(earlier: jax.Array, params: Params) -> jax.Array:
    def add_column(total: jax.Array, column: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        h, scale, projection = column
        return total + scale * (h @ projection), None

    columns = (earlier, params["scale"], params["projection"])
    return jax.nn.relu(jax.lax.scan(add_column, jnp.zeros_like(earlier[0]), columns)[0])
