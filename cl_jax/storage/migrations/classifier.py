"""The steps from each released format of a classifier's version to the next."""

from collections.abc import Callable, Sequence

import numpy as np

from cl_jax.files import Content

Arrays = dict[str, np.ndarray]

# Each step takes a version's facts and arrays, and returns them in the next format.
STEPS: Sequence[Callable[[Content, Arrays], tuple[Content, Arrays]]] = ()
