"""RanPAC's head (McDonnell et al., 2023): ridge regression on a wide, fixed, random layer."""

import jax

from cl_jax.classifier.heads.ranpac import RandomProjection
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

    @property
    def head(self) -> RandomProjection:
        return RandomProjection()
