"""One training step, for any method. It is pure: it runs under `jit`, and under `pmap` given `Batch.axis_name`."""

import dataclasses
from functools import partial, reduce
from itertools import chain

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
    learner = state.learner
    fit = stage.definition
    metrics = {}
    ctx = stage.context(method, learner, info, "train")
    if ctx.problem.stream and method.finds_boundaries:
        learner, batch = method.place(learner, batch, ctx)
        ctx = stage.context(method, learner, info, "train")
        metrics["context"] = batch.task
    batch = method.call(fit.draw, learner, ctx=ctx) if fit.draw else ctx.augmented(batch, batch.device_key(ctx.key))

    data_grads, loss, outputs = _data_gradients(method, stage, learner, batch, info, join_batches)
    stats = outputs.stats
    if batch.axis_name is not None:
        data_grads, stats = jax.lax.pmean((data_grads, stats), batch.axis_name)
    penalty_grads = jax.grad(lambda trained: method.penalty(learner.with_trained(trained), ctx))(learner.trained())
    grads = method.grads(optax.tree.add(data_grads, penalty_grads), learner, batch, ctx)

    quadratics = method.quadratics(learner, ctx)
    ages = method.steps_since_reset(learner, ctx)
    trained, optimizer_state = _descend(
        optimizer, state.optimizer, learner.trained(), grads, quadratics, rate, loss, ages
    )
    trained = _restore_frozen(trained, learner, method.plasticities(learner, ctx), fit.freeze_body, ctx)

    # The method observes the step, and may rewrite weights in turn.
    update = optax.tree.sub(trained.shared, learner.shared)
    step = Step(batch, outputs, data_grads.shared, update, method.view(learner, batch, ctx))
    moved = learner.with_trained(trained).replace(stats=stats)
    moved, rewrites = method.observe(moved, step, stage.context(method, moved, info, "train"))
    if rewrites:
        moved = _restore_frozen(moved, trained, method.plasticities(learner, ctx), fit.freeze_body, ctx)
    for rewrite in rewrites:
        if rewrite.reset:
            optimizer_state = optimizer.restart(optimizer_state, moved.trained(), rewrite.reset)
    metrics |= batch_metrics(outputs, batch, ctx) | {"loss": loss}
    return state._replace(learner=moved, optimizer=optimizer_state), metrics


def batch_metrics(outputs: Outputs, batch: Batch, ctx: Context) -> dict[str, jax.Array]:
    """Return the batch's means of the objective's loss, and of its metric if it has one."""
    objective = ctx.problem.objective
    functions = {"loss": objective.loss, objective.metric_name: objective.metric}
    return {name: outputs.mean(function, batch) for name, function in functions.items() if function}


def forward_all(method: Combination, learner: Learner, batch: Batch, ctx: Context, joined: bool) -> Outputs:
    """Run a batch and those that the method rehearses.

    If `joined`, they take one pass, so that batch norm sees old and new examples together, as it will at test time.
    """
    rehearsals = method.rehearsals(learner, dataclasses.replace(ctx, batch=batch))
    all_rehearsals = list(chain.from_iterable(rehearsals.values()))
    if joined and all_rehearsals:
        outputs, *rehearsed_outputs = _in_one_pass([batch, *(rehearsal.batch for rehearsal in all_rehearsals)], ctx)
    else:
        outputs = ctx.forward(batch)
        rehearsed_outputs = []
        for rehearsal in all_rehearsals:
            # An empty buffer gives a batch that is all padding, which batch norm could not take.
            unpadded = rehearsal.batch.replace(weight=jnp.ones_like(rehearsal.batch.weight))
            rehearsed_outputs.append(ctx.forward(unpadded, key=rehearsal.key))

    in_order = iter(rehearsed_outputs)
    rehearsed = {}
    for name, of_part in rehearsals.items():
        rehearsed[name] = [rehearsal._replace(outputs=next(in_order)) for rehearsal in of_part]
    return outputs.replace(rehearsed=rehearsed)


def _in_one_pass(batches: list[Batch], ctx: Context) -> list[Outputs]:
    """Run the batches together, and return the outputs of each."""
    if isinstance(ctx.model, AdapterModel):
        whole = ctx.forward(batches[0].replace(inputs=[batch.inputs for batch in batches]))
        pairs = zip(whole.logits, whole.features, strict=True)
        return [whole.replace(logits=logits, features=features) for logits, features in pairs]

    joinable = []
    for batch in batches:
        tasks = jnp.broadcast_to(batch.task, batch.weight.shape)
        joinable.append(batch.replace(task=tasks, originals=None, token_count=None))
    whole = ctx.forward(jax.tree.map(lambda *parts: jnp.concatenate(parts), *joinable))

    by_example = whole.replace(stats=None, layer_tasks=None)
    outputs = []
    start = 0
    for batch in batches:
        stop = start + len(batch.weight)
        of_batch = jax.tree.map(partial(_rows, start, stop), by_example)
        outputs.append(of_batch.replace(task=batch.task, stats=whole.stats))
        start = stop
    return outputs


def _rows(start: int, stop: int, array: jax.Array) -> jax.Array:
    """Return some examples' part of an array. A model may also return a number that belongs to all."""
    return array[start:stop] if array.ndim else array


def _data_gradients(
    method: Combination, stage: TaskStage, learner: Learner, batch: Batch, info: StepInfo, join_batches: bool
) -> tuple[Learner, jax.Array, Outputs]:
    """Return the gradients of all terms that need data, with the objective's own loss and the batch's outputs."""

    def data_loss(trained: Learner) -> tuple[jax.Array, tuple[jax.Array, Outputs]]:
        if stage.definition.freeze_body:
            trained = _with_body(trained, jax.lax.stop_gradient(trained.shared["body"]))
        current = learner.with_trained(trained)
        ctx = stage.context(method, current, info, "train")
        outputs = forward_all(method, current, batch, ctx, join_batches)
        loss = _objective_loss(method, current, batch, outputs, ctx)
        total = loss + method.loss(current, batch, outputs, ctx)
        return total, (loss, outputs.replace(rehearsed=None))

    grads, (loss, outputs) = jax.grad(data_loss, has_aux=True)(learner.trained())
    return grads, loss, outputs


def _objective_loss(method: Combination, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
    """Return the batch's mean loss. A language model's comes from its features, so XLA need not compute its logits."""
    if not isinstance(ctx.model, AdapterModel):
        return outputs.mean(ctx.problem.objective.loss, batch)
    adapters = method.view(learner, batch, ctx).shared["body"]
    losses, _ = ctx.model.score(adapters, learner.stats, outputs.features, batch.labels)
    return batch.token_mean(losses)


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
    """Take the optimiser's step, together with that of the quadratic penalties.

    Under SGD those take an implicit step, which is stable at any strength. Otherwise they add to the gradient.
    """
    quadratic = reduce(lambda a, b: Quadratic(*ops.ewc_merge(*a, *b)), quadratics) if quadratics else None
    implicit_rate = optimizer.implicit_rate(rate)
    if quadratic and implicit_rate is None:
        pull = jax.tree.map(lambda stiffness, anchor, weight: stiffness * (weight - anchor), *quadratic, trained.shared)
        grads = grads.replace(shared=optax.tree.add(grads.shared, pull))
    updates, state = optimizer.update(grads, state, trained, loss, ages)
    trained = jax.tree.map(lambda weight, update: (weight + rate * update).astype(weight.dtype), trained, updates)
    if quadratic and implicit_rate is not None:
        shared = ops.implicit_step(trained.shared, quadratic.anchor, quadratic.stiffness, implicit_rate)
        trained = trained.replace(shared=shared)
    return trained, state


def _restore_frozen(new: Learner, old: Learner, plasticities: list[Params], freeze_body: bool, ctx: Context) -> Learner:
    """Scale each weight's change by its plasticity, so that a weight of plasticity 0 keeps its old value.

    The outputs that no task has brought yet stay frozen too. This runs after the optimiser, because momentum and weight
    decay would move a weight that has no gradient.
    """
    shared = new.shared
    heads = new.heads
    seen = ctx.outputs_through(ctx.task)
    if "head" in shared:
        plasticities = [*plasticities, {"body": 1, "head": seen[0]}]
    elif heads is not None and len(heads["bias"]) > 1:
        heads = _scale_change({"kernel": seen[:, None], "bias": seen}, heads, old.heads)
    for factors in plasticities:
        shared = _scale_change(factors, shared, old.shared)
    new = new.replace(shared=shared, heads=heads)
    return _with_body(new, old.shared["body"]) if freeze_body else new


def _scale_change(factors: Params, new: Params, old: Params) -> Params:
    """Move from `old` towards `new` by the factors, each of which may stand for a whole subtree."""

    def scale_array(factor: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(factor == 1, new, old + factor * (new - old)).astype(old.dtype)

    def scale_subtree(factor: jax.Array, new: Params, old: Params) -> Params:
        return jax.tree.map(partial(scale_array, factor), new, old)

    return jax.tree.map(scale_subtree, factors, new, old)


def _with_body(learner: Learner, body: Params) -> Learner:
    return learner.replace(shared=learner.shared | {"body": body})
