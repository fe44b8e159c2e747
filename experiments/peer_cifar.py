"""CIFAR's binary files, for the scripts that run in the peers' environment."""

from pathlib import Path

import numpy as np
import torch

PIXELS = 3 * 32 * 32
MEAN, DEVIATION = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[..., None, None]
Examples = tuple[torch.Tensor, torch.Tensor]


def read_task(data_dir: Path, pattern: str, number: int, classes: int, label_bytes: int = 1) -> Examples:
    """The standardised images and the labels of one group of consecutive classes. CIFAR-100 has two label bytes."""
    files = sorted(data_dir.glob(pattern))
    records = torch.tensor(np.concatenate([np.fromfile(file, np.uint8) for file in files])).view(
        -1, label_bytes + PIXELS
    )
    own = records[records[:, label_bytes - 1] // classes == number]
    return (own[:, label_bytes:].reshape(-1, 3, 32, 32) - MEAN) / DEVIATION, own[:, label_bytes - 1].long()
