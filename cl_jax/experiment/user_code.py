"""The user's own model, optimiser, methods and functions, and how a later call is known to bring the same."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.code import imported, is_code, model_settings
from cl_jax.config.schema import Config
from cl_jax.core.fingerprints import fingerprint
from cl_jax.core.model import Model
from cl_jax.core.objectives import PerExample
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Learner
from cl_jax.errors import InputError
from cl_jax.methods.names import parts_of
from cl_jax.models.flax_modules import adapt, describe, named_model
from cl_jax.pretrained.backbone import Adapted, Backbone
from cl_jax.training.optimizer import Optimizer


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The objects that settings cannot hold. A plain command has none."""

    model: Model | None = None
    model_name: str = ""
    optimizer: optax.GradientTransformation | None = None
    strategies: tuple[Strategy, ...] = ()
    metrics: tuple[tuple[str, PerExample], ...] = ()
    augment: Callable[[Any, Any], Any] | None = None
    module: Any = dataclasses.field(default=None, compare=False)  # This is the `model` as the caller gave it.

    def with_model(self, module: Any) -> "UserCode":
        """Add a Flax module, unless it is None."""
        if module is None:
            return self
        return dataclasses.replace(self, model=adapt(module), model_name=describe(module), module=module)

    def with_named(self, config: Config, metrics: tuple[str, ...] = ()) -> "UserCode":
        """Add the model and the metrics that a command names as `module:Name`."""
        named_metrics = [(name.rpartition(":")[2], imported(name)) for name in metrics]
        model = self.model
        if name := config.model.code:
            arguments = {key.partition(".")[2]: config.parameters[key] for key in model_settings(name)}
            model = named_model(name, **arguments)
        return dataclasses.replace(self, model=model, metrics=(*self.metrics, *named_metrics))

    def with_adapters(self, backbone: Backbone | None) -> "UserCode":
        """Make the backbone the model, if it has adapters to train."""
        if not backbone or not backbone.rank:
            return self
        if self.model:
            raise InputError("with backbone.rank the backbone is the model: leave out yours")
        return dataclasses.replace(self, model=Adapted(backbone))

    def describe(self) -> dict[str, str]:
        """Return a short text for each object, which a folder stores and a later call must match."""
        descriptions = {}
        if self.model_name:
            descriptions["model"] = self.model_name
        if self.optimizer:
            descriptions["optimizer"] = "your own"
        if self.augment:
            descriptions["augment"] = getattr(self.augment, "__qualname__", "your own")
        if self.strategies:
            descriptions["strategies"] = ", ".join(map(repr, self.strategies))
        return {key: re.sub(r" at 0x\w+", "", text) for key, text in descriptions.items()}

    def fingerprints(self, methods: Iterable[str], config: Config) -> dict[str, str]:
        """Return a fingerprint for each piece of the user's code, whether it came as an object or as `module:Name`."""
        parts = [part for method in methods for part in parts_of(method)]
        code = {name: imported(name) for name in (*parts, config.model.code, *config.augment) if is_code(name)}
        code |= {f"the method {strategy.name}": strategy for strategy in self.strategies}
        code |= {f"the metric {name}": metric for name, metric in self.metrics}
        code |= {"the model": self.module, "the optimizer": self.optimizer, "the augmentation": self.augment}
        return {name: fingerprint(value) for name, value in code.items() if value is not None}

    def measure(self, trained: Learner, inputs: Any) -> dict[str, list[int]]:
        """Return the sizes that no description shows, and refuse an optimiser that cannot take a step."""
        sizes: dict[str, list[int]] = {}
        if self.model:
            weights = jax.eval_shape(self.model.init, jax.random.key(0), inputs)[0]
            sizes["the model's weights"] = [leaf.size for leaf in jax.tree.leaves(weights)]
        if self.optimizer:
            optimizer = Optimizer(custom=self.optimizer)
            _check_optimizer(optimizer, trained)
            # The states grow with the tasks, but their number of axes does not.
            states = jax.eval_shape(optimizer.init, trained)
            sizes["the optimiser's states"] = [leaf.ndim for leaf in jax.tree.leaves(states)]
        return sizes


def _check_optimizer(optimizer: Optimizer, trained: Learner) -> None:
    def step(weights: Learner) -> Any:
        return optimizer.update(weights, optimizer.init(weights), weights, jnp.zeros(()))

    try:
        jax.eval_shape(step, trained)
    except Exception as error:  # A user's code may raise anything.
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(
            f"your optimizer cannot take a step ({first_line[:200]}). "
            "It gets the gradients, the parameters and value=loss, but no value_fn for a line search. The parameters "
            "are a cl_jax.Learner with your module's under .shared['body'], so make masks with jax.tree.map_with_path"
        ) from error
