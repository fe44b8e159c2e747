"""Finding out what inputs a user's model takes. The model is only traced, so its weights and the data play no part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from cl_jax.core.model import Model

BATCH_SIZE = 3


@dataclasses.dataclass(frozen=True)
class Probe:
    """The answers to the questions of `data.preprocessing.fitting.ModelNeeds`, for a user's model."""

    model: Model

    def takes_ids(self, shape: tuple[int, ...]) -> bool:
        """Return whether the model runs on integers, and its output has no derivative in floats.

        An embedding either refuses floats or casts them to integers, and a cast has no derivative.
        """
        derivatives = []

        @jax.custom_jvp
        def mark(features: jax.Array) -> jax.Array:
            return features

        @mark.defjvp
        def record(primals: Any, tangents: Any) -> Any:  # JAX calls this only if a derivative reaches the features.
            derivatives.append(tangents)
            return primals[0], tangents[0]

        def differentiate(apply: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
            features, _ = jax.jvp(lambda x: mark(apply(x)), (x,), (x,))
            return features

        self._trace(shape, jnp.float32, differentiate)
        return not derivatives and self._trace(shape, jnp.int32) is not None

    def takes_channel_axis(self, shape: tuple[int, ...]) -> bool:
        """Return whether the model keeps examples apart only with a channel axis, or reads only `x[..., 0]`."""
        traced = self._trace(shape, jnp.float32)
        lacks_axis = not self._keeps_examples_apart(shape) or _picks_first_channel(traced.jaxpr, shape)
        return lacks_axis and self._keeps_examples_apart((*shape, 1))

    def _keeps_examples_apart(self, shape: tuple[int, ...]) -> bool:
        """Return whether the model gives a row for each example, and never takes the batch for one image."""
        traced = self._trace(shape, jnp.float32)
        if traced is None or traced.out_avals[0].shape[:1] != (BATCH_SIZE,):
            return False
        return not _slides_over_batch(traced.jaxpr)

    def _trace(self, shape: tuple[int, ...], dtype: Any, call: Callable[..., Any] = lambda apply, x: apply(x)) -> Any:
        """Return the jaxpr of `call(model, batch)`, or None if the model refuses such a batch."""

        def run(params: Any, stats: Any, x: jax.Array) -> Any:
            def apply(x: jax.Array) -> jax.Array:
                return self.model.apply(params, stats, x, jnp.ones(len(x)), jax.random.key(0), False)[0]

            return call(apply, x)

        try:
            variables = jax.eval_shape(self.model.init, jax.random.key(0), jax.ShapeDtypeStruct((1, *shape), dtype))
            return jax.make_jaxpr(run)(*variables, jax.ShapeDtypeStruct((BATCH_SIZE, *shape), dtype))
        except Exception:  # A user's code may raise anything.
            return None


def _picks_first_channel(jaxpr: Any, shape: tuple[int, ...]) -> bool:
    """Return whether the model's only use of its input is to take one entry of the last axis."""
    x = jaxpr.invars[-1]
    for _ in jaxpr.eqns:
        uses = [equation for equation in jaxpr.eqns if any(var is x for var in equation.invars)]
        if len(uses) != 1:
            return False
        result = uses[0].outvars[0]
        if result.aval.shape != x.aval.shape:
            return uses[0].primitive.name.endswith("slice") and result.aval.shape == (BATCH_SIZE, *shape[:-1], 1)
        x = result  # This was only a scaling or the like.
    return False


def _slides_over_batch(jaxpr: Any) -> bool:
    """Return whether a convolution or a pooling reads the whole batch as one image, as Flax's do without channels."""
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith(("conv_general_dilated", "reduce_window")):
            layout = equation.params.get("dimension_numbers")
            batch_axis = layout.lhs_spec[0] if layout else 0
            if equation.invars[0].aval.shape[batch_axis] == 1:
                return True
    return any(map(_slides_over_batch, core.subjaxprs(jaxpr)))
