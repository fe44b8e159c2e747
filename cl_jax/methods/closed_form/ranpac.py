"""RanPAC's head (McDonnell et al., 2023): ridge regression on a wide, fixed, random layer."""

import jax

from cl_jax.classifier.heads.ranpac import RandomProjection
from cl_jax.classifier.heads.settings import RANPAC_RIDGES, RANPAC_WIDTH
from cl_jax.methods.closed_form.base import ClosedForm
from cl_jax.ops.trees import Params


class RanPAC(ClosedForm):
    """Closed form: ridge regression on random features."""

    width: int = RANPAC_WIDTH
    ridges: tuple[float, ...] = RANPAC_RIDGES

    name = "ranpac"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.ridges

    def draw(self, key: jax.Array, features: int) -> Params:
        return jax.random.normal(key, (features, self.width))

    @property
    def head(self) -> RandomProjection:
        return RandomProjection()
