"""The hooks through which a method acts on the one training step."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.model import Model
from cl_jax.core.stages import Plan
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal, View
from cl_jax.ops.trees import Params, Scalar, laid_over
from cl_jax.settings.declared import Declared


class Quadratic(NamedTuple):
    """The penalty `stiffness / 2 * (shared - anchor)^2`, summed over the shared weights.

    Attributes:
        stiffness: a tree like the shared weights.
        anchor: a tree like them too.
    """

    stiffness: Params
    anchor: Params


class Step(NamedTuple):
    """One optimiser step that has just been taken.

    Attributes:
        batch: what it trained on.
        outputs: the network's, before the step.
        grads: of the shared weights, from the terms that need data: no penalty is in them.
        update: what the shared weights changed by.
    """

    batch: Batch
    outputs: Outputs
    grads: Params
    update: Params


def _register(cls: Any) -> None:
    """As `register_dataclass`, but with the class in the tree's structure.

    JAX takes two dataclasses with equal fields for one structure, and may then run one's compiled code for the other.
    """
    traced = [field.name for field in dataclasses.fields(cls) if field.type in (float, "float")]
    static = [field.name for field in dataclasses.fields(cls) if field.name not in traced]

    def flatten(strategy: Any) -> tuple[list[Any], Any]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(strategy, name)) for name in traced]
        return leaves, (cls, *(getattr(strategy, name) for name in static))

    def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
        return cls(**dict(zip(static + traced, (*structure[1:], *leaves), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


class Strategy(Declared, abstract=True):
    """A method: its settings as fields, and pure hooks that each do nothing by default.

    Subclasses become frozen dataclasses and pytrees. `float` fields are traced, so a sweep over them does not
    recompile; all other fields are static and must be hashable.

    In every hook, `me` is the `Learner` with this strategy's `own` and `state`, and `ctx` is a `Context`.

    Attributes:
        name: keys its settings and its stored state; the class's name in lower case unless given.
        summary: one line for `cl-jax list`; the docstring's first unless given.
        needs_sites: whether the model must call `activation`.
        needs_layers: whether the model must be a built-in one.
        uses_old_heads: if not, a step is handed only the current task's head.
        uses_progress: whether it reads `ctx.progress`, for which `trainer` needs `steps_per_epoch`.
        takes_raw_inputs: whether `run` gives it the inputs without standardising them, unless the model is yours.
        takes_streams: whether it needs no task and no boundary; its stages may then run at any point of a stream.
        takes_found_boundaries: whether it can stream beside a strategy that overrides `place`. Its plan must hold
            only `Apply` stages, after training; they then run at each change that is found.
        acts_per_weight: whether its hooks treat each shared weight apart from the others, so that they may be given
            only those that `open_units` leaves, in the weights and in every tree like them.
        calibrates_itself: whether its confidences need no temperature from `run`.
        claims: what no other part of a combination may also decide.
        runs_alone: if set, why it cannot be combined.
        without_task: a method to suggest where the scenario gives no task.
    """

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    needs_sites: ClassVar[bool] = False
    needs_layers: ClassVar[bool] = False
    uses_old_heads: ClassVar[bool] = False
    uses_progress: ClassVar[bool] = False
    takes_raw_inputs: ClassVar[bool] = False
    takes_streams: ClassVar[bool] = False
    takes_found_boundaries: ClassVar[bool] = False
    acts_per_weight: ClassVar[bool] = False
    calibrates_itself: ClassVar[bool] = False
    claims: ClassVar[tuple[str, ...]] = ()
    runs_alone: ClassVar[str] = ""
    without_task: ClassVar[str] = "er"

    def __init_subclass__(cls, abstract: bool = False) -> None:
        super().__init_subclass__(abstract)
        _register(cls)

    # Training

    def init(self, me: Learner, ctx: Context) -> Learner:
        """Fills `own` and `state`. Only `make_room` may change their shapes afterwards."""
        return me

    def make_room(self, me: Learner, fresh: Learner, ctx: Context) -> Learner:
        """Fits `own` and `state` to a larger `ctx.problem.tasks`, for which `init` has made `fresh`.

        A strategy that does not override it gets room for all tasks from the start.
        """
        return me

    def plan(self, task: int, problem: Problem) -> Plan:
        """The stages of one `task` of the `problem`."""
        return Plan()

    def architecture(self, model: Model, problem: Problem) -> Model:
        """What to run for the `problem` in place of the `model` that the user chose."""
        return model

    def place(self, me: Learner, batch: Batch, ctx: Context) -> tuple[Learner, jax.Array, jax.Array]:
        """In a stream, before each step: `me`, the task that the `batch` gets, and whether another has just ended."""
        return me, batch.task, jnp.array(False)

    def open_units(self, me: Learner, ctx: Context) -> list[jax.Array] | None:
        """For each site, the indices of the only units that the task uses. A built-in model then trains only those."""
        return None

    def training_batch(self, batch: Batch, me: Learner, ctx: Context) -> Batch:
        """What a step trains on, in place of the task's `batch`."""
        return batch

    def rehearsals(self, me: Learner, ctx: Context) -> Iterable[Rehearsal]:
        """Batches to run with the step's own. `loss` finds them in `outputs.rehearsed`."""
        return ()

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        """Changes the `view` of a `batch`: which weights run, and what the activation sites do."""
        return view

    def loss(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        """A term that needs a `batch` and its `outputs`, added to the objective's loss."""
        return 0.0

    def penalty(self, me: Learner, ctx: Context) -> Scalar:
        """A term on parameters alone."""
        return 0.0

    def quadratics(self, me: Learner, ctx: Context) -> Iterable[Quadratic]:
        """Penalties that may be stiff. Plain SGD takes them as an implicit step, which cannot diverge."""
        return ()

    def grads(self, grads: Learner, me: Learner, batch: Batch, ctx: Context) -> Learner:
        """Edits the `grads` of a `batch` before the optimiser sees them."""
        return grads

    def plasticity(self, me: Learner, ctx: Context) -> Params | None:
        """Factors for the change of the shared weights, as a tree or a prefix of it; 0 freezes exactly."""
        return None

    def observe(self, me: Learner, step: Step, ctx: Context) -> Learner:
        """Updates the state after a `step`."""
        return me

    # Predicting

    def deploy(self, me: Learner, ctx: Context) -> Learner:
        """The learner that predicts. Training continues from the unchanged one."""
        return me

    def infer(self, me: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        """The outputs for a test `batch`, where they take more than one pass. Run those in the mode `"measure"`."""
        return None

    def for_serving(self, task_given: bool) -> "Strategy":
        """The strategy that predicts for a user, who has a `task_given` or not. No example may depend on another."""
        return self

    def novelty_scores(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array | None:
        """`[examples]`: how unlike all known classes a `batch` is. By default, minus the largest of its `outputs`."""
        return None

    def readouts(self, problem: Problem) -> dict[str, "Strategy"]:
        """Other ways to predict from the same training, by name, to evaluate after each task of the `problem`."""
        return {}

    @property
    def adjustable(self) -> tuple[str, ...]:
        """The fields that act only after training, and so may be given anew to `load` and `predict`."""
        return ()

    # Reporting

    def monitor(self, me: Learner, ctx: Context) -> dict[str, jax.Array]:
        """Small arrays to log after each epoch."""
        return {}

    def describe(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """Arrays to report about the task of a test `batch` and its `outputs`, after the last task."""
        return {}

    def extra_parameters(self, me: Learner, problem: Problem) -> int:
        """How many trained values predicting needs for the `problem`, beyond the shared weights and the heads."""
        return 0

    # Compatibility

    def check_problem(self, problem: Problem) -> None:
        """Raises an `InputError` if it cannot learn the `problem`, whose `tasks` is their number, or 0 if unknown."""

    @property
    def needs_task(self) -> bool:
        """Whether predicting needs the task."""
        return False

    @property
    def has_contexts(self) -> bool:
        """Whether the body runs differently for each task."""
        return self.needs_task

    @property
    def anchors_weights(self) -> bool:
        """Whether it holds the weights near old ones, which helps only if batch norm's statistics are held too."""
        return type(self).quadratics is not Strategy.quadratics


class Growing(Strategy, abstract=True):
    """A strategy that grows in the usual way, which suits any whose arrays have a row a task, or none."""

    def make_room(self, me: Learner, fresh: Learner, ctx: Context) -> Learner:
        """Keeps what was learned, and takes the new rows from `fresh`."""
        return me.replace(own=laid_over(fresh.own, me.own), state=laid_over(fresh.state, me.state))
