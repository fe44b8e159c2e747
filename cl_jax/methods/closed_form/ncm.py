"""Nearest class mean: the class whose mean has the greatest cosine with the features."""

from cl_jax.classifier.heads.ncm import NearestMean
from cl_jax.methods.closed_form.base import ClosedForm


class NCM(ClosedForm):
    """Closed form: the nearest class mean, by cosine."""

    name = "ncm"

    @property
    def head(self) -> NearestMean:
        return NearestMean()
