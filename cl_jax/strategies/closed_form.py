"""What the closed-form heads share: they keep sums over the examples, and solve for a classifier after each task.

The regulariser and the temperature are chosen on the validation examples of all tasks so far, by the classifiers of the
training examples alone. The one that predicts is then solved from both.
"""

import dataclasses
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax import ops
from cl_jax.core.model import Model
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.stages import Average, Plan, Sweep
from cl_jax.core.strategy import Growing
from cl_jax.core.values import Batch, Context, Learner, Problem, View
from cl_jax.errors import InputError
from cl_jax.files import stored_as
from cl_jax.models.stack import Stack
from cl_jax.ops.trees import Params, tree_repeat

BATCH_SIZE = 512  # each batch costs a pass over a Gram matrix
SHARPNESSES = 2.0 ** np.arange(-14, 16, 0.5, dtype=np.float32)  # one over the temperature


@stored_as("sums", "lost", "held_out", "candidates", "choice")
class State(NamedTuple):
    sums: Params  # over the training and validation examples
    lost: Params
    held_out: jax.Array  # how many are validation examples
    candidates: Params  # a solution for each regulariser
    choice: jax.Array


class ClosedForm(Growing, abstract=True):
    """A subclass says what is summed and solved. Each array about classes begins with the axes `[heads, outputs]`."""

    runs_alone = "it takes no gradient steps, and already forgets nothing"
    takes_raw_inputs = True

    @property
    def regularisers(self) -> tuple[float, ...]:
        return (0.0,)

    def draw(self, key: jax.Array, features: int) -> Params:
        """What `embed` needs. It never changes."""
        return None

    def embed(self, drawn: Params, features: jax.Array) -> jax.Array:
        return features

    def moments(self, h: jax.Array, members: jax.Array) -> dict[str, jax.Array]:
        """Sums over a batch. `members`, `[examples, heads, outputs]`, is 1 at each real example's class."""
        return {"counts": members.sum(axis=0), "sums": jnp.tensordot(members, h, (0, 0), precision="highest")}

    def solve(self, sums: dict[str, jax.Array], regulariser: jax.Array) -> Params:
        raise NotImplementedError

    def scores(self, solution: Params, h: jax.Array) -> jax.Array:
        """`[examples, heads, outputs]`."""
        return jnp.einsum("bf,tcf->btc", h, solution["weights"], precision="highest") + solution.get("biases", 0)

    def check_problem(self, problem: Problem) -> None:
        if problem.objective != CLASSIFICATION:
            raise InputError(f"{self.name} needs classes, which this objective lacks. Use ewc or er")
        if not self.regularisers:
            raise InputError(f"{self.name} needs one value or more to choose its regularisation from")

    def architecture(self, model: Model, problem: Problem) -> Model:
        if not isinstance(model, Stack):
            raise InputError(f"{self.name} trains no model: give it your model's features as the data")
        return Scorer(self, (problem.heads, problem.outputs))

    def init(self, me: Learner, ctx: Context) -> Learner:
        """The body gives the scores, so the heads only pass them on."""
        body, outputs = me.shared["body"], ctx.problem.outputs
        zeros = optax.tree.zeros_like(self.batch_moments(me, ctx.problem.blank_batch(), ctx))
        candidates = tree_repeat(body["solution"], len(self.regularisers))
        me = me.replace(state=State(zeros, zeros, jnp.zeros((), jnp.int32), candidates, jnp.zeros((), jnp.int32)))
        head = {"kernel": jnp.eye(outputs), "bias": jnp.zeros(outputs)}
        if me.heads is None:
            return me.replace(shared={"body": body, "head": head})
        return me.replace(heads=tree_repeat(head, ctx.problem.heads))

    def plan(self, task: int, problem: Problem) -> Plan:
        held_out: dict[str, Any] = {"split": "valid", "batch_size": BATCH_SIZE}
        add = [Sweep(self.add, batch_size=BATCH_SIZE), Sweep(self.add_held_out, **held_out)]
        propose = Average(self.mean_moments, self.propose, all_tasks=True, **held_out)
        return Plan(fit=[*add, propose, Average(self.judge, self.choose, all_tasks=True, **held_out)])

    def view(self, view: View, me: Learner, batch: Batch, ctx: Context) -> View:
        return replace(view, shared=view.shared | {"body": view.shared["body"] | {"head": _head(batch, ctx)}})

    def batch_moments(self, me: Learner, batch: Batch, ctx: Context) -> Params:
        heads = jax.nn.one_hot(_head(batch, ctx), ctx.problem.heads) * batch.weight[:, None]
        members = heads[:, :, None] * jax.nn.one_hot(batch.labels, ctx.problem.outputs)[:, None]
        return self.moments(self._embedded(me, batch) * batch.weight[:, None], members)

    def add(self, me: Learner, batch: Batch, ctx: Context) -> Learner:
        sums, lost = ops.compensated_add(me.state.sums, me.state.lost, self.batch_moments(me, batch, ctx))
        return me.with_state(sums=sums, lost=lost)

    def add_held_out(self, me: Learner, batch: Batch, ctx: Context) -> Learner:
        return self.add(me, batch, ctx).with_state(held_out=me.state.held_out + batch.weight.sum(dtype=jnp.int32))

    def mean_moments(self, me: Learner, batch: Batch, ctx: Context) -> Params:
        return optax.tree.scale(1 / batch.weight.sum(), self.batch_moments(me, batch, ctx))

    def propose(self, me: Learner, held_out: Params, ctx: Context) -> Learner:
        sums = optax.tree.add_scale(me.state.sums, -me.state.held_out, held_out)
        sums["counts"] = sums["counts"].round()
        return me.with_state(candidates=jax.lax.map(lambda own: self.solve(sums, own), jnp.array(self.regularisers)))

    def judge(self, me: Learner, batch: Batch, ctx: Context) -> jax.Array:
        """`[regularisers, sharpnesses, 2]`: the mean log-probabilities of the right class, and of all others."""
        h, rows = self._embedded(me, batch), jnp.arange(len(batch.weight))
        allowed = ctx.outputs_through(ctx.task)[_head(batch, ctx)]
        others = allowed & (jnp.arange(ctx.problem.outputs) != batch.labels[:, None])

        def of_candidate(solution: Params) -> jax.Array:
            logits = self.scores(solution, h)[rows, _head(batch, ctx)][:, None] * SHARPNESSES[:, None]
            odds = logits[rows, :, batch.labels] - jax.nn.logsumexp(jnp.where(others[:, None], logits, -1e30), axis=-1)
            odds = jnp.where(others.any(axis=1)[:, None], odds, 0)
            return batch.mean(jax.nn.log_sigmoid(jnp.stack([odds, -odds], axis=-1)))

        return jax.lax.map(of_candidate, me.state.candidates)

    def choose(self, me: Learner, judged: jax.Array, ctx: Context) -> Learner:
        # As in Platt's scaling, no label is taken as certain, or examples without a mistake would ask for certainty.
        doubt = 1 / (me.state.held_out + 2)
        fit = jnp.nan_to_num(judged @ jnp.array([1 - doubt, doubt]), nan=-jnp.inf)
        choice, level = jnp.unravel_index(fit.argmax(), fit.shape)
        solution = self.solve(me.state.sums, jnp.array(self.regularisers)[choice])
        body = me.shared["body"] | {"solution": solution, "sharpness": jnp.asarray(SHARPNESSES)[level]}
        return me.replace(shared=me.shared | {"body": body}).with_state(choice=choice)

    def describe(self, me: Learner, batch: Batch, outputs: Any, ctx: Context) -> dict[str, Any]:
        return {"choice": me.state.choice}

    def _embedded(self, me: Learner, batch: Batch) -> jax.Array:
        return self.embed(me.shared["body"]["drawn"], batch.inputs.reshape(len(batch.weight), -1))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The model of a closed-form head. Its features are the scores of the classes of each example's `"head"`."""

    strategy: ClosedForm
    slots: tuple[int, int]
    runs_in_loops = True

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        own, drawn = self.strategy, self.strategy.draw(key, inputs.size)
        h, members = own.embed(drawn, inputs.reshape(1, -1)), jnp.ones((1, *self.slots))
        shapes = jax.eval_shape(lambda: own.solve(own.moments(h, members), jnp.ones(())))
        return {"drawn": drawn, "solution": optax.tree.zeros_like(shapes), "sharpness": jnp.ones(())}, None

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        h = self.strategy.embed(params["drawn"], inputs.reshape(inputs.shape[0], -1))
        scores = self.strategy.scores(params["solution"], h)[jnp.arange(h.shape[0]), params.get("head", 0)]
        return params["sharpness"] * scores, None


def _head(batch: Batch, ctx: Context) -> jax.Array:
    return jnp.broadcast_to(batch.task * (ctx.problem.scenario == "task"), batch.weight.shape)
