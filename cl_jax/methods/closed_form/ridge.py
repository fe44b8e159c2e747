"""Ridge regression on random Fourier features, as a method. Its head is in `heads/ridge.py`."""

from cl_jax.methods.closed_form.base import ClosedForm


class Ridge(ClosedForm):
    """Ridge solves ridge regression on random Fourier features.

    It is the classifier's default head. Its regulariser is fixed, and its temperature follows from its sums.

    Examples:
        >>> import cl_jax
        >>> method = cl_jax.methods.Ridge()  # It takes no steps, so pass it to `cl_jax.run`.
        >>> model = cl_jax.Classifier(head=method.name)  # The classifier has the same head.
        >>> model.fit([[1, 9], [2, 8], [8, 2], [9, 1]], ["a", "a", "b", "b"]).predict([[7, 1]]).tolist()
        ['b']
    """

    name = "ridge"
