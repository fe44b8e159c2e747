"""One training step, for any method. It is pure: it runs under `jit`, and under `pmap` given `Batch.axis_name`."""

import dataclasses
from functools import reduce

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.core.composition import Method
from cl_jax.core.stages import Fit
from cl_jax.core.strategy import Quadratic, Step
from cl_jax.core.values import Batch, Context, Learner, Mode, Outputs
from cl_jax.ops.trees import Params, Scalar
from cl_jax.training.clock import Clock
from cl_jax.training.network import Network
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.rehearsing import forward_all
from cl_jax.training.state import TrainState


@dataclasses.dataclass(frozen=True)
class Fitting:
    """The static part of a step."""

    network: Network
    optimizer: Optimizer
    stage: Fit
    hold_stats: bool = False  # unlike the stage's `freeze_stats`, it leaves dropout on
    join_batches: bool = False

    def context(self, method: Method, learner: Learner, clock: Clock, mode: Mode) -> Context:
        stage = self.stage
        return self.network.context(method, learner, clock, mode, stage.name, stage.freeze_stats, self.hold_stats)


def fitting_of(
    network: Network,
    optimizer: Optimizer,
    method: Method,
    stage: Fit,
    task: int,
    keep_statistics: bool,
    join_batches: bool = False,
) -> Fitting:
    """Without what makes no difference to a step, so that stages share their compiled code."""
    freeze_stats = network.has_stats and (stage.freeze_stats or stage.freeze_body)
    anchored = task > 0 and any(part.anchors_weights for part in method.parts)
    stage = dataclasses.replace(stage, epoch_share=1, steps=0, freeze_stats=freeze_stats)
    return Fitting(network, optimizer, stage, network.has_stats and anchored and keep_statistics, join_batches)


def train_step(
    fitting: Fitting, method: Method, state: TrainState, batch: Batch, clock: Clock, rate: Scalar
) -> tuple[TrainState, jax.Array, Outputs]:
    """The new state, and the objective's loss and the outputs before the step."""
    learner = state.learner
    ctx = fitting.context(method, learner, clock, "train")
    if ctx.problem.stream and method.finds_boundaries:
        learner, batch = method.place(learner, batch, ctx)
        state, ctx = state._replace(learner=learner), fitting.context(method, learner, clock, "train")
    key = ctx.key if batch.axis_name is None else jax.random.fold_in(ctx.key, jax.lax.axis_index(batch.axis_name))
    batch = method.training_batch(ctx.augmented(batch, key), learner, ctx)

    def data_loss(trained: Learner) -> tuple[jax.Array, tuple[jax.Array, Outputs]]:
        if fitting.stage.freeze_body:
            trained = _with_body(trained, jax.lax.stop_gradient(trained.shared["body"]))
        me = learner.with_trained(trained)
        ctx = fitting.context(method, me, clock, "train")
        outputs = forward_all(method, me, batch, ctx, fitting.join_batches)
        loss = outputs.mean(ctx.problem.objective.loss, batch)
        return loss + method.loss(me, batch, outputs, ctx), (loss, outputs.replace(rehearsed=None))

    data_grads, (loss, outputs) = jax.grad(data_loss, has_aux=True)(learner.trained())
    stats = outputs.stats
    if batch.axis_name is not None:
        data_grads, stats = jax.lax.pmean((data_grads, stats), batch.axis_name)
    penalty_grads = jax.grad(lambda trained: method.penalty(learner.with_trained(trained), ctx))(learner.trained())
    grads = method.grads(optax.tree.add(data_grads, penalty_grads), learner, batch, ctx)

    trained, optimizer_state = _descend(fitting.optimizer, state, grads, method.quadratics(learner, ctx), rate, loss)
    trained = _restore_frozen(trained, learner, method.plasticities(learner, ctx), ctx)
    if fitting.stage.freeze_body:
        trained = _with_body(trained, learner.shared["body"])

    step = Step(batch, outputs, data_grads.shared, optax.tree.sub(trained.shared, learner.shared))
    learner = learner.with_trained(trained).replace(stats=stats)
    learner = method.observe(learner, step, fitting.context(method, learner, clock, "train"))
    return TrainState(learner, optimizer_state), loss, outputs


def _descend(
    optimizer: Optimizer,
    state: TrainState,
    grads: Learner,
    quadratics: list[Quadratic],
    rate: Scalar,
    loss: jax.Array,
) -> tuple[Learner, optax.OptState]:
    trained = state.learner.trained()
    quadratic = reduce(lambda a, b: Quadratic(*ops.ewc_merge(*a, *b)), quadratics) if quadratics else None
    implicit_rate = optimizer.implicit_rate(rate)
    if quadratic and implicit_rate is None:
        pull = jax.tree.map(lambda k, anchor, w: k * (w - anchor), *quadratic, trained.shared)
        grads = grads.replace(shared=optax.tree.add(grads.shared, pull))
    updates, optimizer_state = optimizer.update(grads, state.optimizer, trained, loss)
    trained = jax.tree.map(lambda w, update: (w + rate * update).astype(w.dtype), trained, updates)
    if quadratic and implicit_rate is not None:
        shared = ops.implicit_step(trained.shared, quadratic.anchor, quadratic.stiffness, implicit_rate)
        trained = trained.replace(shared=shared)
    return trained, optimizer_state


def _restore_frozen(new: Learner, old: Learner, plasticities: list[Params], ctx: Context) -> Learner:
    """After the optimiser, so that neither momentum nor weight decay moves a frozen weight."""
    shared, heads = new.shared, new.heads
    seen = ctx.outputs_through(ctx.task)
    if heads is None:
        plasticities = [*plasticities, {"body": 1, "head": seen[0]}]
    elif len(heads["bias"]) > 1:
        heads = _scale_change({"kernel": seen[:, None], "bias": seen}, heads, old.heads)
    for factors in plasticities:
        shared = _scale_change(factors, shared, old.shared)
    return new.replace(shared=shared, heads=heads)


def _scale_change(factors: Params, new: Params, old: Params) -> Params:
    def scale(factor: jax.Array, new: Params, old: Params) -> Params:
        return jax.tree.map(lambda n, o: jnp.where(factor == 1, n, o + factor * (n - o)).astype(o.dtype), new, old)

    return jax.tree.map(scale, factors, new, old)


def _with_body(learner: Learner, body: Params) -> Learner:
    return learner.replace(shared=learner.shared | {"body": body})
