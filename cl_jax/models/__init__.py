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
    """Return a multilayer perceptron, in which each dense layer has an activation site and dropout.

    It flattens inputs of any shape.

    Args:
        widths: each layer's number of units.
        dropout: each layer's rate. The last one repeats.
        precision: the type of the products while training, `"float32"`, or for GPUs and TPUs `"bfloat16"`.

    Returns:
        A model from `[examples, ...]` to `[examples, widths[-1]]`.

    Examples:
        >>> import jax, numpy as np
        >>> from cl_jax import models
        >>> params, _ = jax.eval_shape(models.mlp([32, 16]).init, jax.random.key(0), np.zeros((1, 8, 8), "float32"))
        >>> [layer["kernel"].shape for layer in params.values()]
        [(64, 32), (32, 16)]
    """
    return _from_arguments("mlp", widths, dropout, precision)


def alexnet(
    widths: Sequence[int] = MODELS["alexnet"]["model.widths"],
    dropout: float | Sequence[float] | None = None,
    precision: str = ModelConfig.precision,
) -> Stack:
    """Return the thesis's AlexNet (Dinu, 2019, table 2.1).

    It has unpadded convolutions of 4×4, 3×3 and 2×2, each with dropout and max-pooling, and then dense layers.

    Args:
        widths: the three convolutions' channels, then each dense layer's units.
        dropout: each layer's rate. The last one repeats. By default they are 0.2, 0.2, and then 0.5.
        precision: the type of the products while training, `"float32"`, or for GPUs and TPUs `"bfloat16"`.

    Returns:
        A model from images `[examples, height, width, channels]` of 19×19 or more to `[examples, widths[-1]]`.

    Examples:
        >>> import jax, numpy as np
        >>> from cl_jax import models
        >>> params, _ = jax.eval_shape(models.alexnet().init, jax.random.key(0), np.zeros((1, 32, 32, 3), "float32"))
        >>> [layer["kernel"].shape for layer in params.values()]
        [(4, 4, 3, 64), (3, 3, 64, 128), (2, 2, 128, 256), (1024, 2048), (2048, 2048)]
    """
    if dropout is None:
        dropout = MODELS["alexnet"]["model.dropout"]
    return _from_arguments("alexnet", widths, dropout, precision)


def resnet18(
    widths: Sequence[int] = MODELS["resnet18"]["model.widths"], precision: str = ModelConfig.precision
) -> ResNet:
    """Return ResNet-18 for small images, with batch norm and an activation site for each ReLU (He et al., 2016).

    Args:
        widths: the channels of each stage of two blocks. The reduced form of online papers has 20, 40, 80 and 160.
        precision: the type of the products while training, `"float32"`, or for GPUs and TPUs `"bfloat16"`.

    Returns:
        A model from images `[examples, height, width, channels]` to `[examples, widths[-1]]`.

    Examples:
        >>> import jax, numpy as np
        >>> from cl_jax import models
        >>> model = models.resnet18(widths=[20, 40, 80, 160])
        >>> params, _ = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3), "float32"))
        >>> params["stem"]["kernel"].shape, len(params)  # There are 17 convolutions and 3 shortcuts.
        ((3, 3, 3, 20), 20)
    """
    return _from_arguments("resnet18", widths, 0.0, precision)


def built_in(config: ModelConfig) -> Stack | ResNet:
    """Return the built-in network that these settings describe."""
    config.check_layers()
    if config.kind.startswith("resnet"):
        return ResNet(config.widths, config.precision)
    kernels = ALEXNET_KERNELS if config.kind == "alexnet" else ()
    return make_stack(config.widths, config.dropout, kernels, config.precision)


def _from_arguments(kind: Any, widths: Any, dropout: Any, precision: Any) -> Any:
    """Build a network from a user's arguments, which are checked like the settings of the same names."""
    return built_in(ModelConfig(kind=kind, widths=widths, dropout=dropout, precision=precision))
