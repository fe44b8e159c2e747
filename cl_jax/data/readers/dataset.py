"""The readers of published data sets return this type."""

from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    classes: tuple[str, ...]  # They are in the publisher's order, and the labels are indices into them.
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
