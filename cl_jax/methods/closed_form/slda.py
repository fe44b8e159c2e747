"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020), as a method. Its head is in `heads/slda.py`."""

from cl_jax.heads.slda import SHRINKAGES
from cl_jax.methods.closed_form.base import ClosedForm


class SLDA(ClosedForm):
    """SLDA solves linear discriminant analysis from sums.

    It keeps each class's mean, and one covariance within classes, for `ops.lda_weights` (Hayes and Kanan, 2020).
    Cross-validation chooses the shrinkage from `shrinkages`.

    Examples:
        >>> import cl_jax
        >>> method = cl_jax.methods.SLDA(shrinkages=(0.1,))  # It takes no steps, so pass it to `cl_jax.run`.
        >>> model = cl_jax.Classifier(head=method.name)  # The classifier has the same head.
        >>> model.fit([[1, 9], [2, 8], [8, 2], [9, 1]], ["a", "a", "b", "b"]).predict([[7, 1]]).tolist()
        ['b']
    """

    shrinkages: tuple[float, ...] = SHRINKAGES

    name = "slda"
