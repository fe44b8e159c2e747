"""Methods combine generically: states are keyed by name, terms add, views chain and plasticities multiply."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cl_jax.core.extensions import AdamRestarter, Reporter, ScoringHead, SparseGate, TaskFinder
from cl_jax.core.model import Model
from cl_jax.core.stages import Apply, Fit, Stage
from cl_jax.core.strategy import Quadratic, Rewrite, Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal, View
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params, Scalar

Kind = TypeVar("Kind", bound=Strategy)


@dataclasses.dataclass(frozen=True)
class Hook:
    """It names a stage's function, so that compiled code outlives the values of the method's settings."""

    part: str
    function: str

    @classmethod
    def of(cls, bound_method: Any) -> "Hook":
        return cls(bound_method.__self__.name, bound_method.__name__)

    def __str__(self) -> str:
        return f"{self.part}.{self.function}"


class Combination(struct.PyTreeNode):
    """Any number of methods, run as one. With none, it is plain fine-tuning.

    Each part's hooks get a learner that holds only that part's `own` and `state`, and a random key of its own.
    """

    parts: tuple[Strategy, ...] = ()

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def uses_old_heads(self) -> bool:
        return any(part.uses_old_heads for part in self.parts)

    @property
    def finds_boundaries(self) -> bool:
        return any(part.takes_streams for part in self.of_kind(TaskFinder))

    def check(self, scenario: str) -> None:
        """Refuse a combination or a scenario that cannot work."""
        for first, second in itertools.permutations(self.parts, 2):
            clashes = [role for role in first.claims if role in second.claims]
            if first.name == second.name:
                reason = "it would be applied twice"
            elif first.runs_alone or clashes:
                reason = first.runs_alone or f"both decide {clashes[0].value}"
            else:
                continue
            raise InputError(f"{first.name} cannot be combined with {second.name}: {reason}. Use {first.name} alone")
        for part in self.parts:
            if part.needs_task and scenario != "task":
                raise InputError(
                    f"{part.name} needs the task at test time, which the {scenario} scenario does not give. "
                    "Use er, or si_cos_axda or si_sxda, which infer the task, or --scenario task"
                )

    def check_problem(self, problem: Problem) -> None:
        for part in self.parts:
            if problem.stream and not (part.takes_streams or (part.takes_found_boundaries and self.finds_boundaries)):
                raise InputError(
                    f"{part.name} must be told where tasks end, which a stream does not. Use si_sxda, er or er_ace"
                )
            part.check_problem(problem)

    def architecture(self, model: Model, problem: Problem) -> Model:
        for part in self.parts:
            model = part.architecture(model, problem)
        return model

    def init(self, learner: Learner, ctx: Context) -> Learner:
        empty = dict.fromkeys(part.name for part in self.parts)
        return self._in_turn(learner.replace(own=empty, state=empty), ctx, lambda part: part.init)

    def plan(self, task: int, problem: Problem) -> list[Stage]:
        plans = [part.plan(task, problem) for part in self.parts if part.takes_streams or not problem.stream]
        fits = [plan.fit for plan in plans if plan.fit is not None]
        if len(fits) > 1:
            raise InputError("two parts of the method both replace the training stage; use one of them")
        before, after = (plan.before for plan in plans), (plan.after for plan in plans)
        return list(itertools.chain(*before, *(fits or [[Fit()]]), *after))

    def rehearsals(self, learner: Learner, ctx: Context) -> dict[str, list[Rehearsal]]:
        return {part.name: list(part.rehearsals(own, ctx)) for part, own, ctx in self._each(learner, ctx)}

    def view(self, learner: Learner, batch: Batch, ctx: Context) -> View:
        view = View(learner.shared)
        for part, own, own_ctx in self._each(learner, ctx):
            view = part.view(view, own, batch, own_ctx)
        return view

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        def outputs_for(part: Strategy) -> Outputs:
            return outputs.replace(rehearsed=(outputs.rehearsed or {}).get(part.name))

        return sum(part.loss(own, batch, outputs_for(part), ctx) for part, own, ctx in self._each(learner, ctx))

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        return jnp.zeros(()) + sum(part.penalty(own, ctx) for part, own, ctx in self._each(learner, ctx))

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        return [term for part, own, ctx in self._each(learner, ctx) for term in part.quadratics(own, ctx)]

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        for part, own, own_ctx in self._each(learner, ctx):
            edited = part.grads(grads.replace(own=grads.own[part.name]), own, batch, own_ctx)
            grads = edited.replace(own=grads.own | {part.name: edited.own})
        return grads

    def plasticities(self, learner: Learner, ctx: Context) -> list[Params]:
        factors = (part.plasticity(own, ctx) for part, own, ctx in self._each(learner, ctx))
        return [factor for factor in factors if factor is not None]

    def observe(self, learner: Learner, step: Step, ctx: Context) -> tuple[Learner, list[Rewrite]]:
        """Return the learner after all parts, and the rewrites among their answers."""
        rewrites = []
        for part in self.parts:
            own = part.observe(_share(learner, part.name), step, _with_own_key(ctx, part.name))
            if isinstance(own, Rewrite):
                rewrites.append(own)
                own = own.learner
                step = step._replace(update=optax.tree.add(step.update, optax.tree.sub(own.shared, learner.shared)))
            learner = _with_share(learner, part.name, own)
        return learner, rewrites

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        return self._in_turn(learner, ctx, lambda part: part.deploy)

    def call(self, hook: Any, learner: Learner, *arguments: Any, ctx: Context) -> Any:
        """Run a stage's function, which a `Hook` names, on its method's share of the learner."""
        part, own, ctx = next(entry for entry in self._each(learner, ctx) if entry[0].name == hook.part)
        return getattr(part, hook.function)(own, *arguments, ctx)

    def update(self, hook: Any, learner: Learner, *arguments: Any, ctx: Context) -> Learner:
        """Run a stage's function that returns a learner."""
        return _with_share(learner, hook.part, self.call(hook, learner, *arguments, ctx=ctx))

    # The remaining functions ask only the parts that derive from an extension.

    def place(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[Learner, Batch]:
        """Give a stream's batch its task. Where that changes, the parts that wait for a task's end are told of one."""
        ended = jnp.array(False)
        for part in self.of_kind(TaskFinder):
            own, task, changed = part.place(_share(learner, part.name), batch, _with_own_key(ctx, part.name))
            learner, batch, ended = _with_share(learner, part.name, own), batch.replace(task=task), ended | changed

        def end_task(learner: Learner) -> Learner:
            plans = (part.plan(0, ctx.problem) for part in self.parts if not part.takes_streams)
            for stage in (stage for plan in plans for stage in plan.after):
                learner = self.update(Hook.of(cast(Apply, stage).change), learner, ctx=ctx)
            return learner

        return jax.lax.cond(ended, end_task, lambda learner: learner, learner), batch

    def infer(self, learner: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        inferred = (part.infer(own, batch, ctx) for part, own, ctx in self._each(learner, ctx, TaskFinder))
        return next(filter(None, inferred), None)

    def for_serving(self, task_given: bool) -> "Combination":
        return Combination(tuple(p.for_serving(task_given) if isinstance(p, TaskFinder) else p for p in self.parts))

    def for_predicting(self, learner: Learner) -> tuple["Combination", Learner]:
        """Return only the parts that act on a deployed `learner`, and that learner without the others' state."""
        parts = tuple(
            part for part in self.parts if type(part).view is not Strategy.view or isinstance(part, TaskFinder)
        )
        parameters = {part.name: learner.own[part.name] for part in parts}
        states = {part.name: learner.state[part.name] for part in parts}
        return Combination(parts), learner.replace(own=parameters, state=states)

    def open_units(self, learner: Learner, ctx: Context) -> list[jax.Array] | None:
        """Return None unless every part can do without the other units' weights."""
        found = (part.open_units(own, ctx) for part, own, ctx in self._each(learner, ctx, SparseGate))
        return next(filter(None, found), None) if all(part.acts_per_weight for part in self.parts) else None

    def steps_since_reset(self, learner: Learner, ctx: Context) -> list[Learner]:
        restarters = self._each(learner, ctx, AdamRestarter)
        return [ages for part, share, ctx in restarters for ages in part.steps_since_reset(share, ctx)]

    def novelty(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        for part, own, own_ctx in self._each(learner, ctx, ScoringHead):
            return part.novelty_scores(own, batch, outputs, own_ctx)
        return -outputs.logits.reshape(batch.weight.shape[0], -1).max(axis=1)

    def readouts(self, problem: Problem) -> dict[str, "Combination"]:
        return {
            name: Combination(tuple(variant if other is part else other for other in self.parts))
            for part in self.of_kind(Reporter)
            for name, variant in part.readouts(problem).items()
        }

    def monitor(self, learner: Learner, ctx: Context) -> dict[str, jax.Array]:
        return _prefixed({part.name: part.monitor(own, ctx) for part, own, ctx in self._each(learner, ctx, Reporter)})

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        reporters = self._each(learner, ctx, Reporter)
        return _prefixed({part.name: part.describe(own, batch, outputs, ctx) for part, own, ctx in reporters})

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return sum(part.extra_parameters(_share(learner, part.name), problem) for part in self.of_kind(Reporter))

    def _each(self, learner: Learner, ctx: Context, kind: Any = Strategy) -> Iterator[tuple[Any, Learner, Context]]:
        for part in self.of_kind(kind):
            yield part, _share(learner, part.name), _with_own_key(ctx, part.name)

    def _in_turn(self, learner: Learner, ctx: Context, hook_of: Callable[[Strategy], Any]) -> Learner:
        """Pass the learner through each part's hook, so that a part sees what the earlier ones did."""
        for part in self.parts:
            own = hook_of(part)(_share(learner, part.name), _with_own_key(ctx, part.name))
            learner = _with_share(learner, part.name, own)
        return learner


def _share(learner: Learner, name: str) -> Learner:
    return learner.replace(own=learner.own[name], state=learner.state[name])


def _with_share(learner: Learner, name: str, share: Learner) -> Learner:
    return share.replace(own=learner.own | {name: share.own}, state=learner.state | {name: share.state})


def _with_own_key(ctx: Context, name: str) -> Context:
    """Keys are folded from the name, so adding a part leaves the others' random numbers as they were."""
    return dataclasses.replace(ctx, key=jax.random.fold_in(ctx.key, zlib.crc32(name.encode()) >> 1))


def _prefixed(by_part: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{name}.{key}": value for name, values in by_part.items() for key, value in values.items()}
