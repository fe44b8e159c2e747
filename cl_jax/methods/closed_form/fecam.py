"""FeCAM (Goswami et al., 2023): the least Mahalanobis distance, under a correlation matrix for each class."""

from cl_jax.classifier.heads.fecam import ClassCovariances
from cl_jax.classifier.heads.settings import FECAM_SHRINKAGES
from cl_jax.methods.closed_form.base import ClosedForm


class FeCAM(ClosedForm):
    """Closed form: a covariance for each class."""

    shrinkages: tuple[float, ...] = FECAM_SHRINKAGES

    name = "fecam"

    @property
    def regularisers(self) -> tuple[float, ...]:
        return self.shrinkages

    @property
    def head(self) -> ClassCovariances:
        return ClassCovariances()
