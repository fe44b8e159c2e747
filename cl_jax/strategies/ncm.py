"""Nearest class mean: the class whose mean has the greatest cosine with the features."""

from cl_jax.classifier.heads.ncm import NearestMean
from cl_jax.strategies.closed_form import ClosedForm


class NCM(ClosedForm):
    name = "ncm"
    summary = "closed form: the nearest class mean, by cosine"

    @property
    def head(self) -> NearestMean:
        return NearestMean()
