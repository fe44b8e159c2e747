"""A head of `cl_jax.heads` as an experiment's method: how the learner holds it, and how it scores on the device.

The head itself learns on the host, in `experiment/closed_form.py`. A model that is not built in, such as a backbone
with adapters, trains on the first task alone, before any sum is taken (McDonnell et al., 2023).

Every array about classes begins with the axes `[heads, outputs]`, so it has a slot for each class that may come.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from cl_jax.config.setting import setting
from cl_jax.core.extensions import Reporter, ScoringHead
from cl_jax.core.model import Model
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.stages import Apply, Fit, Plan
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, View
from cl_jax.errors import InputError
from cl_jax.heads import HEADS, Head
from cl_jax.heads.base import Parameters
from cl_jax.ops.trees import Params, tree_repeat

ADAPT = "adapt"


class ClosedForm(ScoringHead, Reporter, abstract=True):
    """A method that has the name and the settings of one of `HEADS`.

    The body holds the head's parameters. The state holds:

    - "sums" and "lost": the float64 sums rounded to float32, and what that rounding lost;
    - "spread": the parameters that measure novelty, solved without the validation examples, which set the threshold;
    - the arrays of `Head.tuning`.
    """

    batch_size: int = setting(0, "batch size of its passes; 0 means 512, or the run's with a model", "[0, 1e5]")

    runs_alone = "it takes no gradient steps, and already forgets nothing"

    def new_head(self, width: int) -> Head:
        """Return the head for `width` features, with nothing learned."""
        kind = HEADS[self.name]
        return kind.create("arrays", width, {key: getattr(self, key) for key in kind.settings}, None)

    def draw(self, key: jax.Array, width: int) -> Parameters:
        """Return the parameters that the run's seed decides."""
        return {}

    def check_problem(self, problem: Problem) -> None:
        if problem.objective != CLASSIFICATION:
            raise InputError(f"{self.name} needs classes, which this objective lacks. Use ewc or er")
        self.new_head(width=1)  # The head checks its own settings.

    def architecture(self, model: Model, problem: Problem) -> Model:
        return Scorer(self, (problem.heads, problem.outputs), model if problem.own_model else None)

    def init(self, learner: Learner, ctx: Context) -> Learner:
        slots = (ctx.problem.heads, ctx.problem.outputs)
        width = learner.shared["body"]["below"].width(learner.stats, ctx.problem.blank_batch().inputs)
        head = self.new_head(width)
        sums = _zero_sums(head, width, slots)
        shapes = head.shapes(width)
        spread = _zero_parameters({"solution": shapes["solution"]} | shapes["spread"], slots)
        tuning = jax.tree.map(jnp.asarray, head.tuning())
        learner = learner.replace(state={"sums": sums, "lost": sums, "spread": spread} | tuning)
        return self.pass_scores_on(learner, ctx)

    def plan(self, task: int, problem: Problem) -> Plan:
        if task == 0 and problem.own_model:
            return Plan(fit=[Fit(ADAPT), Apply(self.pass_scores_on)])
        return Plan(fit=[Apply(self.pass_scores_on)])

    def pass_scores_on(self, learner: Learner, ctx: Context) -> Learner:
        """Set the network's output layers to the identity, because the body gives the scores."""
        identity = {"kernel": jnp.eye(ctx.problem.outputs), "bias": jnp.zeros(ctx.problem.outputs)}
        if learner.heads is None:
            return learner.replace(shared=learner.shared | {"head": identity})
        return learner.replace(heads=tree_repeat(identity, ctx.problem.heads))

    def view(self, view: View, learner: Learner, batch: Batch, ctx: Context) -> View:
        body = view.shared["body"] | {"head": _head_of_each(batch, ctx), "adapting": ctx.stage == ADAPT}
        return dataclasses.replace(view, shared=view.shared | {"body": body})

    def novelty_scores(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        body = learner.shared["body"]
        features, _ = body["below"].features(learner.stats, batch.inputs, batch.weight, ctx.key, False)
        head = self.new_head(features.shape[1])
        distances = _by_slot(head.distances, body | learner.state["spread"], features)
        heads = _head_of_each(batch, ctx)
        distances = distances[jnp.arange(heads.shape[0]), heads]
        return distances.min(axis=1, where=ctx.outputs_through(ctx.task)[heads], initial=jnp.inf)

    def describe(self, learner: Learner, batch: Batch, outputs: Any, ctx: Context) -> dict[str, Any]:
        return {"choice": learner.state["choice"]} if "choice" in learner.state else {}


@struct.dataclass
class FeatureExtractor:
    """What makes the head's features: the inputs themselves, or the outputs of the user's model."""

    params: Params = None
    model: Model | None = struct.field(pytree_node=False, default=None)

    def features(
        self, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        """Return the flat features, and the model's new statistics."""
        if self.model:
            inputs, stats = self.model.apply(self.params, stats, inputs, weight, key, train)
        return inputs.reshape(inputs.shape[0], -1), stats

    def width(self, stats: Params, example: jax.Array) -> int:
        """Return the number of features, for a batch of one `example`."""
        features, _ = jax.eval_shape(lambda: self.features(stats, example, jnp.ones(1), jax.random.key(0), False))
        return features.size


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A model whose features are the class scores of each example's "head".

    While the model below it is "adapting", a linear probe gives the scores in place of the closed-form solution.
    """

    method: ClosedForm
    slots: tuple[int, int]
    model: Model | None

    @property
    def runs_in_loops(self) -> bool:
        return not self.model or self.model.runs_in_loops

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        params, stats = self.model.init(jax.random.fold_in(key, 1), inputs) if self.model else (None, None)
        below = FeatureExtractor(params, self.model)
        width = below.width(stats, inputs)
        shapes = self.method.new_head(width).shapes(width)
        del shapes["spread"]
        parameters = _zero_parameters(shapes, self.slots) | self.method.draw(key, width)
        probe = jnp.zeros((*self.slots, width)) if self.model else None
        return {"below": below, "probe": probe} | parameters, stats

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        features, stats = params["below"].features(stats, inputs, weight, key, train)
        if params.get("adapting"):
            scores = jnp.einsum("bf,tcf->btc", features, params["probe"])
        else:
            scores = _by_slot(self.method.new_head(features.shape[1]).logits, params, features)
        return scores[jnp.arange(scores.shape[0]), params.get("head", 0)], stats


def _head_of_each(batch: Batch, ctx: Context) -> jax.Array:
    """Return the number of each example's head, which is its task or else 0."""
    task = batch.task if ctx.problem.scenario == "task" else 0
    return jnp.broadcast_to(task, batch.weight.shape)


def _by_slot(function: Callable[[Parameters, jax.Array], jax.Array], parameters: Parameters, x: jax.Array) -> jax.Array:
    """Return a head's logits or distances as `[examples, heads, outputs]`, at the precision that they need."""
    slots = next(iter(parameters["solution"].values())).shape[:2]
    solution = {key: rows.reshape(math.prod(slots), *rows.shape[2:]) for key, rows in parameters["solution"].items()}
    with jax.default_matmul_precision("highest"):
        return function(parameters | {"solution": solution}, x).reshape(x.shape[0], *slots)


def _zero_parameters(shapes: Parameters, slots: tuple[int, int]) -> Parameters:
    """Return zeros in the shapes of `Head.shapes`."""
    shared = {key: jnp.zeros(shape) for key, shape in shapes.items() if key != "solution"}
    return shared | {"solution": {key: jnp.zeros((*slots, *shape)) for key, shape in shapes["solution"].items()}}


def _zero_sums(head: Head, width: int, slots: tuple[int, int]) -> dict[str, jax.Array]:
    features = head.summed_features(width)
    sums = {"counts": jnp.zeros(slots), "sums": jnp.zeros((*slots, features))}
    if head.sums.kind == "shared":
        sums["gram"] = jnp.zeros((features, features))
    if head.sums.kind == "per class":
        sums["grams"] = jnp.zeros((*slots, features, features))
    return sums
