"""Layer norm, then ReLU: the control that shows how much of XdA's gain is normalisation."""

from dataclasses import replace

import jax

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.strategy import Role, Strategy
from cl_jax.core.values import Batch, Context, Learner, View


class LN(Strategy):
    """Layer norm before ReLU is the control for XdA.

    Each activation site computes `relu(layer_norm(z))`, with no thresholds and no parameters.
    """

    per_step: bool = setting(True, "treat each step of a sequence alone, so that none sees a later one")

    name = "ln"
    cannot_protect = "it would change their activations"
    needs_sites = True
    takes_streams = True
    claims = (Role.ACTIVATION, Role.UNIT_INTERACTION)

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        def activate(site: int, z: jax.Array) -> tuple[jax.Array, None]:
            return jax.nn.relu(ops.layer_norm(z, per_step=self.per_step)), None

        return replace(view, activate=activate)
