"""RanPAC's head (McDonnell et al., 2023), as a method. The head is in `heads/ranpac.py`."""

import jax

from cl_jax.heads.base import Parameters
from cl_jax.heads.ranpac import RIDGES, WIDTH
from cl_jax.methods.closed_form.base import ClosedForm


class RanPAC(ClosedForm):
    """RanPAC solves ridge regression on random features.

    With `h = relu(f W)` for a fixed standard normal W, it sums `G += h'h` and `Q += h'y` over one-hot targets y. The
    scores are `h (G + lambda I)^-1 Q` (McDonnell et al., 2023). Cross-validation chooses lambda from `ridges`.

    Examples:
        >>> import cl_jax
        >>> method = cl_jax.methods.RanPAC(width=100)  # It takes no steps, so pass it to `cl_jax.run`.
        >>> model = cl_jax.Classifier(head=method.name, settings={"ranpac.width": 100})  # This has the same head.
        >>> model.fit([[1, 9], [2, 8], [8, 2], [9, 1]], ["a", "a", "b", "b"]).predict([[7, 1]]).tolist()
        ['b']
    """

    width: int = WIDTH
    ridges: tuple[float, ...] = RIDGES

    name = "ranpac"

    def draw(self, key: jax.Array, width: int) -> Parameters:
        return {"drawn": jax.random.normal(key, (width, self.width))}
