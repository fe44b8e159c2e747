"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance, under a correlation matrix for each class."""

from cl_jax.classifier.heads.fecam import ClassCovariances
from cl_jax.settings.declared import setting
from cl_jax.settings.setting import POSITIVE
from cl_jax.strategies.closed_form import ClosedForm


class FeCAM(ClosedForm):
    shrinkages: tuple[float, ...] = setting((0.1, 1.0, 10.0), "mean variances to add, to choose from", POSITIVE)

    name = "fecam"
    summary = "closed form: a covariance for each class"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    @property
    def head(self) -> ClassCovariances:
        return ClassCovariances()
