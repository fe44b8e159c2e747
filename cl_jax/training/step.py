"""One training step, for any method. It is pure: it runs under `jit`, and under `pmap` given `Batch.axis_name`."""

import dataclasses
from functools import reduce
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.core.composition import Combination
from cl_jax.core.model import AdapterModel
from cl_jax.core.strategy import Quadratic, Step
from cl_jax.core.values import Batch, Context, Learner, Outputs
from cl_jax.ops.trees import Params, Scalar
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import StepInfo, TrainerState


def train_step(
    method: Combination,
    optimizer: Optimizer,
    stage: TaskStage,
    state: TrainerState,
    batch: Batch,
    info: StepInfo,
    rate: Scalar,
    join_batches: bool,
) -> tuple[TrainerState, dict[str, jax.Array]]:
    """Return the new state, and the batch's metrics before the step."""
    learner, fit, metrics = state.learner, stage.definition, {}
    ctx = stage.context(method, learner, info, "train")
    if ctx.problem.stream and method.finds_boundaries:
        learner, batch = method.place(learner, batch, ctx)
        ctx, metrics = stage.context(method, learner, info, "train"), {"context": batch.task}
    batch = method.call(fit.draw, learner, ctx=ctx) if fit.draw else ctx.augmented(batch, batch.device_key(ctx.key))

    def data_loss(trained: Learner) -> tuple[jax.Array, tuple[jax.Array, Outputs]]:
        if fit.freeze_body:
            trained = _with_body(trained, jax.lax.stop_gradient(trained.shared["body"]))
        current = learner.with_trained(trained)
        ctx = stage.context(method, current, info, "train")
        outputs = forward_all(method, current, batch, ctx, join_batches)
        loss = outputs.mean(ctx.problem.objective.loss, batch)
        return loss + method.loss(current, batch, outputs, ctx), (loss, outputs.replace(rehearsed=None))

    data_grads, (loss, outputs) = jax.grad(data_loss, has_aux=True)(learner.trained())
    stats = outputs.stats
    if batch.axis_name is not None:
        data_grads, stats = jax.lax.pmean((data_grads, stats), batch.axis_name)
    penalty_grads = jax.grad(lambda trained: method.penalty(learner.with_trained(trained), ctx))(learner.trained())
    grads = method.grads(optax.tree.add(data_grads, penalty_grads), learner, batch, ctx)

    def without_frozen(new: Learner, old: Learner) -> Learner:
        new = _restore_frozen(new, old, method.plasticities(learner, ctx), ctx)
        return _with_body(new, old.shared["body"]) if fit.freeze_body else new

    quadratics = method.quadratics(learner, ctx)
    ages = method.steps_since_reset(learner, ctx)
    trained, optimizer_state = _descend(
        optimizer, state.optimizer, learner.trained(), grads, quadratics, rate, loss, ages
    )
    trained = without_frozen(trained, learner)

    update = optax.tree.sub(trained.shared, learner.shared)
    step = Step(batch, outputs, data_grads.shared, update, method.view(learner, batch, ctx))
    moved = learner.with_trained(trained).replace(stats=stats)
    moved, rewrites = method.observe(moved, step, stage.context(method, moved, info, "train"))
    moved = without_frozen(moved, trained) if rewrites else moved
    for masks in (rewrite.reset for rewrite in rewrites if rewrite.reset):
        optimizer_state = optimizer.restart(optimizer_state, moved.trained(), masks)
    return state._replace(learner=moved, optimizer=optimizer_state), metrics | batch_metrics(outputs, batch, ctx)


def batch_metrics(outputs: Outputs, batch: Batch, ctx: Context) -> dict[str, jax.Array]:
    objective = ctx.problem.objective
    functions = {"loss": objective.loss, objective.metric_name: objective.metric}
    return {name: outputs.mean(function, batch) for name, function in functions.items() if function}


def forward_all(method: Combination, learner: Learner, batch: Batch, ctx: Context, joined: bool) -> Outputs:
    """Run a batch and those that the method rehearses.

    If `joined`, they take one pass, so that batch norm sees old and new examples together, as it will at test time.
    """
    rehearsals = method.rehearsals(learner, dataclasses.replace(ctx, batch=batch))
    others = [rehearsal for own in rehearsals.values() for rehearsal in own]
    if joined and others:
        outputs, *rest = _in_one_pass([batch, *(other.batch for other in others)], ctx)
    else:
        # An empty buffer gives a batch that is all padding, which batch norm could not take.
        outputs = ctx.forward(batch)
        rest = [ctx.forward(own.replace(weight=jnp.ones_like(own.weight)), key=key) for own, key, *_ in others]
    found = iter(rest)
    return outputs.replace(
        rehearsed={name: [one._replace(outputs=next(found)) for one in own] for name, own in rehearsals.items()}
    )


def _in_one_pass(batches: list[Batch], ctx: Context) -> list[Outputs]:
    if isinstance(ctx.model, AdapterModel):
        whole = ctx.forward(batches[0].replace(inputs=[batch.inputs for batch in batches]))
        return [whole.replace(logits=own, features=own) for own in whole.logits]
    spread = (
        batch.replace(task=jnp.broadcast_to(batch.task, batch.weight.shape), originals=None, token_count=None)
        for batch in batches
    )
    whole = ctx.forward(jax.tree.map(lambda *parts: jnp.concatenate(parts), *spread))

    def part(batch: Batch, rows: slice) -> Outputs:
        own = jax.tree.map(lambda x: x[rows], whole.replace(stats=None, layer_tasks=None))
        return own.replace(task=batch.task, stats=whole.stats)

    edges = accumulate((len(batch.weight) for batch in batches), initial=0)
    return [part(batch, slice(*ends)) for batch, ends in zip(batches, pairwise(edges), strict=True)]


def _descend(
    optimizer: Optimizer,
    state: optax.OptState,
    trained: Learner,
    grads: Learner,
    quadratics: list[Quadratic],
    rate: Scalar,
    loss: jax.Array,
    ages: list[Learner],
) -> tuple[Learner, optax.OptState]:
    quadratic = reduce(lambda a, b: Quadratic(*ops.ewc_merge(*a, *b)), quadratics) if quadratics else None
    implicit_rate = optimizer.implicit_rate(rate)
    if quadratic and implicit_rate is None:
        pull = jax.tree.map(lambda k, anchor, w: k * (w - anchor), *quadratic, trained.shared)
        grads = grads.replace(shared=optax.tree.add(grads.shared, pull))
    updates, state = optimizer.update(grads, state, trained, loss, ages)
    trained = jax.tree.map(lambda w, update: (w + rate * update).astype(w.dtype), trained, updates)
    if quadratic and implicit_rate is not None:
        shared = ops.implicit_step(trained.shared, quadratic.anchor, quadratic.stiffness, implicit_rate)
        trained = trained.replace(shared=shared)
    return trained, state


def _restore_frozen(new: Learner, old: Learner, plasticities: list[Params], ctx: Context) -> Learner:
    """This comes after the optimiser, so that neither momentum nor weight decay moves a frozen weight."""
    shared, heads = new.shared, new.heads
    seen = ctx.outputs_through(ctx.task)
    if "head" in shared:
        plasticities = [*plasticities, {"body": 1, "head": seen[0]}]
    elif heads is not None and len(heads["bias"]) > 1:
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
