"""FeCAM (Goswami et al., 2023), as a method. Its head is in `heads/fecam.py`."""

from cl_jax.heads.fecam import SHRINKAGES
from cl_jax.methods.closed_form.base import ClosedForm


class FeCAM(ClosedForm):
    """FeCAM solves for a mean and a covariance per class.

    It predicts the class of least Mahalanobis distance, as `ops.fecam_whitening` defines it (Goswami et al., 2023).
    Cross-validation chooses the shrinkage from `shrinkages`.

    Examples:
        >>> import cl_jax
        >>> method = cl_jax.methods.FeCAM(shrinkages=(1.0,))  # It takes no steps, so pass it to `cl_jax.run`.
        >>> model = cl_jax.Classifier(head=method.name)  # The classifier has the same head.
        >>> model.fit([[1, 9], [2, 8], [8, 2], [9, 1]], ["a", "a", "b", "b"]).predict([[7, 1]]).tolist()
        ['b']
    """

    shrinkages: tuple[float, ...] = SHRINKAGES

    name = "fecam"
