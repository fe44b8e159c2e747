"""Streaming Linear Discriminant Analysis (Hayes and Kanan, 2020): class means, and one covariance within classes."""

from cl_jax.classifier.heads.slda import LinearDiscriminant
from cl_jax.settings.declared import setting
from cl_jax.strategies.closed_form import ClosedForm


class SLDA(ClosedForm):
    shrinkages: tuple[float, ...] = setting((0.003, 0.03, 0.1, 0.5), "towards the identity, to choose from", "(0, 1]")

    name = "slda"
    summary = "closed form: linear discriminant analysis"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    @property
    def head(self) -> LinearDiscriminant:
        return LinearDiscriminant()
