"""From a method's name and settings to its strategies."""

from collections.abc import Sequence

from cl_jax.core.composition import Method
from cl_jax.core.model import Model
from cl_jax.core.strategy import Strategy
from cl_jax.errors import InputError
from cl_jax.models.stack import Stack
from cl_jax.settings.methods import part, parts_of
from cl_jax.settings.setting import Settings


def build_method(name: str, settings: Settings, strategies: Sequence[Strategy] = ()) -> Method:
    if not all(isinstance(strategy, Strategy) for strategy in strategies):
        raise InputError("strategies must be instances of cl_jax.Strategy")
    return Method((*(part(own).build(settings) for own in parts_of(name)), *strategies))


def check_model(method: Method, model: Model) -> None:
    for strategy in method.parts:
        if strategy.needs_layers and not isinstance(model, Stack):
            raise InputError(
                f"{strategy.name} must know the layers, so it needs a built-in model, but no ResNet. Or use packnet"
            )


def model_kind(model: Model) -> str:
    return "alexnet" if isinstance(model, Stack) and model.layers[0].kernel else "mlp"
