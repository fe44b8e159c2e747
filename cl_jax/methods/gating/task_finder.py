"""Finding an example's context from statistics of fixed features, and a stream's changes. No example is stored."""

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
from cl_jax.methods.gating.change_detector import MIN_EXAMPLES, RETURN_THRESHOLD, ChangeDetector
from cl_jax.methods.gating.class_gaussians import ABSENT, ClassGaussians, Index, largest
from cl_jax.methods.gating.fixed_features import draw_filters, fixed_features, reads_sequences, resampled, suits_patches
from cl_jax.ops.trees import Params, tree_row

BATCH_SIZE = 256  # Each batch costs a pass over the Gram matrix.


class State(NamedTuple):
    """`atlas` holds the Gaussians of each context's classes, and `watch` is the detector of a stream's changes."""

    contexts: Params  # The subclass defines them, with a row for each context.
    current: jax.Array
    opened: jax.Array
    filters: Params
    atlas: ClassGaussians
    watch: ChangeDetector
    solution: Index | None = None  # Only a deployed learner has one.


class GaussianTaskFinder(TaskFinder, Reporter, abstract=True):
    """A subclass says what a context is: `blank_contexts`, `open`, `enter`, and a `view` for the batch's task."""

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
    takes_streams = True

    def blank_contexts(self, capacity: int, problem: Problem) -> Params:
        raise NotImplementedError

    def open(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        """Return the contexts, with the current one made for its first `batch`."""
        raise NotImplementedError

    def enter(self, learner: Learner) -> Learner:
        """Return the learner with the current context's parameters in `own`."""
        raise NotImplementedError

    def init(self, learner: Learner, ctx: Context) -> Learner:
        problem, batch, zero = ctx.problem, ctx.problem.blank_batch(), jnp.int32(0)
        filters, capacity = None, self.most if problem.stream else problem.tasks
        if self.features == "auto" and suits_patches(problem):
            filters = optax.tree.zeros_like(jax.eval_shape(draw_filters, batch, ctx.key))
        classes = _members(batch, ctx).shape[1]
        width = jax.eval_shape(lambda: self._features(filters, batch, ctx)).size
        gaussians = ClassGaussians.blank(capacity, classes, width)
        detector = ChangeDetector(jnp.zeros((capacity, 2)), jnp.zeros(()))
        state = State(self.blank_contexts(capacity, problem), zero, zero, filters, gaussians, detector)
        return self.enter(learner.replace(state=state))

    def plan(self, task: int, problem: Problem) -> Plan:
        if problem.stream:
            return Plan()
        return Plan(before=[Sweep(self.begin, batches=1)], after=[Sweep(self.survey, batch_size=BATCH_SIZE)])

    def begin(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        state = learner.state
        context, filters = state.opened if ctx.problem.stream else ctx.task, state.filters
        if filters is not None:
            filters = jax.lax.cond(state.opened > 0, lambda: state.filters, lambda: draw_filters(batch, ctx.key))
        first_means = state.atlas.glimpses.at[context].set(batch.mean(self._features(filters, batch, ctx)))
        gaussians = state.atlas._replace(glimpses=first_means)
        learner = learner.with_state(current=context, opened=context + 1, filters=filters, atlas=gaussians)
        return self.enter(learner.with_state(contexts=self.open(learner, batch, ctx)))

    def survey(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        features = self._features(learner.state.filters, batch, ctx)
        return learner.with_state(atlas=learner.state.atlas.add(learner.state.current, features, _members(batch, ctx)))

    def place(self, learner: Learner, batch: Batch, ctx: Context) -> tuple[Learner, jax.Array, jax.Array]:
        before, gaussians, detector = learner.state.current, learner.state.atlas, learner.state.watch
        examples = self._features(learner.state.filters, batch, ctx), _members(batch, ctx)
        evidence = jnp.maximum(detector.evidence + detector.surprise(gaussians, before, *examples), 0)

        def move() -> Learner:
            """Return to the old context that fits best, if it fits well or no new one can open. Otherwise open one."""
            surprises = jax.lax.map(lambda old: detector.surprise(gaussians, old, *examples), jnp.arange(self.most))
            surprises = jnp.where(gaussians.counts.sum(axis=1) >= MIN_EXAMPLES, surprises, jnp.inf)
            returns = (surprises.min() < RETURN_THRESHOLD) | (learner.state.opened == self.most)
            old = learner.with_state(current=surprises.argmin())
            return jax.lax.cond(returns, lambda: self.enter(old), lambda: self.begin(learner, batch, ctx))

        moves = (evidence > self.threshold) | (learner.state.opened == 0)
        learner = jax.lax.cond(moves, move, lambda: learner)
        learner = learner.with_state(watch=detector._replace(evidence=jnp.where(moves, 0, evidence)))
        return learner, learner.state.current, learner.state.current != before

    def observe(self, learner: Learner, step: Step, ctx: Context) -> Learner:
        if not ctx.problem.stream:
            return learner
        state, batch = learner.state, step.batch.unaugmented()
        examples = state.current, self._features(state.filters, batch, ctx), _members(batch, ctx)
        return learner.with_state(watch=state.watch.follow(state.atlas, *examples), atlas=state.atlas.add(*examples))

    def deploy(self, learner: Learner, ctx: Context) -> Learner:
        return learner.with_state(solution=learner.state.atlas.solved(self.shrinkage))

    def infer(self, learner: Learner, batch: Batch, ctx: Context) -> Outputs | None:
        """The statistics choose among contexts, and they and the network together among a context's classes."""
        problem, classifies = ctx.problem, ctx.problem.objective == CLASSIFICATION
        given = not problem.stream and (problem.scenario == "task" if self.task_given is None else self.task_given)
        if learner.state.solution is None or (given and not classifies):
            return None
        contexts, scores = self._likeliest(learner, batch, ctx, given)
        runs = jax.vmap(lambda task: ctx.forward(batch.replace(task=task), mode="measure"), 1)(contexts)
        outputs = tree_row(runs, 0).replace(task=batch.task if given or problem.stream else contexts[:, 0])
        if not classifies:
            return outputs
        possible = (scores > ABSENT) & (runs.logits.swapaxes(0, 1) > ABSENT)
        network, votes = (_log_shares(own, possible) for own in (runs.logits.swapaxes(0, 1), scores))
        within = network + self.vote * votes if self.trusts_network else votes
        if problem.scenario != "domain":  # Otherwise a context of many classes would lose for being less sure.
            within = _log_shares(within, possible)
        joint = jnp.where(possible, jax.nn.logsumexp(scores, axis=2, keepdims=True) + within, ABSENT)
        best = jax.nn.one_hot(joint.max(axis=2).argmax(axis=1), contexts.shape[1], dtype=bool)
        if not (given or problem.stream):
            outputs = outputs.replace(task=jnp.sum(contexts * best, axis=1))
        if problem.scenario == "task":  # Each head has classes of its own.
            joint = jnp.where(best[..., None], joint, ABSENT)
        logits = jax.nn.logsumexp(joint, axis=1)
        logits = jnp.where(logits > ABSENT / 2, jax.nn.log_softmax(logits), problem.objective._absent)
        return outputs.replace(logits=logits)

    def _features(self, filters: Params, batch: Batch, ctx: Context) -> jax.Array:
        """Return the fixed features, whose number does not depend on the length of a sequence."""
        if self.per_step and reads_sequences(ctx.problem):
            batch = batch.replace(inputs=jax.tree.map(resampled, batch.inputs))
        return fixed_features(filters, batch)

    def _likeliest(self, learner: Learner, batch: Batch, ctx: Context, given: bool) -> tuple[jax.Array, jax.Array]:
        """Return the likeliest contexts, `[examples, candidates]`, and the statistics' scores of their classes."""
        state, classifies = learner.state, ctx.problem.objective == CLASSIFICATION
        features, allowed = self._features(state.filters, batch, ctx), state.atlas.counts > 0
        if not ctx.problem.stream:
            allowed = ctx.classes if classifies else jnp.ones_like(allowed)
        if given:
            contexts = jnp.broadcast_to(batch.task, batch.weight.shape)[:, None]
            scores = state.solution.scores(features, allowed, contexts if batch.task.ndim else contexts[:1])
        else:
            allowed &= jnp.arange(len(allowed))[:, None] < state.opened.clip(1)
            shortlist = self.shortlist and max(self.shortlist, self.candidates)
            contexts, scores = state.solution.search(features, allowed, shortlist)
        # A Gaussian is far too sure of raw inputs, and about right for patch features.
        temperature = jnp.where(self.temperature > 0, self.temperature, 10 if state.filters is None else 1)
        scores = jnp.where(scores > ABSENT, scores / temperature + state.atlas.priors()[contexts], ABSENT)
        count = min(self.candidates, contexts.shape[1]) if classifies else 1
        chosen = jnp.arange(features.shape[0])[:, None], largest(jax.nn.logsumexp(scores, axis=2), count)
        return contexts[chosen], scores[chosen]

    def for_serving(self, task_given: bool) -> Strategy:
        return replace(self, task_given=task_given)

    def readouts(self, problem: Problem) -> dict[str, Strategy]:
        variants: dict[str, dict[str, Any]] = {"": {}}
        if self.compare:
            variants |= {"network_alone": {"vote": 0.0}, "statistics_alone": {"trusts_network": False}}
            variants |= {"exact_search": {"shortlist": 0}} if problem.scenario != "task" else {}
        if problem.scenario == "task":
            variants |= {
                f"task_inferred_{name}".rstrip("_"): own | {"task_given": False} for name, own in variants.items()
            }
        return {name: replace(self, **changes) for name, changes in variants.items() if name}

    @property
    def adjustable(self) -> tuple[str, ...]:
        return ("shrinkage", "temperature", "vote", "candidates", "shortlist")


def _members(batch: Batch, ctx: Context) -> jax.Array:
    """Return each example's weight at its class, `[examples, classes]`. Other objectives count as one class."""
    classifies = ctx.problem.objective == CLASSIFICATION
    return batch.weight[:, None] * (jax.nn.one_hot(batch.labels, ctx.problem.outputs) if classifies else 1)


def _log_shares(scores: jax.Array, possible: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jnp.where(possible, scores, ABSENT))
