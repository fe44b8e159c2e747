"""Progressive Neural Networks (Rusu et al., 2016): a new column per task; the earlier ones never change."""

from dataclasses import replace
from typing import cast

import jax
import optax

from cl_jax.config.setting import setting
from cl_jax.core.extensions import Reporter
from cl_jax.core.model import Model
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.models.stack import Columns, Stack
from cl_jax.ops.trees import tree_repeat, tree_row, tree_set_row


class PNN(Reporter):
    """Progressive Neural Networks add a column for each task.

    Each layer of a new column also reads the layer below in all earlier columns, through adapters (Rusu et al., 2016;
    Dinu, 2019, eq. 3.1, 3.2). The shared weights are the column in training, and the state stacks the frozen ones.
    """

    width: float = setting(0.5, "a column's width, as a share of the model's", "(0, 16]", by_model={"alexnet": 0.15})

    name = "pnn"
    mixes_tasks = False
    cannot_protect = "it builds its own columns"
    needs_layers = True
    runs_alone = "each task has its own column, and already forgets nothing"

    @property
    def needs_task(self) -> bool:
        return True

    def architecture(self, model: Model, problem: Problem) -> Model:
        return Columns(cast(Stack, model).narrowed(self.width), problem.tasks)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        blank = optax.tree.zeros_like(learner.shared["body"]["column"])
        return learner.replace(state=tree_repeat(blank, ctx.problem.tasks))

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan(before=[Apply(self.new_column)], after=[Apply(self.freeze_column)])

    def new_column(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(shared=ctx.initial(ctx.task).shared)

    def freeze_column(self, learner: Learner, ctx: Context) -> Learner:
        return learner.replace(state=tree_set_row(learner.state, ctx.task, learner.shared["body"]["column"]))

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        column = view.shared["body"]["column"]
        if ctx.mode == "predict":
            is_frozen = ctx.ended | (batch.task < ctx.task)
            column = optax.tree.where(is_frozen, tree_row(learner.state, batch.task), column)
        return replace(view, shared={"body": {"column": column, "earlier": learner.state, "count": batch.task}})

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        """Count the weights of all columns, less those of the one that the shared weights already count."""
        tasks = problem.tasks
        column = learner.shared["body"]["column"]
        # The first column has no lateral weights. Column t uses t of its `tasks` adapters.
        copies = {"kernel": tasks, "bias": tasks, "lateral": tasks - 1}
        adapter_copies = (tasks - 1) / 2
        total = 0.0
        for layer in column.values():
            for name, weights in layer.items():
                total += weights.size * copies.get(name, adapter_copies)
        return round(total) - sum(weights.size for weights in jax.tree.leaves(column))
