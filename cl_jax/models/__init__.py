"""The built-in networks, for `trainer` and `run`. Like your own, they return features, and the heads are added."""

from collections.abc import Sequence
from typing import Any

from cl_jax.models.resnet import ResNet
from cl_jax.models.stack import Stack, make_stack
from cl_jax.settings.benchmarks import ALEXNET_KERNELS, MODELS
from cl_jax.settings.general import TRAINING
from cl_jax.settings.resolve import check_layers

__all__ = ["alexnet", "mlp", "resnet18"]


def mlp(
    widths: Sequence[int] = MODELS["mlp"]["model.widths"],
    dropout: float | Sequence[float] = 0.0,
    precision: str = "float32",
) -> Stack:
    """Dense layers, each with an activation site and dropout. It flattens inputs of any shape.

    Args:
        widths: each layer's units.
        dropout: each layer's rate; the last repeats.
        precision: of the products while training, `"float32"` or `"bfloat16"`.

    Returns:
        A model from `[examples, ...]` to `[examples, widths[-1]]`.
    """
    return built_in("mlp", widths, dropout, precision)


def alexnet(
    widths: Sequence[int] = MODELS["alexnet"]["model.widths"],
    dropout: float | Sequence[float] | None = None,
    precision: str = "float32",
) -> Stack:
    """The thesis's network: unpadded convolutions of 4×4, 3×3 and 2×2 with max-pooling, then dense layers.

    Args:
        widths: the three convolutions' channels, then each dense layer's units.
        dropout: each layer's rate; the last repeats. By default 0.2, 0.2, and then 0.5.
        precision: of the products while training, `"float32"` or `"bfloat16"`.

    Returns:
        A model from images `[examples, height, width, channels]` of 19×19 or more to `[examples, widths[-1]]`.
    """
    return built_in("alexnet", widths, MODELS["alexnet"]["model.dropout"] if dropout is None else dropout, precision)


def resnet18(widths: Sequence[int] = MODELS["resnet18"]["model.widths"], precision: str = "float32") -> ResNet:
    """ResNet-18 for small images, with batch norm, and an activation site in place of each ReLU.

    Args:
        widths: the channels of each stage of two blocks. The reduced form of online papers has 20, 40, 80 and 160.
        precision: of the products while training, `"float32"` or `"bfloat16"`.

    Returns:
        A model from images `[examples, height, width, channels]` to `[examples, widths[-1]]`.
    """
    return built_in("resnet18", widths, 0.0, precision)


def built_in(kind: str, widths: Sequence[int], dropout: float | Sequence[float], precision: str) -> Any:
    given = {"model.widths": widths, "model.dropout": dropout, "model.precision": precision}
    sizes, rates, dtype = (TRAINING[key].candidates(key, value)[0] for key, value in given.items())
    check_layers(kind, sizes, rates)
    if kind.startswith("resnet"):
        return ResNet(sizes, dtype)
    return make_stack(sizes, rates, ALEXNET_KERNELS if kind == "alexnet" else (), dtype)
