"""The settings that a kind of data or a network starts from, in place of the general defaults."""

from cl_jax.config.schema import ModelConfig, TrainConfig
from cl_jax.config.setting import Settings

LEARNING_RATES = {"sgd": TrainConfig.learning_rate, "adam": 1e-3}

OWN_DATA: Settings = {"epochs": 50}
# A squared error has no bound on its gradient, so no one rate of SGD suits all networks.
REGRESSION: Settings = {"train.optimizer": "adam"}
WITH_TABLE: Settings = {"data.calibrate": True}
WITH_BACKBONE: Settings = {"method": ("slda",), "scenario": "class", "reference": "none", "data.calibrate": True}
WITH_ADAPTERS: Settings = {"epochs": 10, "train.optimizer": "adam", "train.batch_size": 32, "model.kind": "mlp"}
IN_STREAM: Settings = {"epochs": 1, "train.schedule": "fixed", "train.batch_size": 10, "train.join_batches": True}
# A covariance for each class does best, but takes 24 bytes times the square of the features for each.
NARROW_BACKBONE = 512
FOR_NARROW_BACKBONE = ("fecam",)

# A network trained with its batch norm held diverges at the usual rates, so its statistics move, as in the papers.
_RESNET: Settings = {"model.dropout": (0.0,), "train.join_batches": True, "train.keep_statistics": False}
MODELS: dict[str, Settings] = {
    "mlp": {"model.widths": ModelConfig.widths, "model.dropout": ModelConfig.dropout},
    "alexnet": {"model.widths": (64, 128, 256, 2048, 2048), "model.dropout": (0.2, 0.2, 0.5, 0.5, 0.5)},
    "resnet18": _RESNET | {"model.widths": (64, 128, 256, 512)},
    "resnet18_reduced": _RESNET | {"model.widths": (20, 40, 80, 160)},
}
