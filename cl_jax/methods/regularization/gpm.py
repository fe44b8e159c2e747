"""Gradient Projection Memory (Saha et al., 2021): no layer may change its answer to the inputs of earlier tasks."""

import jax
import optax

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.stages import Average, Plan
from cl_jax.core.strategy import Rewrite, Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.methods.regularization.layer_inputs import input_grams, kernel_inputs
from cl_jax.ops.trees import Params, per_layer


class GPM(Strategy):
    """Gradient Projection Memory steps around old inputs.

    After a task, each layer's basis grows until it holds a share of the energy of that layer's inputs. Later updates
    are projected off the basis (Saha et al., 2021). Weights outside any dense or convolutional kernel, such as biases,
    are frozen after the first task. The state has each kernel's basis, by its place among the shared weights.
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
        sizes = kernel_inputs(self.name, learner, ctx)
        return learner.replace(state={str(place): ops.gpm_basis(inputs=size) for place, size in sizes.items()})

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(after=[Average(self.grams, self.extend, batches=self.batches)])

    def grams(self, learner: Learner, batch: Batch, ctx: Context) -> dict[int, jax.Array]:
        return input_grams(learner, batch, ctx)

    def extend(self, learner: Learner, grams: dict[int, jax.Array], ctx: Context) -> Learner:
        """Grow each kernel's basis until it holds its share of the energy in the `grams`."""
        kernel_places = kernel_inputs(self.name, learner, ctx)
        bases = dict(learner.state)
        for place, share in zip(kernel_places, per_layer(self.shares, len(kernel_places)), strict=True):
            bases[str(place)] = ops.gpm_extend(bases[str(place)], grams[place], share)
        return learner.replace(state=bases)

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        """Freeze the weights that have no basis, once the first task is over."""
        leaves, structure = jax.tree.flatten(learner.shared)
        factors = [True if str(place) in learner.state else ctx.task == 0 for place in range(len(leaves))]
        return jax.tree.unflatten(structure, factors)

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Project the gradients too, if the optimiser is adaptive.

        Adam would rescale the forbidden part of a gradient into allowed directions, which need not lead downhill.
        """
        if not ctx.problem.adaptive:
            return grads
        return grads.replace(shared=_projected(learner, grads.shared))

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Rewrite:
        """Take back the part of the step that lies in a basis."""
        forbidden = optax.tree.sub(step.update, _projected(learner, step.update))
        return Rewrite(learner.replace(shared=optax.tree.sub(learner.shared, forbidden)))


def _projected(learner: Learner, changes: Params) -> Params:
    leaves, structure = jax.tree.flatten(changes)
    for place, basis in learner.state.items():
        leaves[int(place)] = ops.gpm_project(basis, leaves[int(place)])
    return jax.tree.unflatten(structure, leaves)
