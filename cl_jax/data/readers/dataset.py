"""What the readers of published data sets return."""

from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    classes: tuple[str, ...]  # In the publisher's order. The labels are places among them.
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
