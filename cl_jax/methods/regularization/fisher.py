"""The Fisher pass that EWC and mode-IMM share."""

import jax

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.ops.fisher import Labels
from cl_jax.ops.trees import Params

LABELS = setting("sampled", "which labels the Fisher is computed with", ("exact", "sampled", "empirical"))
BATCHES = setting(0, "number of batches to estimate the Fisher on; 0 uses all", "[0, 1e9]")


def check_likelihood(name: str, problem: Problem) -> None:
    if problem.objective.likelihood is None:
        raise InputError(f"{name} takes a Fisher information, so its objective needs a likelihood")


def batch_fisher(learner: Learner, batch: Batch, ctx: Context, labels: Labels) -> Params:
    """Return the Fisher diagonal of the shared weights on one batch, with dropout off."""
    likelihood = ctx.problem.objective.likelihood

    def outputs(shared: Params, inputs: Params) -> jax.Array:
        one = Batch(inputs, jax.tree.map(lambda y: y[:1], batch.labels), batch.task, batch.weight[:1])
        return ctx.forward(one, shared=shared).logits

    return ops.fisher_diagonal(
        outputs,
        learner.shared,
        batch.inputs,
        labels="empirical" if callable(likelihood) else labels,
        likelihood=likelihood,
        targets=batch.labels,
        key=ctx.key,
        weights=batch.weight,
        batch_size=len(batch.weight),
    )
