"""What a Python caller brings that settings cannot name, and how a later call is known to bring the same."""

import dataclasses
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax.backbones.adapters import Adapted
from cl_jax.backbones.backbone import Backbone
from cl_jax.core.model import Model
from cl_jax.core.objectives import PerExample
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Learner
from cl_jax.errors import InputError
from cl_jax.settings.code import imported, model_settings
from cl_jax.settings.setting import Settings
from cl_jax.training.optimizer import Optimizer

PROBED_STEPS = (1, 10, 100, 1000, 10_000)


@dataclasses.dataclass(frozen=True)
class Custom:
    model: Model | None = None
    model_name: str = ""
    optimizer: optax.GradientTransformation | None = None
    strategies: tuple[Strategy, ...] = ()
    metrics: tuple[tuple[str, PerExample], ...] = ()
    augment: Callable[[Any, Any], Any] | None = None

    def with_named(self, settings: Settings, metrics: tuple[str, ...] = ()) -> "Custom":
        """With the model and the metrics that a command names."""
        named = [(name.rpartition(":")[2], imported(name)) for name in metrics]
        if not (name := settings["model"]):
            return dataclasses.replace(self, metrics=(*self.metrics, *named)) if named else self
        from cl_jax.models.adapters import named_model

        model = named_model(name, **{key.partition(".")[2]: settings[key] for key in model_settings(name)})
        return dataclasses.replace(self, model=model, metrics=(*self.metrics, *named))

    def with_adapters(self, backbone: Backbone | None) -> "Custom":
        if not backbone or not backbone.rank:
            return self
        if self.model:
            raise InputError("with backbone.rank the backbone is the model: leave out yours")
        return dataclasses.replace(self, model=Adapted(backbone))

    def describe(self) -> dict[str, str]:
        return dict(self._descriptions)

    @cached_property
    def _descriptions(self) -> dict[str, str]:
        descriptions = {
            "model": self.model_name,
            "optimizer": _first_steps(self.optimizer) if self.optimizer else "",
            "augment": getattr(self.augment, "__qualname__", "your own") if self.augment else "",
            "strategies": ", ".join(map(repr, self.strategies)),
        }
        return {key: re.sub(r" at 0x\w+", "", text) for key, text in descriptions.items() if text}

    def measure(self, trained: Learner, inputs: Any) -> dict[str, list[float]]:
        """What no description shows, from the shapes of what is trained. It refuses an optimiser that cannot run."""
        figures: dict[str, list[float]] = {}
        if self.model:
            weights = jax.eval_shape(self.model.init, jax.random.key(0), inputs)[0]
            figures["the model's weights"] = [leaf.size for leaf in jax.tree.leaves(weights)]
        if self.optimizer:
            optimizer = Optimizer(custom=self.optimizer)
            _check_optimizer(optimizer, trained)
            with suppress(TypeError, ValueError):  # it is tied to the real shapes
                figures["the optimiser's steps"] = _later_steps(optimizer, trained)
        return figures


def _check_optimizer(optimizer: Optimizer, trained: Learner) -> None:
    try:
        jax.eval_shape(lambda w: optimizer.update(w, optimizer.init(w), w, jnp.zeros(())), trained)
    except Exception as error:  # a user's code may raise anything
        raise InputError(
            f"your optimizer cannot take a step ({str(error).strip().partition(chr(10))[0][:200]}). "
            "It gets the gradients, the parameters and value=loss, but no value_fn for a line search. The parameters "
            "are a cl_jax.Learner with your module's under .shared['body'], so make masks with jax.tree.map_with_path"
        ) from error


def _first_steps(optimizer: optax.GradientTransformation) -> str:
    """An optimiser is a pair of closures, so it is recognised by its steps on a toy problem."""
    params: Any = Learner({"body": jnp.ones((1, 1))})
    with suppress(Exception):  # it needs the real parameters, or the loss
        state, steps = optimizer.init(params), []
        for gradient in (0.5, -2.0, 30.0):
            updates, state = optimizer.update(jax.tree.map(lambda p, g=gradient: g * p, params), state, params)
            steps.append(f"{updates.shared['body'].item():.3g}")
        return f"first steps {' '.join(steps)}"
    return "your own"


def _later_steps(optimizer: Optimizer, trained: Learner) -> list[float]:
    """The distance gone after many steps, which tells accumulation, schedules and masks apart."""
    params = jax.tree.map(lambda leaf: jnp.ones((1,) * leaf.ndim, leaf.dtype), trained)

    def step(state: optax.OptState, index: jax.Array) -> tuple[optax.OptState, jax.Array]:
        grads = jax.tree.map(lambda w: ((2 + index % 3) * w / 4).astype(w.dtype), params)
        updates, state = optimizer.update(grads, state, params, jnp.ones(()))
        return state, jnp.abs(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(updates)])).sum(dtype=float)

    distances = jnp.nan_to_num(jax.lax.scan(step, optimizer.init(params), jnp.arange(PROBED_STEPS[-1]))[1].cumsum())
    return [float(distances[count - 1]) for count in PROBED_STEPS]
