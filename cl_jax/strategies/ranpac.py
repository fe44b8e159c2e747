"""RanPAC's head (McDonnell et al., 2023): ridge regression on a wide, fixed, random layer."""

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.ops.trees import Params
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import POSITIVE
from cl_jax.strategies.closed_form import ClosedForm


class RanPAC(ClosedForm):
    width: int = setting(10_000, "units of the random layer", "[1, 1e5]")
    ridges: tuple[float, ...] = setting((0.01, 0.1, 1.0, 10.0), "relative to the Gram matrix, to choose from", POSITIVE)

    name = "ranpac"
    summary = "closed form: ridge regression on random features"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.ridges

    def draw(self, key: jax.Array, features: int) -> Params:
        return jax.random.normal(key, (features, self.width))

    def embed(self, drawn: Params, features: jax.Array) -> jax.Array:
        return jax.nn.relu(jnp.matmul(features, drawn, precision="highest"))

    def moments(self, h: jax.Array, members: jax.Array) -> dict[str, jax.Array]:
        return super().moments(h, members) | {"gram": jnp.matmul(h.T, h, precision="highest")}

    def solve(self, sums: dict[str, jax.Array], regulariser: jax.Array) -> Params:
        weights = ops.ridge_weights(sums["sums"].reshape(-1, self.width), sums["gram"], regulariser)
        return {"weights": weights.reshape(sums["sums"].shape)}
