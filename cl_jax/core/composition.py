"""Methods combine generically: states are keyed by name, terms add, views chain and plasticities multiply."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct

from cl_jax.core.model import Model
from cl_jax.core.stages import Apply, Fit, Stage
from cl_jax.core.strategy import Quadratic, Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal, View
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params, Scalar, laid_over


class Method(struct.PyTreeNode):
    """Any number of strategies, run as one. With none, it is plain fine-tuning."""

    parts: tuple[Strategy, ...] = ()

    @property
    def uses_old_heads(self) -> bool:
        return any(part.uses_old_heads for part in self.parts)

    @property
    def grows(self) -> bool:
        return all(type(part).make_room is not Strategy.make_room for part in self.parts)

    @property
    def finds_boundaries(self) -> bool:
        return any(type(part).place is not Strategy.place for part in self.parts)

    def check(self, scenario: str) -> None:
        """Refuses a combination or a scenario that cannot work."""
        for first, second in itertools.permutations(self.parts, 2):
            clash = [claim for claim in first.claims if claim in second.claims]
            if first.name == second.name:
                reason = "it would be applied twice"
            elif first.runs_alone or clash:
                reason = first.runs_alone or f"both decide {clash[0]}"
            else:
                continue
            raise InputError(f"{first.name} cannot be combined with {second.name}: {reason}. Use {first.name} alone")
        for part in self.parts:
            if part.needs_task and scenario != "task":
                raise InputError(
                    f"{part.name} needs the task at test time, which the {scenario} scenario does not give. "
                    f"Use {part.without_task}, or --scenario task"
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

    def plan(self, task: int, problem: Problem) -> list[Stage]:
        plans = [part.plan(task, problem) for part in self.parts if part.takes_streams or not problem.stream]
        fits = [plan.fit for plan in plans if plan.fit is not None]
        if len(fits) > 1:
            raise InputError("two parts of the method both replace the training stage; use one of them")
        before, after = (plan.before for plan in plans), (plan.after for plan in plans)
        return list(itertools.chain(*before, *(fits or [[Fit()]]), *after))

    def init(self, learner: Learner, ctx: Context) -> Learner:
        empty = dict.fromkeys(part.name for part in self.parts)
        return self._thread(learner.replace(own=empty, state=empty), ctx, lambda part, me, ctx: part.init(me, ctx))

    def make_room(self, learner: Learner, fresh: Learner, ctx: Context) -> Learner:
        grown = laid_over(fresh.replace(own={}, state={}), learner.replace(own={}, state={}))
        grown = grown.replace(own=learner.own, state=learner.state)
        return self._thread(grown, ctx, lambda part, me, ctx: part.make_room(me, _focus(fresh, part.name), ctx))

    def place(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[Learner, Batch]:
        """Gives a stream's batch its task. Where that changes, the parts that wait for a task's end are told of one."""
        ended = jnp.array(False)
        for part in self.parts:
            me, task, changed = part.place(_focus(learner, part.name), batch, _own_stream(ctx, part.name))
            learner, batch, ended = _unfocus(learner, part.name, me), batch.replace(task=task), ended | changed

        def end_task(learner: Learner) -> Learner:
            plans = (part.plan(0, ctx.problem) for part in self.parts if not part.takes_streams)
            for stage in (stage for plan in plans for stage in plan.after):
                learner = self.update(Hook.of(cast(Apply, stage).change), learner, ctx=ctx)
            return learner

        return jax.lax.cond(ended, end_task, lambda learner: learner, learner), batch

    def open_units(self, learner: Learner, ctx: Context) -> list[jax.Array] | None:
        """None unless every part can do without the other units' weights."""
        found = (part.open_units(me, ctx) for part, me, ctx in self._each(learner, ctx))
        return next(filter(None, found), None) if all(part.acts_per_weight for part in self.parts) else None

    def training_batch(self, batch: Batch, learner: Learner, ctx: Context) -> Batch:
        for part, me, own_ctx in self._each(learner, ctx):
            batch = part.training_batch(batch, me, own_ctx)
        return batch

    def rehearsals(self, learner: Learner, ctx: Context) -> dict[str, list[Rehearsal]]:
        return {part.name: list(part.rehearsals(me, ctx)) for part, me, ctx in self._each(learner, ctx)}

    def view(self, learner: Learner, batch: Batch, ctx: Context) -> View:
        view = View(learner.shared)
        for part, me, own_ctx in self._each(learner, ctx):
            view = part.view(view, me, batch, own_ctx)
        return view

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> Scalar:
        own = {part.name: outputs.replace(rehearsed=(outputs.rehearsed or {}).get(part.name)) for part in self.parts}
        return sum(part.loss(me, batch, own[part.name], ctx) for part, me, ctx in self._each(learner, ctx))

    def penalty(self, learner: Learner, ctx: Context) -> jax.Array:
        return jnp.zeros(()) + sum(part.penalty(me, ctx) for part, me, ctx in self._each(learner, ctx))

    def quadratics(self, learner: Learner, ctx: Context) -> list[Quadratic]:
        return [term for part, me, ctx in self._each(learner, ctx) for term in part.quadratics(me, ctx)]

    def grads(self, grads: Learner, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        for part, me, own_ctx in self._each(learner, ctx):
            edited = part.grads(grads.replace(own=grads.own[part.name]), me, batch, own_ctx)
            grads = edited.replace(own=grads.own | {part.name: edited.own})
        return grads

    def plasticities(self, learner: Learner, ctx: Context) -> list[Params]:
        factors = (part.plasticity(me, ctx) for part, me, ctx in self._each(learner, ctx))
        return [factor for factor in factors if factor is not None]

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        return self._thread(learner, ctx, lambda part, me, ctx: part.observe(me, step, ctx))

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        return self._thread(learner, ctx, lambda part, me, ctx: part.deploy(me, ctx))

    def infer(self, learner: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        return next(filter(None, (part.infer(me, batch, ctx) for part, me, ctx in self._each(learner, ctx))), None)

    def for_serving(self, task_given: bool) -> "Method":
        return Method(tuple(part.for_serving(task_given) for part in self.parts))

    def novelty(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        own = (part.novelty_scores(me, batch, outputs, ctx) for part, me, ctx in self._each(learner, ctx))
        return next((scores for scores in own if scores is not None), -outputs.logits.max(axis=1))

    def readouts(self, problem: Problem) -> dict[str, "Method"]:
        return {
            name: Method(tuple(variant if other is part else other for other in self.parts))
            for part in self.parts
            for name, variant in part.readouts(problem).items()
        }

    def monitor(self, learner: Learner, ctx: Context) -> dict[str, jax.Array]:
        return self._gather(learner, ctx, lambda part, me, ctx: part.monitor(me, ctx))

    def describe(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> dict[str, Any]:
        return self._gather(learner, ctx, lambda part, me, ctx: part.describe(me, batch, outputs, ctx))

    def extra_parameters(self, learner: Learner, problem: Problem) -> int:
        return sum(part.extra_parameters(_focus(learner, part.name), problem) for part in self.parts)

    def call(self, hook: "Hook", learner: Learner, *arguments: Any, ctx: Context) -> Any:
        """Runs a stage's function on its strategy's share of the learner."""
        part, me, ctx = next(entry for entry in self._each(learner, ctx) if entry[0].name == hook.part)
        return getattr(part, hook.function)(me, *arguments, ctx)

    def update(self, hook: "Hook", learner: Learner, *arguments: Any, ctx: Context) -> Learner:
        return _unfocus(learner, hook.part, self.call(hook, learner, *arguments, ctx=ctx))

    def _each(self, learner: Learner, ctx: Context) -> Iterator[tuple[Strategy, Learner, Context]]:
        for part in self.parts:
            yield part, _focus(learner, part.name), _own_stream(ctx, part.name)

    def _thread(self, learner: Learner, ctx: Context, hook: Callable[[Strategy, Learner, Context], Learner]) -> Learner:
        for part in self.parts:
            learner = _unfocus(learner, part.name, hook(part, _focus(learner, part.name), _own_stream(ctx, part.name)))
        return learner

    def _gather(self, learner: Learner, ctx: Context, hook: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        entries = self._each(learner, ctx)
        return {f"{part.name}.{key}": value for part, me, ctx in entries for key, value in hook(part, me, ctx).items()}


@dataclasses.dataclass(frozen=True)
class Hook:
    """A stage's function by name, so that compiled code outlives the values of the strategy's settings."""

    part: str
    function: str

    @classmethod
    def of(cls, bound_method: Any) -> "Hook":
        return cls(bound_method.__self__.name, bound_method.__name__)

    def __str__(self) -> str:
        return f"{self.part}.{self.function}"


def _focus(learner: Learner, name: str) -> Learner:
    return learner.replace(own=learner.own[name], state=learner.state[name])


def _unfocus(learner: Learner, name: str, me: Learner) -> Learner:
    return me.replace(own=learner.own | {name: me.own}, state=learner.state | {name: me.state})


def _own_stream(ctx: Context, name: str) -> Context:
    """Keys are folded from the name, so adding a part leaves the others' random numbers as they were."""
    return dataclasses.replace(ctx, key=jax.random.fold_in(ctx.key, zlib.crc32(name.encode()) >> 1))
