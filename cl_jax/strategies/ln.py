"""Layer norm, then ReLU: the control that shows how much of XdA's gain is normalisation."""

from dataclasses import replace

import jax

from cl_jax import ops
from cl_jax.core.strategy import Growing
from cl_jax.core.values import Batch, Context, Learner, View


class LN(Growing):
    name = "ln"
    summary = "layer norm before ReLU, the control for XdA"
    affix = "suffix"
    needs_sites = True
    takes_streams = True
    claims = ("what replaces ReLU", "whether frozen units see free ones")

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        return replace(view, activate=lambda site, z: (jax.nn.relu(ops.layer_norm(z)), None))
