"""The base class of all methods, with the hooks through which a method acts on the one training step."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import jax

from cl_jax.config.setting import Section
from cl_jax.core.model import Model
from cl_jax.core.stages import Plan
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal, View
from cl_jax.ops.trees import Params, Scalar

_EXTENSION_BY_HOOK: dict[str, type] = {}


class Quadratic(NamedTuple):
    """The penalty `stiffness / 2 * (shared - anchor)^2`, summed over the shared weights.

    Attributes:
        stiffness: a tree like the shared weights.
        anchor: the weights that the penalty pulls towards.
    """

    stiffness: Params
    anchor: Params


class Step(NamedTuple):
    """One optimiser step that has just been taken.

    Attributes:
        batch: the batch that it trained on.
        outputs: the network's outputs before the step.
        grads: the shared weights' gradients from the terms that need data. No penalty is in them.
        update: what the shared weights changed by, with any `Rewrite` of the methods before this one.
        view: how the network ran on the batch.
    """

    batch: Batch
    outputs: Outputs
    grads: Params
    update: Params
    view: View = View(None)


class Rewrite(NamedTuple):
    """What `observe` returns if it has changed the weights. Those that any method freezes then stay as they were.

    Attributes:
        learner: the learner with the changed `shared` weights and `heads`.
        reset: masks for those two fields, true where a weight starts anew. The optimiser forgets its moments there.
    """

    learner: Learner
    reset: Learner | None = None


class Role(enum.Enum):
    """A decision that only one method of a combination can make. Each value completes "both decide"."""

    ACTIVATION = "what replaces ReLU"
    OLD_WEIGHTS = "how old weights are kept"
    UNIT_INTERACTION = "whether frozen units see free ones"
    REPLAY = "what is replayed"


class Variant(NamedTuple):
    """One of several names under which the command offers a class.

    Attributes:
        summary: one line for `cl-jax list`.
        fields: the values that the name decides.
        tuned_as: names that train alike, whose tuned settings it takes.
        title: what a report calls it, in place of the class's `title`.
    """

    summary: str
    fields: Mapping[str, Any] = MappingProxyType({})
    tuned_as: tuple[str, ...] = ()
    title: str = ""


class Strategy(Section, abstract=True):
    """A method. Its settings are fields, and its hooks are pure functions that do nothing by default.

    A subclass becomes a frozen dataclass and a pytree. Its `float` fields are traced, so a sweep over them does not
    recompile. All other fields are static, and must be hashable. `cl-jax list` shows its docstring's first line.

    In every hook, `learner` is a `Learner` with this method's `own` and `state`, and `ctx` is a `Context`.

    Attributes:
        name: the key of its settings, its state and its random numbers. By default it is the class's, in lower case.
        title: what a report calls it. By default it is the class's name.
        variants: several names for the command to offer, in place of `name`.
        needs_sites: whether the model must call `activation`.
        needs_layers: whether the model must be the built-in MLP or AlexNet.
        needs_heads: whether it needs the trainer's heads, and so cannot take a model with its own output layer.
        uses_old_heads: whether a step needs every task's head, and not only the current one.
        uses_progress: whether it reads `ctx.progress`, for which `trainer` needs `steps_per_epoch`.
        takes_streams: whether it needs no task and no boundary. Its stages may then run at any point of a stream.
        takes_found_boundaries: whether it can stream beside a `TaskFinder`. Its plan must hold only `Apply` stages,
            after training. They then run at each change that is found.
        acts_per_weight: whether its hooks treat each shared weight apart from the others. Beside a `SparseGate`, they
            are then given only the weights between open units.
        claims: the `Role`s that no other method of a combination may also have.
        runs_alone: the reason why it cannot be combined, if there is one.
        cannot_protect: the reason why it cannot take pretrained weights as a finished task, if there is one.
        keeps_tasks: whether it does anything by itself against forgetting.
        takes_positions: whether it works with heads at each position.
        mixes_tasks: whether one pass can run examples of several tasks. Otherwise `predict` takes them one by one.

    Examples:
        >>> import cl_jax, optax
        >>> class WeightDecay(cl_jax.Strategy):
        ...     strength: float = 0.01
        ...     def penalty(self, learner, ctx):
        ...         return self.strength * optax.tree.norm(learner.shared, squared=True)
        >>> learner = cl_jax.Learner(shared={"w": 3.0})
        >>> float(WeightDecay(strength=0.5).penalty(learner, ctx=None))
        4.5
    """

    variants: ClassVar[Mapping[str, Variant]] = {}
    needs_sites: ClassVar[bool] = False
    needs_layers: ClassVar[bool] = False
    needs_heads: ClassVar[bool] = False
    uses_old_heads: ClassVar[bool] = False
    uses_progress: ClassVar[bool] = False
    takes_streams: ClassVar[bool] = False
    takes_found_boundaries: ClassVar[bool] = False
    acts_per_weight: ClassVar[bool] = False
    claims: ClassVar[tuple[Role, ...]] = ()
    runs_alone: ClassVar[str] = ""
    cannot_protect: ClassVar[str] = ""
    keeps_tasks: ClassVar[bool] = True
    takes_positions: ClassVar[bool] = True
    mixes_tasks: ClassVar[bool] = True
    title: ClassVar[str] = ""

    def __init_subclass__(cls, abstract: bool = False, extension: bool = False) -> None:
        super().__init_subclass__(abstract or extension)
        _register_pytree(cls)
        _check_extension_hooks(cls)
        if extension:
            _EXTENSION_BY_HOOK.update({name: cls for name in vars(cls) if not name.startswith("_")})

    def __new__(cls, *arguments: Any, **fields: Any) -> Self:
        """Note which fields are given, because a run fills the others with the defaults for its benchmark."""
        strategy = super().__new__(cls)
        object.__setattr__(strategy, "_given", frozenset(fields))
        return strategy

    @property
    def needs_task(self) -> bool:
        """Whether predicting needs the task."""
        return False

    @property
    def anchors_weights(self) -> bool:
        """Whether it holds the weights near old ones, which helps only if batch norm's statistics are held too."""
        return type(self).quadratics is not Strategy.quadratics

    @property
    def adjustable(self) -> tuple[str, ...]:
        """The fields that act only after training, and so may be given anew to `load` and `predict`."""
        return ()

    def check_problem(self, problem: Problem) -> None:
        """Raise an `InputError` if it cannot learn the `problem`, whose `tasks` is their number, or 0 if unknown."""

    def architecture(self, model: Model, problem: Problem) -> Model:
        """Return the network to run for the `problem`, in place of the `model` that the user chose."""
        return model

    def init(self, learner: Learner, ctx: Context) -> Learner:
        """Fill `own` and `state`. Their shapes may depend on `ctx.problem.tasks`, and must not change afterwards.

        When there is no place for the next task, this runs again with a larger number. What was learned is then copied
        into the leading corner of each new array.
        """
        return learner

    def plan(self, task: int, problem: Problem) -> Plan:
        """Return the stages of one `task` of the `problem`."""
        return Plan()

    def plan_protection(self, problem: Problem) -> Plan:
        """Return the stages by which `Trainer.protect` makes pretrained weights the first task of the `problem`.

        None of them may train. By default they are those that end a first task.
        """
        return Plan(after=self.plan(0, problem).after)

    def rehearsals(self, learner: Learner, ctx: Context) -> Iterable[Rehearsal]:
        """Return batches to run with the step's own. `loss` finds them in `outputs.rehearsed`."""
        return ()

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        """Change the `view` of a `batch`, which says what weights run and what the activation sites do."""
        return view

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        """Return a term that needs a `batch` and its `outputs`. It is added to the objective's loss."""
        return 0.0

    def penalty(self, learner: Learner, ctx: Context) -> Scalar:
        """Return a term that needs only parameters."""
        return 0.0

    def quadratics(self, learner: Learner, ctx: Context) -> Iterable[Quadratic]:
        """Return penalties that may be stiff. Plain SGD takes them as an implicit step, which cannot diverge."""
        return ()

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Edit the `grads` of a `batch` before the optimiser sees them."""
        return grads

    def plasticity(self, learner: Learner, ctx: Context) -> Params | None:
        """Return factors for the change of the shared weights, as a tree or a prefix of it. A 0 freezes exactly."""
        return None

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner | Rewrite:
        """Update the state after a `step`. To change the weights too, return the learner in a `Rewrite`."""
        return learner

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        """Return the learner that predicts. Training continues from the unchanged one."""
        return learner


def _check_extension_hooks(cls: type) -> None:
    """Refuse a class that has an extension's hook without deriving from it, because nothing would call that hook."""
    for name in vars(cls):
        extension = _EXTENSION_BY_HOOK.get(name)
        if extension and not issubclass(cls, extension):
            raise TypeError(
                f"{cls.__name__}.{name} would never be used: derive the class from cl_jax.{extension.__name__}"
            )


def _register_pytree(cls: Any) -> None:
    """Make a strategy a pytree whose leaves are its `float` fields, and whose structure holds its class.

    With `register_dataclass`, JAX takes two classes with equal fields for one structure, and may then run the compiled
    code of one for the other.
    """
    traced = [field.name for field in dataclasses.fields(cls) if field.type in (float, "float")]
    static = [field.name for field in dataclasses.fields(cls) if field.name not in traced]

    def flatten(strategy: Any) -> tuple[list[Any], Any]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(strategy, name)) for name in traced]
        static_values = [getattr(strategy, name) for name in static]
        return leaves, (cls, *static_values)

    def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
        _, *static_values = structure
        fields = dict(zip(static + traced, [*static_values, *leaves], strict=True))
        # JAX may put any object in a leaf's place, so `__init__` must not check the fields.
        strategy = cls.__new__(cls, **fields)
        vars(strategy).update(fields)
        return strategy

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
