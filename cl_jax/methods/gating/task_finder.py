"""Finding an example's context, and a stream's changes of context, from the statistics of fixed features."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.extensions import Reporter, TaskFinder
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.stages import Plan, Sweep
from cl_jax.core.strategy import Step, Strategy
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem
from cl_jax.methods.gating.context_statistics import (
    ABSENT,
    MIN_EXAMPLES,
    ChangeDetector,
    ClassGaussians,
    ContextIndex,
    draw_filters,
    fixed_features,
    largest,
    reads_sequences,
    resampled,
    suits_patches,
)
from cl_jax.ops.trees import Params, tree_row

SURVEY_BATCH_SIZE = 256  # Each batch costs a pass over the Gram matrix.
RETURN_THRESHOLD = 2.0  # Below this surprise a batch returns to an old context. It allows for a batch of one.


class FinderState(NamedTuple):
    """The contexts, and the statistics that tell them apart.

    Attributes:
        contexts: what the subclass keeps, with a row for each context.
        current: the context that is being learned.
        opened: the number of contexts so far.
        filters: those of the patch features, or None where the inputs are the features.
        atlas: the Gaussians of each context's classes.
        watch: the detector of a stream's changes.
        solution: the solved Gaussians, which only a deployed learner has.
    """

    contexts: Params
    current: jax.Array
    opened: jax.Array
    filters: Params
    atlas: ClassGaussians
    watch: ChangeDetector
    solution: ContextIndex | None = None


class GaussianTaskFinder(TaskFinder, Reporter, abstract=True):
    """A base for a method with contexts, which finds the context of each example by Gaussians over fixed features.

    A subclass says what a context is: it gives `blank_contexts`, `open`, `enter`, and a `view` for the batch's task.
    """

    features: Literal["auto", "inputs"] = setting(
        "auto", "fixed features that identify the task; auto uses patches if the model convolves", ("auto", "inputs")
    )
    shrinkage: float = setting(0.1, "shrinkage of the features' covariance towards the identity", "(0, 1]")
    temperature: float = setting(
        0.0, "divisor of the statistics' scores; 0 means 1 for patches and 10 otherwise", AT_LEAST_ZERO
    )
    vote: float = setting(1.0, "weight of the statistics beside the network, among a context's classes", AT_LEAST_ZERO)
    candidates: int = setting(3, "number of likeliest contexts that the network runs an example in", "[1, 64]")
    shortlist: int = setting(
        4, "number of contexts to score fully, once there are over 16 times as many; 0 scores all", "[0, 64]"
    )
    threshold: float = setting(15.0, "in a stream, the evidence that makes a change", POSITIVE)
    most: int = setting(64, "number of contexts that a stream may open", "[1, 1000]")
    compare: bool = setting(False, "also evaluate the network alone, the statistics alone and the exact search")
    per_step: bool = setting(True, "treat each step of a sequence alone, so that none sees a later one")
    task_given: bool | None = None  # By default, the scenario decides.
    trusts_network: bool = True

    needs_heads = True
    takes_positions = False
    takes_streams = True

    @property
    def adjustable(self) -> tuple[str, ...]:
        return ("shrinkage", "temperature", "vote", "candidates", "shortlist")

    def blank_contexts(self, capacity: int, problem: Problem) -> Params:
        """Return a tree with a row for each of `capacity` contexts."""
        raise NotImplementedError

    def open(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        """Return the contexts, with the current one made for its first `batch`."""
        raise NotImplementedError

    def enter(self, learner: Learner) -> Learner:
        """Return the learner with the current context's parameters in `own`."""
        raise NotImplementedError

    def init(self, learner: Learner, ctx: Context) -> Learner:
        problem = ctx.problem
        batch = problem.blank_batch()
        capacity = self.most if problem.stream else problem.tasks
        filters = None
        if self.features == "auto" and suits_patches(problem):
            filters = optax.tree.zeros_like(jax.eval_shape(draw_filters, batch, ctx.key))
        classes = _members(batch, ctx).shape[1]
        width = jax.eval_shape(lambda: self._features(filters, batch, ctx)).size
        state = FinderState(
            contexts=self.blank_contexts(capacity, problem),
            current=jnp.int32(0),
            opened=jnp.int32(0),
            filters=filters,
            atlas=ClassGaussians.blank(capacity, classes, width),
            watch=ChangeDetector(usual=jnp.zeros((capacity, 2)), evidence=jnp.zeros(())),
        )
        return self.enter(learner.replace(state=state))

    def plan(self, task: int, problem: Problem) -> Plan:
        if problem.stream:
            return Plan()
        return Plan(before=[Sweep(self.begin, batches=1)], after=[Sweep(self.survey, batch_size=SURVEY_BATCH_SIZE)])

    def begin(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Open a new context for its first `batch`, and make it the current one."""
        state = learner.state
        context = state.opened if ctx.problem.stream else ctx.task
        filters = state.filters
        if filters is not None:  # The first context draws the filters for all.
            filters = jax.lax.cond(state.opened > 0, lambda: state.filters, lambda: draw_filters(batch, ctx.key))
        first_mean = batch.mean(self._features(filters, batch, ctx))
        gaussians = state.atlas._replace(glimpses=state.atlas.glimpses.at[context].set(first_mean))
        learner = learner.with_state(current=context, opened=context + 1, filters=filters, atlas=gaussians)
        contexts = self.open(learner, batch, ctx)
        return self.enter(learner.with_state(contexts=contexts))

    def survey(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        """Add a batch to the current context's Gaussians."""
        state = learner.state
        features = self._features(state.filters, batch, ctx)
        return learner.with_state(atlas=state.atlas.add(state.current, features, _members(batch, ctx)))

    def place(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[Learner, jax.Array, jax.Array]:
        """Stay in the current context until the evidence of a change passes the threshold."""
        state = learner.state
        features = self._features(state.filters, batch, ctx)
        members = _members(batch, ctx)

        def surprise_in(context: jax.Array) -> jax.Array:
            return state.watch.surprise(state.atlas, context, features, members)

        def change_context() -> Learner:
            """Return to the old context that fits best, if it fits well or no new one can open. Otherwise open one."""
            surprises = jax.lax.map(surprise_in, jnp.arange(self.most))
            surprises = jnp.where(state.atlas.counts.sum(axis=1) >= MIN_EXAMPLES, surprises, jnp.inf)
            should_return = (surprises.min() < RETURN_THRESHOLD) | (state.opened == self.most)
            returned = learner.with_state(current=surprises.argmin())
            return jax.lax.cond(should_return, lambda: self.enter(returned), lambda: self.begin(learner, batch, ctx))

        evidence = jnp.maximum(state.watch.evidence + surprise_in(state.current), 0)
        should_change = (evidence > self.threshold) | (state.opened == 0)
        placed = jax.lax.cond(should_change, change_context, lambda: learner)
        detector = state.watch._replace(evidence=jnp.where(should_change, 0, evidence))
        context = placed.state.current
        return placed.with_state(watch=detector), context, context != state.current

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        """In a stream, add each step's examples to the statistics."""
        if not ctx.problem.stream:
            return learner
        state = learner.state
        batch = step.batch.unaugmented()
        features = self._features(state.filters, batch, ctx)
        members = _members(batch, ctx)
        detector = state.watch.follow(state.atlas, state.current, features, members)
        gaussians = state.atlas.add(state.current, features, members)
        return learner.with_state(watch=detector, atlas=gaussians)

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        return learner.with_state(solution=learner.state.atlas.solved(self.shrinkage))

    def infer(self, learner: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        """Run the network in each example's likeliest contexts, and join its answers with those of the statistics."""
        problem = ctx.problem
        has_classes = problem.objective == CLASSIFICATION
        is_task_given = self._is_task_given(problem)
        if learner.state.solution is None or (is_task_given and not has_classes):
            return None

        def run_in(context: jax.Array) -> Outputs:
            return ctx.forward(batch.replace(task=context), mode="measure")

        contexts, scores = self._likeliest(learner, batch, ctx)
        runs = jax.vmap(run_in, in_axes=1)(contexts)
        keeps_task = is_task_given or problem.stream
        outputs = tree_row(runs, 0).replace(task=batch.task if keeps_task else contexts[:, 0])
        if not has_classes:
            return outputs

        joint = self._joint_scores(runs.logits.swapaxes(0, 1), scores, problem)
        is_best = jax.nn.one_hot(joint.max(axis=2).argmax(axis=1), contexts.shape[1], dtype=bool)
        if not keeps_task:
            outputs = outputs.replace(task=jnp.sum(contexts * is_best, axis=1))
        if problem.scenario == "task":  # Each head has classes of its own.
            joint = jnp.where(is_best[..., None], joint, ABSENT)
        logits = jax.nn.logsumexp(joint, axis=1)
        logits = jnp.where(logits > ABSENT / 2, jax.nn.log_softmax(logits), problem.objective._absent)
        return outputs.replace(logits=logits)

    def for_serving(self, task_given: bool) -> Strategy:
        return replace(self, task_given=task_given)

    def readouts(self, problem: Problem) -> dict[str, Strategy]:
        readouts: dict[str, Any] = {}
        if self.compare:
            readouts["network_alone"] = replace(self, vote=0.0)
            readouts["statistics_alone"] = replace(self, trusts_network=False)
        if problem.scenario == "task":
            inferring = {f"task_inferred_{name}": method.for_serving(False) for name, method in readouts.items()}
            return {**readouts, "task_inferred": self.for_serving(False), **inferring}
        if self.compare:
            readouts["exact_search"] = replace(self, shortlist=0)
        return readouts

    def _is_task_given(self, problem: Problem) -> bool:
        if problem.stream:
            return False
        return problem.scenario == "task" if self.task_given is None else self.task_given

    def _joint_scores(self, logits: jax.Array, scores: jax.Array, problem: Problem) -> jax.Array:
        """Return the log-probabilities of each context and class, up to a constant, as `[examples, contexts, classes]`.

        The statistics' `scores` choose among contexts, and they and the network together among a context's classes.
        """
        is_possible = (scores > ABSENT) & (logits > ABSENT)
        network = _log_shares(logits, is_possible)
        statistics = _log_shares(scores, is_possible)
        within_context = network + self.vote * statistics if self.trusts_network else statistics
        if problem.scenario != "domain":  # Otherwise a context of many classes would lose for being less sure.
            within_context = _log_shares(within_context, is_possible)
        of_context = jax.nn.logsumexp(scores, axis=2, keepdims=True)
        return jnp.where(is_possible, of_context + within_context, ABSENT)

    def _features(self, filters: Params, batch: Batch, ctx: Context) -> jax.Array:
        """Return the fixed features, whose number does not depend on the length of a sequence."""
        if self.per_step and reads_sequences(ctx.problem):
            batch = batch.replace(inputs=jax.tree.map(resampled, batch.inputs))
        return fixed_features(filters, batch)

    def _likeliest(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[jax.Array, jax.Array]:
        """Return the likeliest contexts, `[examples, candidates]`, and the statistics' scores of their classes."""
        state = learner.state
        has_classes = ctx.problem.objective == CLASSIFICATION
        features = self._features(state.filters, batch, ctx)
        allowed = state.atlas.counts > 0
        if not ctx.problem.stream:
            allowed = ctx.classes if has_classes else jnp.ones_like(allowed)

        if self._is_task_given(ctx.problem):
            contexts = jnp.broadcast_to(batch.task, batch.weight.shape)[:, None]
            scores = state.solution.scores(features, allowed, contexts if batch.task.ndim else contexts[:1])
        else:
            is_opened = jnp.arange(len(allowed))[:, None] < state.opened.clip(1)
            shortlist = max(self.shortlist, self.candidates) if self.shortlist else 0
            contexts, scores = state.solution.search(features, allowed & is_opened, shortlist)

        # A Gaussian is far too sure of raw inputs, and about right for patch features.
        default_temperature = 10 if state.filters is None else 1
        temperature = jnp.where(self.temperature > 0, self.temperature, default_temperature)
        scores = jnp.where(scores > ABSENT, scores / temperature + state.atlas.log_priors()[contexts], ABSENT)
        count = min(self.candidates, contexts.shape[1]) if has_classes else 1
        rows = jnp.arange(features.shape[0])[:, None]
        best = largest(jax.nn.logsumexp(scores, axis=2), count)
        return contexts[rows, best], scores[rows, best]


def _members(batch: Batch, ctx: Context) -> jax.Array:
    """Return each example's weight at its class, `[examples, classes]`. Other objectives count as one class."""
    weights = batch.weight[:, None]
    if ctx.problem.objective != CLASSIFICATION:
        return weights
    return weights * jax.nn.one_hot(batch.labels, ctx.problem.outputs)


def _log_shares(scores: jax.Array, is_possible: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jnp.where(is_possible, scores, ABSENT))
