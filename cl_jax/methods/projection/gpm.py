"""Gradient Projection Memory (Saha et al., 2021): no layer may change its answer to the inputs of earlier tasks."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Rewrite, Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.models.wiring import Wiring, layer_inputs, trace_wiring
from cl_jax.ops.trees import Params


class GPM(Strategy):
    """Gradient Projection Memory steps around old inputs.

    After a task, each layer's basis grows until it holds a share of the energy of that layer's inputs. Later updates
    are projected off the basis (Saha et al., 2021). Weights outside any dense or convolutional kernel, such as biases,
    are frozen after the first task. The state has each kernel's basis, by its place among the shared weights.

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.GPM(shares=(0.97,))
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.01), outputs=10, scenario="domain")
    """

    shares: tuple[float, ...] = setting((0.95, 0.99), "energy that each layer keeps; the last repeats", "(0, 1]")
    batches: int = setting(32, "batches whose inputs are measured; 0 takes all", "[0, 1e9]")

    name = "gpm"

    @property
    def anchors_weights(self) -> bool:
        return True

    def check_problem(self, problem: Problem) -> None:
        if not self.shares:
            raise InputError("gpm.shares needs at least one entry")

    def init(self, learner: Learner, ctx: Context) -> Learner:
        leaves, kernels = jax.tree.leaves(learner.shared), _wiring(learner, ctx).products
        if not kernels:
            raise InputError("gpm found no dense or convolutional layer in the model. Use ewc or si")
        return learner.replace(state={str(i): ops.gpm_basis(leaves[i][..., 0].size) for i in kernels})

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.grams, self.extend, batches=self.batches)])

    def grams(self, learner: Learner, batch: Batch, ctx: Context) -> dict[int, jax.Array]:
        wiring = _wiring(learner, ctx)

        def inputs_of(example: Any) -> dict[int, jax.Array]:
            return layer_inputs(wiring, learner.shared, jax.tree.map(lambda leaf: leaf[None], example))

        def gram(rows: jax.Array) -> jax.Array:
            if ctx.problem.objective == LANGUAGE and rows.shape[:2] == batch.labels.shape:
                weights = batch.weight[:, None] * (batch.labels >= 0)
                return jnp.einsum("bp,bpi,bpj->ij", weights / weights.sum(), rows, rows, precision="highest")
            return jnp.einsum("b,bpi,bpj->ij", batch.weight / batch.weight.sum(), rows, rows, precision="highest")

        return jax.tree.map(gram, jax.vmap(inputs_of)(batch.inputs))

    def extend(self, learner: Learner, grams: dict[int, jax.Array], ctx: Context) -> Learner:
        layers = zip(_wiring(learner, ctx).products, (*self.shares, *self.shares[-1:] * len(grams)), strict=False)
        bases = {str(i): ops.gpm_extend(learner.state[str(i)], grams[i], share) for i, share in layers}
        return learner.replace(state=learner.state | bases)

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        leaves, structure = jax.tree.flatten(learner.shared)
        return jax.tree.unflatten(structure, [str(i) in learner.state or ctx.task == 0 for i in range(len(leaves))])

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Adam would rescale the forbidden part of a gradient into allowed directions, which need not lead downhill."""
        return grads.replace(shared=_projected(learner, grads.shared)) if ctx.problem.adaptive else grads

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Rewrite:
        forbidden = optax.tree.sub(step.update, _projected(learner, step.update))
        return Rewrite(learner.replace(shared=optax.tree.sub(learner.shared, forbidden)))


def _projected(learner: Learner, changes: Params) -> Params:
    leaves, structure = jax.tree.flatten(changes)
    for place, basis in learner.state.items():
        leaves[int(place)] = ops.gpm_project(basis, leaves[int(place)])
    return jax.tree.unflatten(structure, leaves)


def _wiring(learner: Learner, ctx: Context) -> Wiring:
    blank = ctx.problem.blank_batch().replace(task=ctx.task)

    def logits(shared: Params, inputs: Any) -> jax.Array:
        return ctx.forward(blank.replace(inputs=inputs), mode="measure", shared=shared).logits

    return trace_wiring(logits, learner.shared, blank.inputs)
