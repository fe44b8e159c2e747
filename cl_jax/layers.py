"""XdA as a Flax Linen layer, for your own training loop."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from cl_jax import ops

__all__ = ["XdA", "total_penalty"]


class XdA(nn.Module):
    """Layer norm and a gate with thresholds per task, in place of ReLU.

    While training, apply the model with `mutable=["xda", "xda_penalty"]`, keep the `"xda"` collection, and add
    `total_penalty` of the result to the loss. A task's thresholds are its first batch's mean plus the parameter
    `offset`, which gets a gradient only from that task's penalty.
    """

    tasks: int
    scale: float = 1.0
    gamma: float = 1000.0
    momentum: float = 0.99

    @nn.compact
    def __call__(self, z: jax.Array, task: int | jax.Array, train: bool = False) -> jax.Array:
        if isinstance(task, int) and not 0 <= task < self.tasks:
            raise ValueError(f"task must be from 0 to {self.tasks - 1}, not {task}")
        h, shape = ops.layer_norm(z), (self.tasks, *z.shape[1:])
        offset = self.param("offset", nn.initializers.zeros, shape)
        first_mean, mu = (self.variable("xda", name, jnp.zeros, shape) for name in ("first_mean", "mu"))
        started = self.variable("xda", "started", jnp.zeros, self.tasks, bool)
        # Stored, so that an optimiser's momentum or weight decay cannot move a finished task's thresholds.
        phi = self.variable("xda", "phi", jnp.zeros, shape)
        if train and not self.is_initializing():
            mean = jax.lax.stop_gradient(h.mean(axis=0))
            for variable in (first_mean, mu):
                variable.value = variable.value.at[task].set(jnp.where(started.value[task], variable.value[task], mean))
            thresholds = first_mean.value[task] + offset[task]
            self.sow("xda_penalty", "value", ops.xda_penalty([thresholds], [mu.value[task]], [self.scale], self.gamma))
            phi.value = phi.value.at[task].set(jax.lax.stop_gradient(thresholds))
            mu.value = mu.value.at[task].set(self.momentum * mu.value[task] + (1 - self.momentum) * mean)
            started.value = started.value.at[task].set(True)
        return ops.xda(h, phi.value[task])


def total_penalty(variables: Mapping[str, Any], strength: float = 10.0) -> jax.Array:
    """`strength` times the sum over all XdA layers, from the variables that a training `apply` returned."""
    return strength * optax.tree.sum(variables["xda_penalty"])
