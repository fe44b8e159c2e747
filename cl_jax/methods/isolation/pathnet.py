"""PathNet (Fernando et al., 2017): evolution picks each task's path through a grid of modules, which is frozen."""

from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.model import Model
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.stages import Apply, Average, Fit, Plan, Stage
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.errors import InputError
from cl_jax.models.paths import Paths
from cl_jax.models.stack import Stack, layer_name
from cl_jax.ops.trees import Params


class State(NamedTuple):
    paths: jax.Array  # [tasks, layers, active]. The current task's row is the contestant in training.
    rival: jax.Array  # This is the other contestant's path.
    rival_accuracy: jax.Array
    frozen: jax.Array  # [layers, modules]


class PathNet(Strategy):
    """PathNet evolves and freezes a path of modules per task.

    In each tournament two paths train, and a mutated copy of the more accurate one replaces the other. The last winner
    is frozen, and modules that were never frozen start anew (Fernando et al., 2017; Dinu, 2019, section 3.6).

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.PathNet(modules=8, active=2)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10, epochs=8)
    """

    width: float = setting(0.258, "a module's width, as a share of the model's", "(0, 16]")
    modules: int = setting(16, "number of modules in each layer", "[1, 1024]")
    active: int = setting(3, "number of modules that a path uses in each layer", "[1, 1024]")
    generations: int = setting(20, "the most tournaments that a task gets", "[1, 1e4]")
    within_epochs: bool = setting(True, "hold no more tournaments than half of the epochs allow")

    name = "pathnet"
    needs_layers = True
    runs_alone = "each task has its own frozen path, and already forgets nothing"

    @property
    def needs_task(self) -> bool:
        return True

    def check_problem(self, problem: Problem) -> None:
        if self.active > self.modules:
            raise InputError("pathnet.active cannot exceed pathnet.modules")

    def architecture(self, model: Model, problem: Problem) -> Model:
        return Paths(cast(Stack, model).narrowed(self.width), self.modules, self.active)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        layers = len(learner.shared["body"])
        paths = jnp.zeros((ctx.problem.tasks, layers, self.active), jnp.int32)
        return learner.replace(state=State(paths, paths[0], jnp.zeros(()), jnp.zeros((layers, self.modules), bool)))

    def plan(self, task: int, problem: Problem) -> Plan:
        """The tournaments share half of the epochs, at least one per contestant, and the last winner gets the rest."""
        generations = min(self.generations, problem.epochs // 4) if self.within_epochs else self.generations
        trial, last = Fit(epoch_share=0.25 / max(generations, 1)), Fit(epoch_share=0.5 if generations else 1)
        first, second = (Average(self.accuracy, use, "valid") for use in (self.take_turns, self.keep_winner))
        tournaments: list[Stage] = [trial, first, trial, second] * generations
        return Plan([Apply(self.draw_paths)], [*tournaments, last], [Apply(self.freeze_path)])

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        return replace(view, shared={"body": view.shared["body"] | {"path": learner.state.paths[batch.task]}})

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        return self._per_weight(learner, self._on_path(learner, ctx) & ~learner.state.frozen)

    def draw_paths(self, learner: Learner, ctx: Context) -> Learner:
        first, second = jax.random.uniform(ctx.key, (2, *learner.state.frozen.shape)).argsort(-1)[..., : self.active]
        return learner.with_state(paths=learner.state.paths.at[ctx.task].set(first), rival=second)

    def accuracy(self, learner: Learner, batch: Batch, ctx: Context) -> jax.Array:
        """Return the batch's accuracy, or its negative loss if the objective has no classes."""
        outputs, objective = ctx.forward(batch), ctx.problem.objective
        return outputs.accuracy(batch) if objective == CLASSIFICATION else -outputs.mean(objective.loss, batch)

    def take_turns(self, learner: Learner, accuracy: jax.Array, ctx: Context) -> Learner:
        paths, rival = learner.state.paths, learner.state.rival
        return learner.with_state(paths=paths.at[ctx.task].set(rival), rival=paths[ctx.task], rival_accuracy=accuracy)

    def keep_winner(self, learner: Learner, accuracy: jax.Array, ctx: Context) -> Learner:
        winner = jnp.where(accuracy > learner.state.rival_accuracy, learner.state.paths[ctx.task], learner.state.rival)
        mutant = ops.mutate_path(ctx.key, winner, self.modules)
        return learner.with_state(paths=learner.state.paths.at[ctx.task].set(winner), rival=mutant)

    def freeze_path(self, learner: Learner, ctx: Context) -> Learner:
        frozen = learner.state.frozen | self._on_path(learner, ctx)
        fresh = ctx.initial(ctx.task + 1).shared
        shared = jax.tree.map(jnp.where, self._per_weight(learner, frozen), learner.shared, fresh)
        return learner.replace(shared=shared).with_state(frozen=frozen)

    def _on_path(self, learner: Learner, ctx: Context) -> jax.Array:
        return (learner.state.paths[ctx.task][..., None] == jnp.arange(self.modules)).any(axis=1)

    def _per_weight(self, learner: Learner, marks: jax.Array) -> Params:
        def spread(index: int) -> Params:
            layer = learner.shared["body"][layer_name(index)]
            return jax.tree.map(lambda w: marks[index].reshape(-1, *[1] * (w.ndim - 1)), layer)

        return {"body": {layer_name(index): spread(index) for index in range(len(marks))}}
