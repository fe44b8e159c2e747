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
from cl_jax.ops.plasticity import restarted, update_by_age
from cl_jax.ops.trees import Params


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """SGD or Adam by its `name`, or else the user's own Optax optimiser."""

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
        if self.custom is not None:
            return rate * self.custom_sgd_rate
        # Momentum lengthens the data's steps; the penalty's must grow alike, or the minimum would move.
        return rate / (1 - self.momentum)

    def init(self, trained: Learner) -> optax.OptState:
        return self._transformation().init(_only_weights(trained))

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

        def step_from(parameters: Params) -> tuple[Any, optax.OptState]:
            update = partial(transformation.update, params=trained.replace(own=parameters), value=loss)
            return update_by_age(update, grads, state, trained.replace(own=None), ages)

        from_zero = step_from(_only_weights(trained).own)
        if not jax.tree.leaves(trained.own) or not _takes_norms(step_from, trained.own):
            return from_zero
        from_values = step_from(trained.own)
        from_negatives = step_from(jax.tree.map(jnp.negative, trained.own))
        return jax.tree.map(
            _with_mean_parameters,
            from_zero,
            from_values,
            from_negatives,
            is_leaf=lambda node: isinstance(node, Learner),
        )

    def _transformation(self) -> optax.GradientTransformation:
        if self.custom is not None:
            return self.custom
        parts = []
        if self.name == "adam":
            parts.append(optax.scale_by_adam())
        elif self.momentum:
            parts.append(optax.trace(self.momentum))
        if self.weight_decay:
            parts.append(optax.add_decayed_weights(self.weight_decay))
        return optax.chain(*parts, optax.scale(-1))


def check_plain_sgd(optimizer: optax.GradientTransformation, rate: float) -> None:
    """Refuse any optimiser but plain SGD of this rate, because an implicit step would then lead to another optimum.

    An Optax optimiser does not say what it is, so it takes two steps on a single weight. The second shows momentum.
    """
    wrapped = Optimizer(custom=optimizer)
    weights = Learner({"body": jnp.zeros(1)})
    state = wrapped.init(weights)
    for gradient in (1e-4, -3e-4):
        updates, state = wrapped.update(Learner({"body": jnp.full(1, gradient)}), state, weights, jnp.zeros(()))
        if not math.isclose(updates.shared["body"][0], -rate * gradient, rel_tol=1e-3):
            raise InputError(f"sgd_rate is only for optax.sgd({rate}), with no momentum or schedule: leave it out")


def _only_weights(trained: Learner) -> Any:
    """Put 0 in place of a strategy's own parameters, such as thresholds, so that no kind of decay moves them."""
    return trained.replace(own=optax.tree.zeros_like(trained.own))


def _takes_norms(function: Callable[[Params], Any], params: Params) -> bool:
    """Return whether `function` reduces anything that depends on `params`, and so is not elementwise."""
    jaxpr = jax.make_jaxpr(function)(params).jaxpr
    dependent: set[Any] = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        sizes = [_size(var) for var in equation.invars if isinstance(var, Var) and var in dependent]
        if not sizes:
            continue
        if any(_size(var) < max(sizes) for var in equation.outvars):
            return True
        dependent.update(equation.outvars)
    return False


def _size(var: Any) -> int:
    return var.aval.size


def _with_mean_parameters(node: Any, first: Any, second: Any) -> Any:
    """Give the updates, or momenta and the like, the mean of two others at the strategies' own parameters."""
    if not isinstance(node, Learner):
        return node
    return node.replace(own=jax.tree.map(lambda a, b: ((a + b) / 2).astype(a.dtype), first.own, second.own))
