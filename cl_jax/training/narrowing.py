"""Handing the steps only what the task uses, so that their cost grows with neither the tasks nor the width."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from cl_jax.core.composition import Combination
from cl_jax.core.values import Learner
from cl_jax.models.stack import Stack, layer_name
from cl_jax.ops.trees import tree_row, tree_set_row
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import StepInfo, TrainerState


def narrowed(
    stage: TaskStage, optimizer: Optimizer, method: Combination, state: TrainerState, info: StepInfo
) -> tuple[TrainerState, Callable[[TrainerState], TrainerState]]:
    """Return the current head and the weights between open units, and a function that puts them back once trained."""
    whole = state._replace(learner=with_current_head(method, state.learner, state.task))
    cuts = _cuts(stage, optimizer, method, whole, info)

    def widen(part: TrainerState) -> TrainerState:
        part = jax.tree.map(lambda cut, old, new: cut.put(old, new), cuts, whole, part, is_leaf=_is_cut)
        if whole.learner is state.learner:
            return part
        heads = tree_set_row(state.learner.heads, state.task, tree_row(part.learner.heads, 0))
        return part._replace(learner=part.learner.replace(heads=heads))

    return _taken(cuts, whole), widen


def with_current_head(method: Combination, learner: Learner, task: int | jax.Array) -> Learner:
    if learner.heads is None or method.uses_old_heads:
        return learner
    return learner.replace(heads=jax.tree.map(lambda stack: stack[task][None], learner.heads))


class Cut(NamedTuple):
    """The part of a kernel or a bias that a step gets. By default it is the whole array."""

    outputs: jax.Array | None = None
    inputs: jax.Array | None = None
    input_width: int = 1  # After a convolution, a dense kernel has so many rows for each position.

    def take(self, array: jax.Array) -> jax.Array:
        if self.inputs is None:
            return array if self.outputs is None else array[..., self.outputs]
        taken = array.reshape(-1, self.input_width, array.shape[-1])[self._index()]
        return taken.reshape(*array.shape[:-2], -1, taken.shape[-1])

    def put(self, array: jax.Array, part: jax.Array) -> jax.Array:
        if self.inputs is None:
            return part if self.outputs is None else array.at[..., self.outputs].set(part, unique_indices=True)
        grid = array.reshape(-1, self.input_width, array.shape[-1]).at[self._index()]
        return grid.set(part.reshape(-1, len(self.inputs), part.shape[-1]), unique_indices=True).reshape(array.shape)

    def _index(self) -> tuple[Any, ...]:
        assert self.inputs is not None
        return (slice(None), self.inputs) if self.outputs is None else (slice(None), self.inputs[:, None], self.outputs)


def _cuts(stage: TaskStage, optimizer: Optimizer, method: Combination, state: TrainerState, info: StepInfo) -> Any:
    """Return a `Cut` for each array. Those of the weights also apply to their importances, anchors and momenta."""
    learner, model, uncut = state.learner, stage.network.model, jax.tree.map(lambda _: Cut(), state)
    units = method.open_units(learner, stage.context(method, learner, info))
    if not units or not isinstance(model, Stack):
        return uncut
    sources = [(None, 1), *((own, layer.width) for own, layer in zip(units, model.layers, strict=True))]
    body = {layer_name(i): {"kernel": Cut(own, *sources[i]), "bias": Cut(own)} for i, own in enumerate(units)}
    head = {"kernel": Cut(None, *sources[-1]), "bias": Cut()}
    known: list[Any] = [(_shapes(learner.shared), {"body": body} | ({} if learner.heads else {"head": head}))]
    known += [(_shapes(learner.heads), head)] if learner.heads else []

    def cuts_of(node: Any) -> Any:
        return next((cuts for shapes, cuts in known if isinstance(node, dict) and _shapes(node) == shapes), None)

    cuts = jax.tree.map(lambda node: cuts_of(node) or Cut(), state, is_leaf=lambda node: bool(cuts_of(node)))
    part = jax.eval_shape(lambda: _taken(cuts, state))
    # An optimiser that keeps anything but trees like the weights, such as Adafactor, needs them whole.
    fits = _shapes(jax.eval_shape(optimizer.init, part.learner.trained())) == _shapes(part.optimizer)
    return cuts if fits else uncut


def _taken(cuts: Any, state: TrainerState) -> TrainerState:
    return jax.tree.map(lambda cut, array: cut.take(array), cuts, state, is_leaf=_is_cut)


def _is_cut(node: Any) -> bool:
    return isinstance(node, Cut)


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
