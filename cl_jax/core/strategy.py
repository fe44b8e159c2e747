"""The hooks through which a method acts on the one training loop."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import jax

from cl_jax.core.model import Model
from cl_jax.core.stages import Plan
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.ops.trees import Params, Scalar


class Quadratic(NamedTuple):
    """The penalty `stiffness / 2 * (shared - anchor)^2`, summed over the shared weights."""

    stiffness: Params
    anchor: Params


class Step(NamedTuple):
    """One optimiser step that has just been taken."""

    batch: Batch
    outputs: Outputs
    grads: Params  # of the shared weights, from the terms that need data: no penalty is in them
    update: Params  # what the shared weights changed by


@dataclass_transform(frozen_default=True)
class Strategy:
    """A method: its settings as fields, and pure hooks that each do nothing by default.

    Subclasses become frozen dataclasses and pytrees. `float` fields are traced, so a sweep over them does not
    recompile; all other fields are static and must be hashable.
    """

    name: ClassVar[str]  # keys its state; the class's name in lower case unless given
    needs_sites: ClassVar[bool] = False  # the model must call `activation`
    needs_layers: ClassVar[bool] = False  # the model must be a built-in one
    uses_old_heads: ClassVar[bool] = False  # otherwise a step touches only the current task's head
    claims: ClassVar[tuple[str, ...]] = ()  # what no other part of a combination may also decide
    runs_alone: ClassVar[str] = ""  # if set, why it cannot be combined
    without_task: ClassVar[str] = "er"  # a method to suggest where the scenario gives no task

    def __init_subclass__(cls) -> None:
        cls.name = getattr(cls, "name", cls.__name__.lower())
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        traced = [field.name for field in fields if field.type in (float, "float")]
        jax.tree_util.register_dataclass(cls, traced, [field.name for field in fields if field.name not in traced])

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

    def architecture(self, model: Model, problem: Problem) -> Model:
        """The model to run in place of the one that the user chose."""
        return model

    def init(self, me: Learner, ctx: Context) -> Learner:
        """Fills `own` and `state`. Shapes must not change afterwards."""
        return me

    def plan(self, task: int, problem: Problem) -> Plan:
        return Plan()

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        """Says which weights run and what the activation sites do."""
        return view

    def loss(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        """A term that needs data, added to the cross-entropy."""
        return 0.0

    def penalty(self, me: Learner, ctx: Context) -> Scalar:
        """A term on parameters alone."""
        return 0.0

    def quadratics(self, me: Learner, ctx: Context) -> Iterable[Quadratic]:
        """Penalties that may be stiff. Plain SGD takes them as an implicit step, which cannot diverge."""
        return ()

    def grads(self, grads: Learner, me: Learner, batch: Batch, ctx: Context) -> Learner:
        """Edits the gradients before the optimiser sees them."""
        return grads

    def plasticity(self, me: Learner, ctx: Context) -> Params | None:
        """Factors for the change of the shared weights, as a tree or a prefix of it; 0 freezes exactly."""
        return None

    def observe(self, me: Learner, step: Step, ctx: Context) -> Learner:
        """Updates the state after a step."""
        return me

    def deploy(self, me: Learner, ctx: Context) -> Learner:
        """The learner that predicts between tasks. Training continues from the unchanged one."""
        return me

    def readouts(self, problem: Problem) -> dict[str, "Strategy"]:
        """Other ways to predict from the same training, evaluated after each task under these names."""
        return {}

    def monitor(self, me: Learner, ctx: Context) -> dict[str, jax.Array]:
        """Small arrays to log after each epoch."""
        return {}

    def describe(self, me: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        """Arrays to report about the task of a test batch, after the last task."""
        return {}

    def extra_parameters(self, me: Learner, problem: Problem) -> int:
        """How many trained values predicting needs beyond the shared weights and the heads."""
        return 0
