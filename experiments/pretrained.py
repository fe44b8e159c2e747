"""Closed-form heads on a frozen DINOv2, beside scikit-learn on the same features with all the data at once.

It takes the first 100 training and 50 test images of each CIFAR-10 class, in five tasks with no task label.
"""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV

from cl_jax.backbones.backbone import load_backbone
from cl_jax.backbones.encoder import Encoder
from cl_jax.data.cifar import read_cifar
from cl_jax.data.images import Decoder
from cl_jax.files import cache_folder
from cl_jax.report.tables import Table
from experiments.harness import Experiment, parser, percent

BACKBONE = "facebook/dinov2-small"
RIVALS = {
    "scikit-learn's LDA": lambda: LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
    "scikit-learn's logistic regression": lambda: LogisticRegressionCV(Cs=5, max_iter=1000),
}


def sample(data_dir: str) -> dict[str, np.ndarray]:
    source, arrays = read_cifar("cifar10", Path(data_dir or cache_folder() / "data")), {}
    for split, count in {"train": 100, "test": 50}.items():
        x, y = getattr(source, f"x_{split}"), getattr(source, f"y_{split}")
        rows = np.concatenate([np.flatnonzero(y == label)[:count] for label in range(10)])
        arrays |= {f"x_{split}": x[rows], f"y_{split}": y[rows]}
    return arrays


def head(name: str, experiment: Experiment, data: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        "accuracy": experiment.run(name, name, data=data, backbone=BACKBONE, tasks=5)["runs"][0]["average_accuracy"]
    }


def rival(name: str, data: dict[str, np.ndarray]) -> dict[str, Any]:
    encoder = Encoder(load_backbone(BACKBONE, crop=False))
    train, test = (encoder.encode(key, data[key], Decoder())[0] for key in ("x_train", "x_test"))
    return {"accuracy": RIVALS[name]().fit(train, data["y_train"]).score(test, data["y_test"])}


if __name__ == "__main__":
    experiment = Experiment("pretrained", parser(__doc__).parse_args().data_dir)
    data = sample(experiment.data_dir)
    cells = {name: experiment.cell(name, rival, data) for name in RIVALS}
    cells |= {name: experiment.cell(name, head, experiment, data) for name in ("ncm", "slda", "fecam", "ranpac")}
    print(Table(["classifier", "accuracy"], [[name, percent([c["accuracy"]])] for name, c in cells.items()]).markdown())
