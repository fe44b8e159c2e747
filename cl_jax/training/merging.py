"""`cl_jax.merge`, which makes one model of several finished ones."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cl_jax import ops
from cl_jax.config.schema import Config
from cl_jax.core.objectives import Objective
from cl_jax.errors import InputError
from cl_jax.methods import IMM, RegMean
from cl_jax.models.flax_modules import LinenModel, NnxModel, adapt
from cl_jax.ops.trees import Params, tree_row
from cl_jax.training.arguments import as_batch, repeatable
from cl_jax.training.factory import trainer
from cl_jax.training.trainer import Trainer

MERGES = ("imm_mean", "imm_mode", "regmean")
STATISTICS_BATCHES = 32


def merge(
    method: str,
    models: Sequence[Any],
    batches: Sequence[Iterable[Any]] | None = None,
    *,
    alphas: Sequence[float] | None = None,
    objective: str | Objective = Config.objective,
) -> Any:
    """Return one model in the place of several that were trained on from the same weights.

    Batch norm's statistics are measured again on all models' batches together. Without batches, they are the moments of
    the mixture of the models' own.

    Args:
        method: `"imm_mean"` averages the weights. `"imm_mode"` weights each by its Fisher information, and `"regmean"`
            each layer by the second moments of its inputs.
        models: NNX modules, or bound Linen modules, of one architecture and with their own output layers.
        batches: for each model, some `(inputs, targets)` of what it has learned. Only `"imm_mean"` does without.
        alphas: each model's mixing ratio. They are equal unless given.
        objective: as in `trainer`.

    Returns:
        A module of the same kind.

    Examples:
        >>> import cl_jax, numpy as np
        >>> from flax import linen as nn
        >>> def line(*kernel):
        ...     return nn.Dense(1, use_bias=False).bind({"params": {"kernel": np.float32(kernel)[:, None]}})
        >>> x, y = np.eye(2, dtype="float32"), np.zeros((1, 1))
        >>> batches = [[(x[:1], y)], [(x[1:], y)]]  # Each model has seen only one of the two inputs.
        >>> merged = cl_jax.merge("regmean", [line(4, 0), line(0, 8)], batches, objective="regression")
        >>> merged(x).round().tolist()
        [[4.0], [8.0]]
    """
    bodies = _checked_bodies(method, models, batches, alphas)
    weights, statistics = zip(*(body.init(jax.random.key(0), jnp.zeros(())) for body in bodies), strict=True)
    try:
        merged = ops.imm_mean(weights, alphas)
        merged_statistics = _mixed_statistics(statistics, alphas)
    except ValueError as error:
        raise InputError(f"the models cannot be merged: {error}") from error
    if batches is None:
        return bodies[0].with_variables(merged, merged_statistics)

    batches = [repeatable(of_model) for of_model in batches]
    part = RegMean() if method == "regmean" else IMM(mode=method == "imm_mode")
    trainers = [trainer(part, model, optax.sgd(0.0), objective=objective) for model in models]
    measured = [_measured(*pair)[part.name] for pair in zip(trainers, batches, strict=True)]
    if method == "imm_mode":
        fishers = [tree_row(state["moments"].fishers["body"], 0) for state in measured]
        merged = ops.imm_mode(weights, fishers, alphas)
    if method == "regmean":
        merged = ops.regmean(weights, [_like(weights[0], state.grams) for state in measured], alphas)
    return bodies[0].with_variables(merged, _measured_statistics(trainers[0], merged, merged_statistics, batches))


def _checked_bodies(method: str, models: Sequence[Any], batches: Any, alphas: Any) -> list[Any]:
    if method not in MERGES:
        raise InputError(f"merge takes {', '.join(MERGES)}, not {method!r}")
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise InputError("merge takes a list of two models or more")
    if batches is None and method != "imm_mean":
        raise InputError(f"{method} needs batches of what each model has learned")
    if batches is not None and len(batches) != len(models):
        raise InputError(f"merge takes one list of batches for each of the {len(models)} models, not {len(batches)}")
    bodies = [adapt(model) for model in models]
    for body in bodies:
        if not isinstance(body, NnxModel) and not (isinstance(body, LinenModel) and body.pretrained):
            raise InputError("merge takes models with weights: NNX modules, or Linen's `module.bind(variables)`")
    return bodies


def _measured(of_model: Trainer, batches: Iterable[Any]) -> dict[str, Any]:
    """Return what a method stores of one model's knowledge."""
    first = next(iter(batches), None)
    if first is None or (hasattr(first, "shape") and of_model.problem.objective.inputs is None):
        raise InputError("merge takes a list of batches for each model, and each list needs one batch or more")
    state = of_model.init(jax.random.key(0), as_batch(first, 0, of_model.problem).inputs)
    return of_model.protect(state, batches).learner.state


def _like(weights: Params, grams: dict[str, jax.Array]) -> Params:
    """Return a tree like the `weights` that has each kernel's Gram matrix, and None elsewhere."""
    leaves, structure = jax.tree.flatten(weights)
    return jax.tree.unflatten(structure, [grams.get(str(place)) for place in range(len(leaves))])


def _is_named(path: Any, *names: str) -> bool:
    return getattr(path[-1], "key", None) in names


def _mixed_statistics(statistics: Sequence[Params], alphas: Any) -> Params:
    """Return the mean statistics. A variance also gains the spread of the means beside it."""
    mean = ops.imm_mean(statistics, alphas)
    no_variances = [jax.tree.map(jnp.zeros_like, of_model) for of_model in statistics]
    spreads = dict(jax.tree.leaves_with_path(ops.imm_variance(statistics, no_variances, alphas)))

    def widened(path: Any, value: jax.Array) -> jax.Array:
        if not _is_named(path, "var"):
            return value
        return value + spreads.get((*path[:-1], jax.tree_util.DictKey("mean")), 0)

    return jax.tree.map_with_path(widened, mean)


def _measured_statistics(of_model: Trainer, weights: Params, statistics: Params, batches: Sequence[Any]) -> Params:
    """Return batch norm's statistics for the merged `weights`, on batches that mix all models' inputs."""
    if not any(_is_named(path, "mean", "var") for path, _ in jax.tree.leaves_with_path(statistics)):
        return statistics

    @jax.jit
    def of_batch(weights: Params, inputs: Any, weight: jax.Array, key: jax.Array) -> Params:
        # A step returns `momentum * old + (1 - momentum) * batch's`, so two different old values reveal the batch's.
        def after_step(start: float) -> Params:
            def filled(path: Any, value: jax.Array) -> jax.Array:
                return jnp.full_like(value, start) if _is_named(path, "mean", "var") else value

            old = jax.tree.map_with_path(filled, statistics)
            _, new = of_model.model.apply(weights, old, inputs, weight, key, True)
            return new

        def solved(path: Any, kept: jax.Array, from_zero: jax.Array, from_one: jax.Array) -> jax.Array:
            if not _is_named(path, "mean", "var"):
                return kept
            share = 1 - (from_one - from_zero)
            return jnp.where(share > 1e-6, from_zero / share, kept)  # A frozen layer takes no share.

        return jax.tree.map_with_path(solved, statistics, after_step(0), after_step(1))

    measured = []
    for number, group in enumerate(itertools.islice(zip(*batches, strict=False), STATISTICS_BATCHES)):
        parts = [as_batch(batch, 0, of_model.problem) for batch in group]
        inputs = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *(part.inputs for part in parts))
        weight = jnp.concatenate([part.weight for part in parts])
        measured.append(of_batch(weights, inputs, weight, jax.random.key(number)))
    return ops.imm_mean(measured)
