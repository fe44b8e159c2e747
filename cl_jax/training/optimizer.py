"""The optimiser, with its learning rate left out so that the rate can be traced."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Var

from cl_jax.core.values import Learner
from cl_jax.errors import InputError
from cl_jax.ops.resets import restarted, update_by_age
from cl_jax.ops.trees import Params


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    custom: optax.GradientTransformation | None = None  # It has its own rate, and the schedule's is a factor on it.
    custom_sgd_rate: float | None = None  # It is given if the custom optimiser is plain SGD.

    @property
    def is_adaptive(self) -> bool:
        """Whether it may scale each weight's step differently, as all but known SGD may."""
        return self.name != "sgd" if self.custom is None else self.custom_sgd_rate is None

    def implicit_rate(self, rate: Any) -> Any:
        """Return the rate of the quadratic penalties' implicit step, or None if they go through their gradient."""
        if self.is_adaptive:
            return None
        # Momentum lengthens the data's steps; the penalty's must grow alike, or the minimum would move.
        return rate / (1 - self.momentum) if self.custom is None else rate * self.custom_sgd_rate

    def init(self, trained: Learner) -> optax.OptState:
        return self._transformation().init(_weights(trained))

    def restart(self, state: optax.OptState, trained: Learner, masks: Learner) -> optax.OptState:
        """Forget the moments of the weights that `masks` marks."""
        return restarted(state, self.init(trained), trained.replace(own=None), masks)

    def update(
        self, grads: Any, state: optax.OptState, trained: Learner, loss: jax.Array, ages: Sequence[Learner] = ()
    ) -> tuple[Any, optax.OptState]:
        """Step the weights, and a strategy's own parameters, such as thresholds, which must not decay.

        The optimiser sees the latter as 0. That would halt one that sizes its steps by a parameter's norm, as Adafactor
        does, so it steps from their values and from their negatives. Both have the same norm, and decay cancels in the
        mean.

        The `ages` are those of `update_by_age`.
        """
        transformation = optax.with_extra_args_support(self._transformation())

        def step_from(own: Params) -> tuple[Any, optax.OptState]:
            update = partial(transformation.update, params=trained.replace(own=own), value=loss)
            return update_by_age(update, grads, state, trained.replace(own=None), ages)

        from_zero = step_from(_weights(trained).own)
        if not jax.tree.leaves(trained.own) or not _takes_norms(step_from, trained.own):
            return from_zero
        mirrored = step_from(trained.own), step_from(jax.tree.map(jnp.negative, trained.own))
        return jax.tree.map(_with_mean_own, from_zero, *mirrored, is_leaf=lambda node: isinstance(node, Learner))

    def _transformation(self) -> optax.GradientTransformation:
        if self.custom is not None:
            return self.custom
        parts = (
            [optax.scale_by_adam()] if self.name == "adam" else [optax.trace(self.momentum)] if self.momentum else []
        )
        decay = [optax.add_decayed_weights(self.weight_decay)] if self.weight_decay else []
        return optax.chain(*parts, *decay, optax.scale(-1))


def check_plain_sgd(optimizer: optax.GradientTransformation, rate: float) -> None:
    """Refuse any optimiser but plain SGD, because an implicit step would then lead to another optimum."""
    own, weights = Optimizer(custom=optimizer), Learner({"body": jnp.zeros(1)})
    state = own.init(weights)
    for gradient in (1e-4, -3e-4):
        updates, state = own.update(Learner({"body": jnp.full(1, gradient)}), state, weights, jnp.zeros(()))
        if not math.isclose(updates.shared["body"][0], -rate * gradient, rel_tol=1e-3):
            raise InputError(f"sgd_rate is only for optax.sgd({rate}), with no momentum or schedule: leave it out")


def _weights(trained: Learner) -> Any:
    """Thresholds and embeddings are no weights. The optimiser sees them as 0, so that no kind of decay moves them."""
    return trained.replace(own=optax.tree.zeros_like(trained.own))


def _takes_norms(function: Callable[[Params], Any], params: Params) -> bool:
    """Return whether `function` reduces anything that depends on `params`, and so is not elementwise."""
    jaxpr = jax.make_jaxpr(function)(params).jaxpr
    dependent: set[Any] = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if sizes := [_size(var) for var in equation.invars if isinstance(var, Var) and var in dependent]:
            if any(_size(var) < max(sizes) for var in equation.outvars):
                return True
            dependent.update(equation.outvars)
    return False


def _size(var: Any) -> int:
    return var.aval.size


def _with_mean_own(node: Any, first: Any, second: Any) -> Any:
    """The updates, and momenta and the like in an optimiser's state, are trees like the parameters."""
    if not isinstance(node, Learner):
        return node
    return node.replace(own=jax.tree.map(lambda a, b: ((a + b) / 2).astype(a.dtype), first.own, second.own))
