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
from cl_jax.models.columns import Columns
from cl_jax.models.stack import Stack
from cl_jax.ops.trees import tree_repeat, tree_row, tree_set_row


class PNN(Reporter):
    """Progressive Neural Networks add a column for each task.

    Each layer of a new column also reads the layer below in all earlier columns, through adapters (Rusu et al., 2016;
    Dinu, 2019, eq. 3.1, 3.2). The shared weights are the column in training, and the state stacks the frozen ones.

    Examples:
        >>> import cl_jax, optax
        >>> method = cl_jax.methods.PNN(width=0.25)
        >>> trainer = cl_jax.trainer(method, cl_jax.models.mlp(), optax.sgd(0.05), outputs=10)
    """

    width: float = setting(0.5, "a column's width, as a share of the model's", "(0, 16]", by_model={"alexnet": 0.15})

    name = "pnn"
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
            column = optax.tree.where(ctx.ended | (batch.task < ctx.task), tree_row(learner.state, batch.task), column)
        return replace(view, shared={"body": {"column": column, "earlier": learner.state, "count": batch.task}})

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        """Column t uses t adapters of the stack's `tasks`, and the first has no lateral weights."""
        tasks, column = problem.tasks, learner.shared["body"]["column"]
        copies = {"kernel": tasks, "bias": tasks, "lateral": tasks - 1}
        sizes = [(name, leaf.size) for layer in column.values() for name, leaf in layer.items()]
        total = sum(size * copies.get(name, (tasks - 1) / 2) for name, size in sizes)
        return round(total) - sum(leaf.size for leaf in jax.tree.leaves(column))
