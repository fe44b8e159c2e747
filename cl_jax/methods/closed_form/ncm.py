"""Nearest class mean, as a method. Its head is in `heads/ncm.py`."""

from cl_jax.methods.closed_form.base import ClosedForm


class NCM(ClosedForm):
    """NCM predicts the nearest class mean, by cosine.

    It keeps each class's sum of features, and takes no gradient steps. The order of the examples therefore cannot
    matter.

    Examples:
        >>> import cl_jax
        >>> method = cl_jax.methods.NCM()  # It takes no steps, so pass it to `cl_jax.run`.
        >>> model = cl_jax.Classifier(head=method.name)  # The classifier has the same head.
        >>> model.fit([[1, 9], [2, 8], [8, 2], [9, 1]], ["a", "a", "b", "b"]).predict([[7, 1]]).tolist()
        ['b']
    """

    name = "ncm"
