"""RanPAC's head (McDonnell et al., 2023): ridge regression on a wide, fixed, random layer."""

import jax

from cl_jax.heads.settings import RANPAC_RIDGES, RANPAC_WIDTH
from cl_jax.methods.closed_form.base import ClosedForm
from cl_jax.methods.closed_form.compiled_heads import RandomProjection
from cl_jax.ops.trees import Params


class RanPAC(ClosedForm):
    """RanPAC solves ridge regression on random features.

    With `h = relu(f W)` for a fixed standard normal W, it sums `G += h'h` and `Q += h'y` over one-hot targets y. The
    scores are `h (G + lambda I)^-1 Q` (McDonnell et al., 2023). Validation chooses lambda from `ridges`.

    Examples:
        >>> import cl_jax, jax
        >>> method = cl_jax.methods.RanPAC(width=100)  # It takes no steps, so pass it to `cl_jax.run`.
        >>> jax.eval_shape(lambda: method.draw(jax.random.key(0), features=8)).shape  # This is W.
        (8, 100)
    """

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
