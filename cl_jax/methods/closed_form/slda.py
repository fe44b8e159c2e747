"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

from cl_jax.heads.settings import SLDA_SHRINKAGES
from cl_jax.methods.closed_form.base import ClosedForm
from cl_jax.methods.closed_form.compiled_heads import LinearDiscriminant


class SLDA(ClosedForm):
    """SLDA solves linear discriminant analysis from sums.

    It keeps each class's mean, and one covariance within classes, for `ops.lda_weights` (Hayes and Kanan, 2020). The
    shrinkage is chosen from `shrinkages` on the validation examples.

    Examples:
        >>> import cl_jax
        >>> method = cl_jax.methods.SLDA(shrinkages=(0.1,))  # It takes no steps, so pass it to `cl_jax.run`.
        >>> model = cl_jax.Classifier(head=method.name)  # The classifier has the same head.
        >>> model.fit([[1, 9], [2, 8], [8, 2], [9, 1]], ["a", "a", "b", "b"]).predict([[7, 1]]).tolist()
        ['b']
    """

    shrinkages: tuple[float, ...] = SLDA_SHRINKAGES

    name = "slda"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    @property
    def head(self) -> LinearDiscriminant:
        return LinearDiscriminant()
