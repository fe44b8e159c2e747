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
from cl_jax.models.stack import Paths, Stack, layer_name
from cl_jax.ops.trees import Params


class PathNetState(NamedTuple):
    """The tasks' paths, and the tournament in progress.

    Attributes:
        paths: `[tasks, layers, active]`. The current task's row is the contestant in training.
        rival: the other contestant's path.
        rival_accuracy: its accuracy, once it has had its turn.
        frozen: `[layers, modules]`, true at the modules of finished tasks' paths.
    """

    paths: jax.Array
    rival: jax.Array
    rival_accuracy: jax.Array
    frozen: jax.Array


class PathNet(Strategy):
    """PathNet evolves and freezes a path of modules per task.

    In each tournament two paths train, and a mutated copy of the more accurate one replaces the other. The last winner
    is frozen, and modules that were never frozen start anew (Fernando et al., 2017; Dinu, 2019, section 3.6).
    """

    width: float = setting(0.258, "a module's width, as a share of the model's", "(0, 16]")
    modules: int = setting(16, "number of modules in each layer", "[1, 1024]")
    active: int = setting(3, "number of modules that a path uses in each layer", "[1, 1024]")
    generations: int = setting(20, "the most tournaments that a task gets", "[1, 1e4]")
    within_epochs: bool = setting(True, "hold no more tournaments than half of the epochs allow")

    name = "pathnet"
    mixes_tasks = False
    cannot_protect = "it builds its own modules"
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
        frozen = jnp.zeros((layers, self.modules), bool)
        return learner.replace(state=PathNetState(paths, rival=paths[0], rival_accuracy=jnp.zeros(()), frozen=frozen))

    def plan(self, task: int, problem: Problem) -> Plan:
        """Share half of the epochs among the tournaments, at least one per contestant, and give the winner the rest."""
        generations = min(self.generations, problem.epochs // 4) if self.within_epochs else self.generations
        train_contestant = Fit(epoch_share=0.25 / max(generations, 1))
        tournament: list[Stage] = [
            train_contestant,
            Average(self.accuracy, self.take_turns, split="valid"),
            train_contestant,
            Average(self.accuracy, self.keep_winner, split="valid"),
        ]
        train_winner = Fit(epoch_share=0.5 if generations else 1)
        fit = [*tournament * generations, train_winner]
        return Plan(before=[Apply(self.draw_paths)], fit=fit, after=[Apply(self.freeze_path)])

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        path = learner.state.paths[batch.task]
        return replace(view, shared={"body": view.shared["body"] | {"path": path}})

    def plasticity(self, learner: Learner, ctx: Context) -> Params:
        return self._per_weight(learner, self._is_on_path(learner, ctx) & ~learner.state.frozen)

    def draw_paths(self, learner: Learner, ctx: Context) -> Learner:
        """Draw the task's first two contestants."""
        shuffled_modules = jax.random.uniform(ctx.key, (2, *learner.state.frozen.shape)).argsort(-1)
        first, second = shuffled_modules[..., : self.active]
        return learner.with_state(paths=learner.state.paths.at[ctx.task].set(first), rival=second)

    def accuracy(self, learner: Learner, batch: Batch, ctx: Context) -> jax.Array:
        """Return the batch's accuracy, or its negative loss if the objective has no classes."""
        outputs = ctx.forward(batch)
        if ctx.problem.objective == CLASSIFICATION:
            return outputs.accuracy(batch)
        return -outputs.mean(ctx.problem.objective.loss, batch)

    def take_turns(self, learner: Learner, accuracy: jax.Array, ctx: Context) -> Learner:
        """Note the first contestant's `accuracy`, and let the second train."""
        state = learner.state
        paths = state.paths.at[ctx.task].set(state.rival)
        return learner.with_state(paths=paths, rival=state.paths[ctx.task], rival_accuracy=accuracy)

    def keep_winner(self, learner: Learner, accuracy: jax.Array, ctx: Context) -> Learner:
        """Keep the more accurate path, and make a mutated copy of it the next rival."""
        state = learner.state
        winner = jnp.where(accuracy > state.rival_accuracy, state.paths[ctx.task], state.rival)
        mutant = ops.mutate_path(ctx.key, winner, self.modules)
        return learner.with_state(paths=state.paths.at[ctx.task].set(winner), rival=mutant)

    def freeze_path(self, learner: Learner, ctx: Context) -> Learner:
        """Freeze the winner's modules, and draw new weights for all modules that are not frozen."""
        frozen = learner.state.frozen | self._is_on_path(learner, ctx)
        fresh = ctx.initial(ctx.task + 1).shared
        shared = jax.tree.map(jnp.where, self._per_weight(learner, frozen), learner.shared, fresh)
        return learner.replace(shared=shared).with_state(frozen=frozen)

    def _is_on_path(self, learner: Learner, ctx: Context) -> jax.Array:
        """Return `[layers, modules]`, true at the modules of the current path."""
        return (learner.state.paths[ctx.task][..., None] == jnp.arange(self.modules)).any(axis=1)

    def _per_weight(self, learner: Learner, marks: jax.Array) -> Params:
        """Turn `marks`, `[layers, modules]`, into a tree that broadcasts to the shared weights."""

        def layer_marks(index: int) -> Params:
            layer = learner.shared["body"][layer_name(index)]
            return jax.tree.map(lambda weights: jnp.expand_dims(marks[index], range(1, weights.ndim)), layer)

        return {"body": {layer_name(index): layer_marks(index) for index in range(len(marks))}}
