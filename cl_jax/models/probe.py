"""Finding out what inputs a user's model takes, by trying it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.model import Model


@dataclasses.dataclass(frozen=True)
class Probe:
    model: Model

    def takes_ids(self, shape: tuple[int, ...]) -> bool:
        """An embedding refuses floats, or casts them, and then its output has no derivative in them."""
        differentiable = []

        @jax.custom_jvp
        def watched(features: jax.Array) -> jax.Array:
            return features

        @watched.defjvp
        def note(primals: Any, tangents: Any) -> Any:
            differentiable.append(True)
            return primals[0], tangents[0]

        def derive(x: jax.Array) -> Any:
            return jax.jvp(lambda x: watched(self._features(x)), (x,), (x,))

        try:
            jax.eval_shape(self._features, jax.ShapeDtypeStruct((3, *shape), jnp.int32))
        except Exception:  # a user's code may raise anything
            return False
        try:
            jax.eval_shape(derive, jax.ShapeDtypeStruct((3, *shape), jnp.float32))
        except Exception:
            return True
        return not differentiable

    def takes_channel_axis(self, shape: tuple[int, ...]) -> bool:
        """Only if it does better with one. Flax's convolution runs without, but then takes the batch for one image."""
        given = self._fitness(shape)
        return given < 2 and self._fitness((*shape, 1)) > given

    def _fitness(self, shape: tuple[int, ...]) -> int:
        """0 if it fails or mixes examples, 1 if it overlooks an example's last column, else 2."""
        x = np.ones((3, *shape), np.float32)
        x[1, :, -1] = np.nan  # it spreads to every output that reads it, whatever the weights
        try:
            with jax.debug_nans(False):
                features = np.asarray(jax.jit(self._features)(x), np.float32)
        except Exception:
            return 0
        reached = np.isnan(features.reshape(3, -1)).any(axis=1).tolist() if features.shape[:1] == (3,) else []
        return 2 if reached == [False, True, False] else int(reached == [False] * 3)

    def _features(self, x: jax.Array) -> jax.Array:
        params, stats = self.model.init(jax.random.key(0), jnp.zeros((1, *x.shape[1:]), x.dtype))
        return self.model.apply(params, stats, x, jnp.ones(len(x)), jax.random.key(0), False)[0]
