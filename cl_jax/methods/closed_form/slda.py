"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

from cl_jax.classifier.heads.settings import SLDA_SHRINKAGES
from cl_jax.classifier.heads.slda import LinearDiscriminant
from cl_jax.methods.closed_form.base import ClosedForm


class SLDA(ClosedForm):
    """Closed form: linear discriminant analysis."""

    shrinkages: tuple[float, ...] = SLDA_SHRINKAGES

    name = "slda"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    @property
    def head(self) -> LinearDiscriminant:
        return LinearDiscriminant()
