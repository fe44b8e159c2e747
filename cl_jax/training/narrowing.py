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
    """Return the learner with only the task's head, unless the method uses the older ones too."""
    if learner.heads is None or method.uses_old_heads:
        return learner
    return learner.replace(heads=jax.tree.map(lambda stack: stack[task][None], learner.heads))


class Cut(NamedTuple):
    """The part of a kernel or a bias that a step gets. By default it is the whole array."""

    outputs: jax.Array | None = None  # These are the indices of the layer's open units.
    inputs: jax.Array | None = None  # These are those of the layer before.
    input_width: int = 1  # After a convolution, a dense kernel has so many rows for each position.

    def take(self, array: jax.Array) -> jax.Array:
        """Return the part of the array."""
        if self.inputs is None:
            return array if self.outputs is None else array[..., self.outputs]
        part = self._by_position(array)[self._index()]
        return part.reshape(*array.shape[:-2], -1, part.shape[-1])

    def put(self, array: jax.Array, part: jax.Array) -> jax.Array:
        """Return the array with the part in its place."""
        if self.inputs is None:
            return part if self.outputs is None else array.at[..., self.outputs].set(part, unique_indices=True)
        grid = self._by_position(array)
        part = part.reshape(-1, len(self.inputs), part.shape[-1])
        return grid.at[self._index()].set(part, unique_indices=True).reshape(array.shape)

    def _by_position(self, kernel: jax.Array) -> jax.Array:
        """Return any kernel as `[positions, inputs, outputs]`."""
        return kernel.reshape(-1, self.input_width, kernel.shape[-1])

    def _index(self) -> tuple[Any, ...]:
        assert self.inputs is not None
        if self.outputs is None:
            return slice(None), self.inputs
        return slice(None), self.inputs[:, None], self.outputs


def _cuts(stage: TaskStage, optimizer: Optimizer, method: Combination, state: TrainerState, info: StepInfo) -> Any:
    """Return a `Cut` for each array. Those of the weights also apply to their importances, anchors and momenta."""
    learner = state.learner
    model = stage.network.model
    uncut = jax.tree.map(lambda _: Cut(), state)
    open_units = method.open_units(learner, stage.context(method, learner, info))
    if not open_units or not isinstance(model, Stack):
        return uncut

    body, head = _cuts_of_weights(model, open_units)
    if learner.heads:
        patterns = [(_shapes(learner.shared), {"body": body}), (_shapes(learner.heads), head)]
    else:
        patterns = [(_shapes(learner.shared), {"body": body, "head": head})]

    def cuts_of(node: Any) -> Any:
        """Return the cuts of a tree that is shaped like the weights, and None for any other."""
        for shapes, cuts in patterns:
            if isinstance(node, dict) and _shapes(node) == shapes:
                return cuts
        return None

    cuts = jax.tree.map(lambda node: cuts_of(node) or Cut(), state, is_leaf=lambda node: cuts_of(node) is not None)
    part = jax.eval_shape(lambda: _taken(cuts, state))
    # An optimiser that keeps anything but trees like the weights, such as Adafactor, needs them whole.
    optimizer_fits = _shapes(jax.eval_shape(optimizer.init, part.learner.trained())) == _shapes(part.optimizer)
    return cuts if optimizer_fits else uncut


def _cuts_of_weights(model: Stack, open_units: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the cuts of the body and of a head. A layer's open inputs are the open units of the layer before."""
    body = {}
    inputs = None
    input_width = 1
    for number, (layer, units) in enumerate(zip(model.layers, open_units, strict=True)):
        body[layer_name(number)] = {"kernel": Cut(units, inputs, input_width), "bias": Cut(units)}
        inputs = units
        input_width = layer.width
    head = {"kernel": Cut(None, inputs, input_width), "bias": Cut()}
    return body, head


def _taken(cuts: Any, state: TrainerState) -> TrainerState:
    return jax.tree.map(lambda cut, array: cut.take(array), cuts, state, is_leaf=_is_cut)


def _is_cut(node: Any) -> bool:
    return isinstance(node, Cut)


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
