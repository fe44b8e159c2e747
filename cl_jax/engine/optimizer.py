"""The optimiser, with its learning rate left out so that the rate can be traced."""

import dataclasses
from typing import Any

import jax
import optax

from cl_jax.core.values import Learner
from cl_jax.ops.trees import tree_zeros


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    custom: optax.GradientTransformation | None = None  # has its own rate; the schedule's is then a factor on it

    @property
    def implicit(self) -> bool:
        """Whether quadratic penalties are taken as an implicit step, and not through their gradient."""
        return self.custom is None and self.name == "sgd"

    def init(self, trained: Learner) -> optax.OptState:
        return self._transformation().init(_weights(trained))

    def update(
        self, grads: Any, state: optax.OptState, trained: Learner, loss: jax.Array
    ) -> tuple[Any, optax.OptState]:
        return optax.with_extra_args_support(self._transformation()).update(grads, state, _weights(trained), value=loss)

    def _transformation(self) -> optax.GradientTransformation:
        if self.custom is not None:
            return self.custom
        parts = (
            [optax.scale_by_adam()] if self.name == "adam" else [optax.trace(self.momentum)] if self.momentum else []
        )
        decay = [optax.add_decayed_weights(self.weight_decay)] if self.weight_decay else []
        return optax.chain(*parts, *decay, optax.scale(-1))


def _weights(trained: Learner) -> Any:
    """Thresholds and embeddings are no weights. The optimiser sees them as 0, so that no kind of decay moves them."""
    return trained.replace(own=tree_zeros(trained.own))
