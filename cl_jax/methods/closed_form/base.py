"""A head of the classifier inside an experiment: it keeps sums over the examples, and is solved after each task.

The regulariser and the temperature are chosen on the validation examples of all tasks so far, by the classifiers of the
training examples alone. The one that predicts is then solved from both. A model that is not built in, such as a
backbone with adapters, trains on the first task alone, before any sum is taken (McDonnell et al., 2023).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.setting import setting
from cl_jax.core.extensions import Reporter, ScoringHead
from cl_jax.core.model import Model
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.stages import Apply, Average, Fit, Plan, Stage, Sweep
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.errors import InputError
from cl_jax.methods.closed_form.compiled_heads import Head
from cl_jax.methods.closed_form.scorer import Scorer
from cl_jax.ops.calibration import SHARPNESSES, platt_fit, right_and_wrong
from cl_jax.ops.closed_form import product
from cl_jax.ops.trees import Params, tree_repeat, tree_row

ADAPT = "adapt"
BATCH_SIZE = 512  # Each batch costs a pass over a Gram matrix. Under a model, memory and padding cost more.


class State(NamedTuple):
    sums: Params  # They cover the training and the validation examples.
    lost: Params  # This is the rounding error of the sums.
    held_out: jax.Array  # This counts the validation examples.
    candidates: Params  # There is a solution for each regulariser.
    choice: jax.Array
    spread: Params = None


class ClosedForm(ScoringHead, Reporter, abstract=True):
    """A subclass names the head and its settings. Each array about classes begins with the axes `[heads, outputs]`."""

    batch_size: int = setting(0, "batch size of its passes; 0 means 512, or the run's with a model", "[0, 1e5]")

    runs_alone = "it takes no gradient steps, and already forgets nothing"

    @property
    def head(self) -> Head:
        raise NotImplementedError

    @property
    def regularisers(self) -> tuple[float, ...]:
        return (0.0,)

    def draw(self, key: jax.Array, features: int) -> Params:
        """Return the head's random matrix, if it has one. It never changes."""
        return None

    def moments(self, h: jax.Array, members: jax.Array) -> dict[str, jax.Array]:
        """Return the sums over a batch. `members`, `[examples, heads, outputs]`, is 1 at each real example's class."""
        moments = {"counts": members.sum(axis=0), "sums": jnp.tensordot(members, h, (0, 0), precision="highest")}
        if self.head.second_moments == "per class":
            return moments | {"grams": _class_grams(h, members)}
        return moments | ({"gram": product(h.T, h)} if self.head.second_moments == "shared" else {})

    def check_problem(self, problem: Problem) -> None:
        if problem.objective != CLASSIFICATION:
            raise InputError(f"{self.name} needs classes, which this objective lacks. Use ewc or er")
        if not self.regularisers:
            raise InputError(f"{self.name} needs one value or more to choose its regularisation from")

    def architecture(self, model: Model, problem: Problem) -> Model:
        return Scorer(self, (problem.heads, problem.outputs), model if problem.own_model else None)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        shapes = jax.eval_shape(lambda: self.batch_moments(learner, ctx.problem.blank_batch(), ctx))
        zeros, count = optax.tree.zeros_like(shapes), jnp.zeros((), jnp.int32)
        candidates = tree_repeat(learner.shared["body"]["solution"], len(self.regularisers))
        spread = optax.tree.zeros_like(jax.eval_shape(self.head.spread, zeros))
        return self.pass_scores_on(learner.replace(state=State(zeros, zeros, count, candidates, count, spread)), ctx)

    def pass_scores_on(self, learner: Learner, ctx: Context) -> Learner:
        """Set each head to the identity, because the body gives the scores."""
        head = {"kernel": jnp.eye(ctx.problem.outputs), "bias": jnp.zeros(ctx.problem.outputs)}
        if learner.heads is None:
            return learner.replace(shared=learner.shared | {"head": head})
        return learner.replace(heads=tree_repeat(head, ctx.problem.heads))

    def plan(self, task: int, problem: Problem) -> Plan:
        size = self.batch_size or (problem.batch_size if problem.own_model else BATCH_SIZE)
        held_out: dict[str, Any] = {"split": "valid", "batch_size": size}
        add = [Sweep(self.add, batch_size=size), Sweep(self.add_held_out, **held_out)]
        propose = Average(self.mean_moments, self.propose, all_tasks=True, **held_out)
        adapt: list[Stage] = [Fit(ADAPT), Apply(self.pass_scores_on)] if task == 0 and problem.own_model else []
        return Plan(fit=[*adapt, *add, propose, Average(self.judge, self.choose, all_tasks=True, **held_out)])

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        body = view.shared["body"] | {"head": _head(batch, ctx), "adapting": ctx.stage == ADAPT}
        return replace(view, shared=view.shared | {"body": body})

    def novelty_scores(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        """Score with the classifier that has not seen the validation examples, because those set the threshold."""
        state, head = learner.state, _head(batch, ctx)
        solution, h = tree_row(state.candidates, state.choice), self._embedded(learner, batch, ctx)
        distances = self.head.distances(solution, state.spread, h)[jnp.arange(head.shape[0]), head]
        return distances.min(axis=1, where=ctx.outputs_through(ctx.task)[head], initial=jnp.inf)

    def batch_moments(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        heads = jax.nn.one_hot(_head(batch, ctx), ctx.problem.heads) * batch.weight[:, None]
        members = heads[:, :, None] * jax.nn.one_hot(batch.labels, ctx.problem.outputs)[:, None]
        return self.moments(self._embedded(learner, batch, ctx) * batch.weight[:, None], members)

    def add(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        moments = self.batch_moments(learner, batch, ctx)
        sums, lost = ops.compensated_add(learner.state.sums, learner.state.lost, moments)
        return learner.with_state(sums=sums, lost=lost)

    def add_held_out(self, learner: Learner, batch: Batch, ctx: Context) -> Learner:
        held_out = learner.state.held_out + batch.weight.sum(dtype=jnp.int32)
        return self.add(learner, batch, ctx).with_state(held_out=held_out)

    def mean_moments(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        return optax.tree.scale(1 / batch.weight.sum(), self.batch_moments(learner, batch, ctx))

    def propose(self, learner: Learner, held_out: Params, ctx: Context) -> Learner:
        sums = optax.tree.add_scale(learner.state.sums, -learner.state.held_out, held_out)
        sums["counts"] = sums["counts"].round()
        candidates = jax.lax.map(lambda own: self.head.solve(sums, own), jnp.array(self.regularisers))
        return learner.with_state(candidates=candidates, spread=self.head.spread(sums))

    def judge(self, learner: Learner, batch: Batch, ctx: Context) -> jax.Array:
        """Return the batch's mean of `right_and_wrong` for each candidate, `[regularisers, sharpnesses, 2]`."""
        h, rows = self._embedded(learner, batch, ctx), jnp.arange(len(batch.weight))
        allowed = ctx.outputs_through(ctx.task)[_head(batch, ctx)]

        def of_candidate(solution: Params) -> jax.Array:
            scores = self.head.scores(solution, h)[rows, _head(batch, ctx)]
            return batch.mean(right_and_wrong(scores, batch.labels, allowed))

        return jax.lax.map(of_candidate, learner.state.candidates)

    def choose(self, learner: Learner, judged: jax.Array, ctx: Context) -> Learner:
        fit = platt_fit(judged, learner.state.held_out)
        choice, level = jnp.unravel_index(fit.argmax(), fit.shape)
        solution = self.head.solve(learner.state.sums, jnp.array(self.regularisers)[choice])
        body = learner.shared["body"] | {"solution": solution, "sharpness": jnp.asarray(SHARPNESSES)[level]}
        return learner.replace(shared=learner.shared | {"body": body}).with_state(choice=choice)

    def describe(self, learner: Learner, batch: Batch, outputs: Any, ctx: Context) -> dict[str, Any]:
        return {"choice": learner.state.choice}

    def _embedded(self, learner: Learner, batch: Batch, ctx: Context) -> jax.Array:
        body = learner.shared["body"]
        features, _ = body["below"].features(learner.stats, batch.inputs, batch.weight, ctx.key, False)
        return self.head.embed(body["drawn"], features)


def _class_grams(h: jax.Array, members: jax.Array) -> jax.Array:
    def gram(member: jax.Array) -> jax.Array:
        """Skip the product for a class that is not in the batch, as most are not."""
        return jax.lax.cond(member.any(), lambda: product(h.T * member, h), lambda: jnp.zeros((h.shape[1],) * 2))

    grams = jax.lax.map(gram, members.reshape(len(h), -1).T)
    return grams.reshape(*members.shape[1:], *grams.shape[1:])


def _head(batch: Batch, ctx: Context) -> jax.Array:
    return jnp.broadcast_to(batch.task * (ctx.problem.scenario == "task"), batch.weight.shape)
