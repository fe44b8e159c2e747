"""Several methods run as one: states are keyed by name, terms add, views chain and plasticities multiply."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cl_jax.core.extensions import AdamRestarter, Reporter, ScoringHead, SparseGate, TaskFinder
from cl_jax.core.model import Model
from cl_jax.core.stages import Apply, Fit, Plan, Stage
from cl_jax.core.strategy import Quadratic, Rewrite, Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal, View
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params, Scalar

Kind = TypeVar("Kind", bound=Strategy)


@dataclasses.dataclass(frozen=True)
class Hook:
    """The name of a stage's function. Unlike a bound method, it stays equal when a setting's value changes."""

    part: str
    function: str

    @classmethod
    def of(cls, bound_method: Any) -> "Hook":
        return cls(bound_method.__self__.name, bound_method.__name__)

    def __str__(self) -> str:
        return f"{self.part}.{self.function}"


class Combination(struct.PyTreeNode):
    """Any number of methods, run as one. With none, it is plain fine-tuning.

    Most functions here call the hook of the same name on every part. A part sees only its *share* of the learner, which
    holds its entries of `own` and `state`, and gets a random key that no other part has.
    """

    parts: tuple[Strategy, ...] = ()

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def uses_old_heads(self) -> bool:
        return any(part.uses_old_heads for part in self.parts)

    @property
    def finds_boundaries(self) -> bool:
        """Whether a part notices by itself where a stream's tasks end."""
        return any(part.takes_streams for part in self.of_kind(TaskFinder))

    def check(self, scenario: str) -> None:
        """Refuse a combination or a scenario that cannot work."""
        for first, second in itertools.permutations(self.parts, 2):
            if reason := _conflict(first, second):
                raise InputError(
                    f"{first.name} cannot be combined with {second.name}: {reason}. Use {first.name} alone"
                )
        for part in self.parts:
            if part.needs_task and scenario != "task":
                raise InputError(
                    f"{part.name} needs the task at test time, which the {scenario} scenario does not give. "
                    "Use er, or si_cos_axda or si_sxda, which infer the task, or --scenario task"
                )

    def check_problem(self, problem: Problem) -> None:
        """Refuse a `problem` that any part cannot learn."""
        for part in self.parts:
            can_stream = part.takes_streams or (part.takes_found_boundaries and self.finds_boundaries)
            if problem.stream and not can_stream:
                raise InputError(
                    f"{part.name} must be told where tasks end, which a stream does not. Use si_sxda, er or er_ace"
                )
            if problem.per_position and not part.takes_positions:
                raise InputError(f"{part.name} needs one output for each example. Use ewc, si, lwf or er")
            part.check_problem(problem)

    def architecture(self, model: Model, problem: Problem) -> Model:
        for part in self.parts:
            model = part.architecture(model, problem)
        return model

    def init(self, learner: Learner, ctx: Context) -> Learner:
        empty = dict.fromkeys(part.name for part in self.parts)
        learner = learner.replace(own=empty, state=empty)
        for part in self.parts:
            share = part.init(_share(learner, part.name), _context_for(ctx, part.name))
            learner = _with_share(learner, part.name, share)
        return learner

    def plan(self, task: int, problem: Problem) -> list[Stage]:
        """Return a task's stages: those that the parts put before training, the training, and those after it."""
        plans = [part.plan(task, problem) for part in self.parts if part.takes_streams or not problem.stream]
        replacements = [plan.fit for plan in plans if plan.fit is not None]
        if len(replacements) > 1:
            raise InputError("two parts of the method both replace the training stage; use one of them")
        before = [stage for plan in plans for stage in plan.before]
        training = replacements[0] if replacements else [Fit()]
        after = [stage for plan in plans for stage in plan.after]
        return [*before, *training, *after]

    def plan_protection(self, problem: Problem) -> Plan:
        """Return the stages that make pretrained weights a finished task, or refuse a method that cannot do so."""
        advice = "Use ewc, mas, lwf or er"
        for part in self.parts:
            if part.cannot_protect:
                raise InputError(f"{part.name} cannot protect pretrained weights: {part.cannot_protect}. {advice}")
        if not any(part.keeps_tasks for part in self.parts):
            raise InputError(f"this method does nothing against forgetting, so it cannot protect. {advice}")
        plans = [part.plan_protection(problem) for part in self.parts]
        before = [stage for plan in plans for stage in plan.before]
        after = [stage for plan in plans for stage in plan.after]
        if any(isinstance(stage, Fit) for stage in (*before, *after)):
            raise InputError(f"this method ends a task by training, which would change pretrained weights. {advice}")
        return Plan(before=before, after=after)

    def rehearsals(self, learner: Learner, ctx: Context) -> dict[str, list[Rehearsal]]:
        rehearsals = {}
        for part, share, part_ctx in self._each(learner, ctx):
            rehearsals[part.name] = list(part.rehearsals(share, part_ctx))
        return rehearsals

    def view(self, learner: Learner, batch: Batch, ctx: Context) -> View:
        view = View(learner.shared)
        for part, share, part_ctx in self._each(learner, ctx):
            view = part.view(view, share, batch, part_ctx)
        return view

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        rehearsed = outputs.rehearsed or {}
        terms = []
        for part, share, part_ctx in self._each(learner, ctx):
            part_outputs = outputs.replace(rehearsed=rehearsed.get(part.name))
            terms.append(part.loss(share, batch, part_outputs, part_ctx))
        return sum(terms)

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        terms = [part.penalty(share, part_ctx) for part, share, part_ctx in self._each(learner, ctx)]
        return jnp.zeros(()) + sum(terms)

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        terms: list[Quadratic] = []
        for part, share, part_ctx in self._each(learner, ctx):
            terms.extend(part.quadratics(share, part_ctx))
        return terms

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        for part, share, part_ctx in self._each(learner, ctx):
            edited = part.grads(grads.replace(own=grads.own[part.name]), share, batch, part_ctx)
            grads = edited.replace(own=grads.own | {part.name: edited.own})
        return grads

    def plasticities(self, learner: Learner, ctx: Context) -> list[Params]:
        factors = [part.plasticity(share, part_ctx) for part, share, part_ctx in self._each(learner, ctx)]
        return [factor for factor in factors if factor is not None]

    def observe(self, learner: Learner, step: Step, ctx: Context) -> tuple[Learner, list[Rewrite]]:
        """Return the learner after all parts have seen the `step`, and the rewrites among their answers."""
        rewrites = []
        for part in self.parts:
            answer = part.observe(_share(learner, part.name), step, _context_for(ctx, part.name))
            if isinstance(answer, Rewrite):
                rewrites.append(answer)
                share = answer.learner
                change = optax.tree.sub(share.shared, learner.shared)
                step = step._replace(update=optax.tree.add(step.update, change))
            else:
                share = answer
            learner = _with_share(learner, part.name, share)
        return learner, rewrites

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        for part in self.parts:
            share = part.deploy(_share(learner, part.name), _context_for(ctx, part.name))
            learner = _with_share(learner, part.name, share)
        return learner

    def call(self, hook: Any, learner: Learner, *arguments: Any, ctx: Context) -> Any:
        """Run a stage's function, which a `Hook` names, on its method's share of the learner."""
        part = next(part for part in self.parts if part.name == hook.part)
        function = getattr(part, hook.function)
        return function(_share(learner, part.name), *arguments, _context_for(ctx, part.name))

    def update(self, hook: Any, learner: Learner, *arguments: Any, ctx: Context) -> Learner:
        """Run a stage's function that returns a share, and put that back into the learner."""
        return _with_share(learner, hook.part, self.call(hook, learner, *arguments, ctx=ctx))

    # The remaining functions ask only the parts that derive from an extension.

    def place(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[Learner, Batch]:
        """Give a stream's batch its task. Where that changes, the parts that wait for a task's end are told of one."""
        has_ended = jnp.array(False)
        for part in self.of_kind(TaskFinder):
            share, task, has_changed = part.place(_share(learner, part.name), batch, _context_for(ctx, part.name))
            learner = _with_share(learner, part.name, share)
            batch = batch.replace(task=task)
            has_ended |= has_changed

        def end_task(learner: Learner) -> Learner:
            waiting = [part for part in self.parts if not part.takes_streams]
            for part in waiting:
                for stage in part.plan(0, ctx.problem).after:
                    learner = self.update(Hook.of(cast(Apply, stage).change), learner, ctx=ctx)
            return learner

        return jax.lax.cond(has_ended, end_task, lambda learner: learner, learner), batch

    def infer(self, learner: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        """Return the outputs of the first part that makes them itself, or None if one pass of the network will do."""
        for part, share, part_ctx in self._each(learner, ctx, TaskFinder):
            outputs = part.infer(share, batch, part_ctx)
            if outputs is not None:
                return outputs
        return None

    def for_serving(self, task_given: bool) -> "Combination":
        parts = [part.for_serving(task_given) if isinstance(part, TaskFinder) else part for part in self.parts]
        return Combination(tuple(parts))

    def for_predicting(self, learner: Learner) -> tuple["Combination", Learner]:
        """Return only the parts that act on a deployed `learner`, and that learner without the others' state."""
        parts = tuple(part for part in self.parts if _acts_when_predicting(part))
        parameters = {part.name: learner.own[part.name] for part in parts}
        states = {part.name: learner.state[part.name] for part in parts}
        return Combination(parts), learner.replace(own=parameters, state=states)

    def open_units(self, learner: Learner, ctx: Context) -> list[jax.Array] | None:
        """Return the units that the current task uses, or None if a step needs the other units' weights too."""
        if not all(part.acts_per_weight for part in self.parts):
            return None
        for part, share, part_ctx in self._each(learner, ctx, SparseGate):
            if units := part.open_units(share, part_ctx):
                return units
        return None

    def steps_since_reset(self, learner: Learner, ctx: Context) -> list[Learner]:
        ages: list[Learner] = []
        for part, share, part_ctx in self._each(learner, ctx, AdamRestarter):
            ages.extend(part.steps_since_reset(share, part_ctx))
        return ages

    def novelty(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        """Return how unlike all known classes each example is. By default that is minus its largest logit."""
        if heads := self.of_kind(ScoringHead):
            head = heads[0]
            return head.novelty_scores(_share(learner, head.name), batch, outputs, _context_for(ctx, head.name))
        if not isinstance(outputs.logits, jax.Array):
            return jnp.zeros_like(batch.weight)
        return -outputs.logits.reshape(batch.weight.shape[0], -1).max(axis=1)

    def readouts(self, problem: Problem) -> dict[str, "Combination"]:
        """Return the other ways to predict, by name. Each is this combination with one part replaced."""
        readouts = {}
        for reporter in self.of_kind(Reporter):
            for name, replacement in reporter.readouts(problem).items():
                readouts[name] = Combination(tuple(replacement if part is reporter else part for part in self.parts))
        return readouts

    def monitor(self, learner: Learner, ctx: Context) -> dict[str, jax.Array]:
        figures: dict[str, jax.Array] = {}
        for part, share, part_ctx in self._each(learner, ctx, Reporter):
            figures |= _prefixed(part.name, part.monitor(share, part_ctx))
        return figures

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for part, share, part_ctx in self._each(learner, ctx, Reporter):
            figures |= _prefixed(part.name, part.describe(share, batch, outputs, part_ctx))
        return figures

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return sum(part.extra_parameters(_share(learner, part.name), problem) for part in self.of_kind(Reporter))

    def _each(self, learner: Learner, ctx: Context, kind: Any = Strategy) -> Iterator[tuple[Any, Learner, Context]]:
        """Yield each part of a `kind`, with its share of the learner and its context."""
        for part in self.of_kind(kind):
            yield part, _share(learner, part.name), _context_for(ctx, part.name)


def _conflict(first: Strategy, second: Strategy) -> str:
    """Return why `first` cannot run beside `second`, or an empty text if it can."""
    if first.name == second.name:
        return "it would be applied twice"
    if first.runs_alone:
        return first.runs_alone
    for role in first.claims:
        if role in second.claims:
            return f"both decide {role.value}"
    return ""


def _acts_when_predicting(part: Strategy) -> bool:
    return type(part).view is not Strategy.view or isinstance(part, TaskFinder)


def _share(learner: Learner, name: str) -> Learner:
    """Return the learner as the part of that `name` sees it."""
    return learner.replace(own=learner.own[name], state=learner.state[name])


def _with_share(learner: Learner, name: str, share: Learner) -> Learner:
    """Return the whole learner after a part has changed its `share`, which includes the weights."""
    return share.replace(own=learner.own | {name: share.own}, state=learner.state | {name: share.state})


def _context_for(ctx: Context, name: str) -> Context:
    """Give a part a key that follows from its name, so that adding a part leaves the others' random numbers alone."""
    return dataclasses.replace(ctx, key=jax.random.fold_in(ctx.key, zlib.crc32(name.encode()) >> 1))


def _prefixed(name: str, figures: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in figures.items()}
