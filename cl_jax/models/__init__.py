"""The built-in networks, for `trainer` and `run`. Like your own, they return features, and the heads are added."""

from collections.abc import Sequence
from typing import Any

from cl_jax.config.presets import MODELS
from cl_jax.config.schema import ALEXNET_KERNELS, ModelConfig
from cl_jax.models.resnet import ResNet
from cl_jax.models.stack import Stack, make_stack

__all__ = ["alexnet", "mlp", "resnet18"]


def mlp(
    widths: Sequence[int] = ModelConfig.widths,
    dropout: float | Sequence[float] = ModelConfig.dropout,
    precision: str = ModelConfig.precision,
) -> Stack:
    """Dense layers, each with an activation site and dropout. It flattens inputs of any shape.

    Args:
        widths: each layer's units.
        dropout: each layer's rate; the last repeats.
        precision: of the products while training, `"float32"` or `"bfloat16"`.

    Returns:
        A model from `[examples, ...]` to `[examples, widths[-1]]`.
    """
    return _checked("mlp", widths, dropout, precision)


def alexnet(
    widths: Sequence[int] = MODELS["alexnet"]["model.widths"],
    dropout: float | Sequence[float] | None = None,
    precision: str = ModelConfig.precision,
) -> Stack:
    """The thesis's network: unpadded convolutions of 4×4, 3×3 and 2×2 with max-pooling, then dense layers.

    Args:
        widths: the three convolutions' channels, then each dense layer's units.
        dropout: each layer's rate; the last repeats. By default 0.2, 0.2, and then 0.5.
        precision: of the products while training, `"float32"` or `"bfloat16"`.

    Returns:
        A model from images `[examples, height, width, channels]` of 19×19 or more to `[examples, widths[-1]]`.
    """
    return _checked("alexnet", widths, MODELS["alexnet"]["model.dropout"] if dropout is None else dropout, precision)


def resnet18(
    widths: Sequence[int] = MODELS["resnet18"]["model.widths"], precision: str = ModelConfig.precision
) -> ResNet:
    """ResNet-18 for small images, with batch norm, and an activation site in place of each ReLU.

    Args:
        widths: the channels of each stage of two blocks. The reduced form of online papers has 20, 40, 80 and 160.
        precision: of the products while training, `"float32"` or `"bfloat16"`.

    Returns:
        A model from images `[examples, height, width, channels]` to `[examples, widths[-1]]`.
    """
    return _checked("resnet18", widths, 0.0, precision)


def built_in(config: ModelConfig) -> Stack | ResNet:
    config.check_layers()
    if config.kind.startswith("resnet"):
        return ResNet(config.widths, config.precision)
    kernels = ALEXNET_KERNELS if config.kind == "alexnet" else ()
    return make_stack(config.widths, config.dropout, kernels, config.precision)


def _checked(kind: Any, widths: Any, dropout: Any, precision: Any) -> Any:
    return built_in(ModelConfig(kind=kind, widths=widths, dropout=dropout, precision=precision))
