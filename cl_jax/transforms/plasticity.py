"""The methods that keep a network able to learn, as Optax transformations."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.methods import CBP, L2Init, ReDo, ShrinkPerturb
from cl_jax.methods.plasticity.unit_reset import UnitReset, Usage
from cl_jax.ops.plasticity import (
    Units,
    mean_magnitudes,
    outgoing_magnitudes,
    restarted,
    shrunk_and_perturbed,
    spread_of,
    update_by_age,
)
from cl_jax.ops.trees import Params
from cl_jax.transforms.penalty import UNCHANGED, copied, path_name, update_with_penalty

Layers = Mapping[str, str | Sequence[str]]


class L2InitState(NamedTuple):
    inner: optax.OptState
    anchor: Params


class RewritingState(NamedTuple):
    """The state of a transformation that changes the weights after the optimiser's step.

    Attributes:
        inner: the state of the wrapped optimiser.
        key: the words of the random key, so that the state holds only plain arrays.
        steps: the number of steps taken.
        own: what the method remembers.
    """

    inner: optax.OptState
    key: jax.Array
    steps: jax.Array
    own: Any


def l2_init(
    optimizer: optax.GradientTransformation = UNCHANGED, strength: float = L2Init.strength
) -> optax.GradientTransformationExtraArgs:
    """Add `strength` times the distance from the initial weights to the gradients (Kumar et al., 2023).

    Args:
        optimizer: the optimiser that gets the summed gradients. By default they are passed on as they are.
        strength: the weight of the penalty.

    Returns:
        A transformation whose `init` takes the initial weights.

    Examples:
        >>> import optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> optimizer = transforms.l2_init(optax.sgd(0.5), strength=2.0)
        >>> state = optimizer.init(jnp.array([1.0]))
        >>> updates, state = optimizer.update(jnp.zeros(1), state, jnp.array([4.0]))
        >>> updates.tolist()
        [-3.0]
    """
    method = L2Init(strength=strength)  # This checks the strength.

    def init(params: Params) -> L2InitState:
        return L2InitState(optimizer.init(params), copied(params))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, L2InitState]:
        stiffness = optax.tree.full_like(state.anchor, method.strength)
        updates, inner = update_with_penalty(optimizer, grads, state, params, stiffness, None, extra)
        return updates, state._replace(inner=inner)

    return optax.GradientTransformationExtraArgs(init, update)


def shrink_perturb(
    optimizer: optax.GradientTransformation,
    key: jax.Array,
    shrink: float = ShrinkPerturb.shrink,
    perturb: float = ShrinkPerturb.perturb,
    interval: int = ShrinkPerturb.interval,
) -> optax.GradientTransformationExtraArgs:
    """Shrink the weights after the optimiser's step, and add a little new initialisation (Ash and Adams, 2020).

    Args:
        optimizer: the whole optimiser, with its learning rate.
        key: the noise follows from it.
        shrink: the share that each weight loses of its distance from its array's first mean.
        perturb: the noise's deviation, as a share of that of the array's first values.
        interval: the steps from one time to the next.

    Returns:
        A transformation whose `init` takes the initial weights.

    Examples:
        >>> import jax, optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> optimizer = transforms.shrink_perturb(optax.sgd(0.1), jax.random.key(0), shrink=0.25, perturb=0)
        >>> params = jnp.array([-4.0, 4.0])
        >>> updates, state = optimizer.update(jnp.zeros(2), optimizer.init(params), params)
        >>> updates.tolist()
        [1.0, -1.0]
    """
    method = ShrinkPerturb(shrink=shrink, perturb=perturb, interval=interval)
    if not method.interval:
        raise ValueError("an optimiser is not told of tasks: give a task's number of steps as the interval")

    def init(params: Params) -> RewritingState:
        return _initial_state(optimizer, key, params, spread_of(params))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, RewritingState]:
        stepped, key, state = _optimizer_step(optimizer, grads, state, params, extra)
        is_due = state.steps % method.interval == 0
        shrink = jnp.where(is_due, method.shrink, 0)
        perturb = jnp.where(is_due, method.perturb, 0)
        changed = shrunk_and_perturbed(key, stepped, state.own, shrink, perturb)
        return optax.tree.sub(changed, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def redo(
    optimizer: optax.GradientTransformation,
    key: jax.Array,
    layers: Layers,
    threshold: float = ReDo.threshold,
    interval: int = ReDo.interval,
) -> optax.GradientTransformationExtraArgs:
    """Reset dormant units at intervals, together with the optimiser's moments for them (Sokar et al., 2023).

    Args:
        optimizer: the whole optimiser, with its learning rate.
        key: the new weights follow from it.
        layers: maps each dense or convolutional layer whose units may be reset to the one that reads them, or to
            several. A name is the end of a module's path in the parameters, such as `"Dense_0"` or `"encoder/conv"`.
        threshold: a unit is dormant up to this share of its layer's mean absolute activation.
        interval: the steps from one check to the next.

    Returns:
        A transformation whose `update` also takes `activations=`, which maps the keys of `layers` to their units'
            outputs on the step's batch, `[examples, ..., units]`.

    Examples:
        >>> import jax, optax, jax.numpy as jnp
        >>> from cl_jax import transforms
        >>> params = {"hidden": {"kernel": jnp.eye(2)}, "output": {"kernel": jnp.ones((2, 1))}}
        >>> optimizer = transforms.redo(optax.adam(0.0), jax.random.key(0), {"hidden": "output"}, interval=1)
        >>> activations = {"hidden": jnp.array([[3.0, 0.0]])}
        >>> updates, state = optimizer.update(params, optimizer.init(params), params, activations=activations)
        >>> optax.apply_updates(params, updates)["output"]["kernel"].tolist()
        [[1.0], [0.0]]
    """
    return _resetting(ReDo(threshold=threshold, interval=interval), optimizer, key, layers)


def cbp(
    optimizer: optax.GradientTransformation,
    key: jax.Array,
    layers: Layers,
    rate: float = CBP.rate,
    decay: float = CBP.decay,
    maturity: int = CBP.maturity,
    keep_mean: bool = CBP.keep_mean,
    restart_adam: bool = CBP.restart_adam,
) -> optax.GradientTransformationExtraArgs:
    """Keep resetting the least useful units, together with the optimiser's moments for them (Dohare et al., 2024).

    Args:
        optimizer: the whole optimiser, with its learning rate.
        key: the new weights follow from it.
        layers: maps each layer whose units may be reset to those that read them, as for `redo`.
        rate: the share of the mature units that a step resets.
        decay: the decay of the running mean of a unit's utility.
        maturity: the steps for which a new unit is spared.
        keep_mean: whether the biases of the layers that read a unit take over its mean contribution.
        restart_adam: whether Adam's bias correction starts again for the weights that are reset.

    Returns:
        A transformation whose `update` also takes `activations=`, as that of `redo` does.
    """
    method = CBP(rate=rate, decay=decay, maturity=maturity, keep_mean=keep_mean, restart_adam=restart_adam)
    return _resetting(method, optimizer, key, layers)


def _resetting(
    method: UnitReset, optimizer: optax.GradientTransformation, key: jax.Array, layers: Layers
) -> optax.GradientTransformationExtraArgs:
    """Return the transformation that lets a `method` reset the units of the named `layers` after each step."""
    if not isinstance(layers, Mapping) or not layers:
        raise ValueError("layers must map each hidden layer to the one that reads it, as in {'Dense_0': 'Dense_1'}")

    def init(params: Params) -> RewritingState:
        return _initial_state(optimizer, key, params, method.start(params, _named_units(params, layers)))

    def update(grads: Params, state: Any, params: Params = None, **extra: Any) -> tuple[Params, RewritingState]:
        _check_given(params)
        layer_units = _named_units(params, layers)
        ages = method.ages(params, state.own, layer_units)
        stepped, key, state = _optimizer_step(optimizer, grads, state, params, extra, ages)
        usages = [
            _usage(name, units, stepped, extra.get("activations"))
            for name, units in zip(layers, layer_units, strict=True)
        ]
        changed, masks, method_state = method.reset(key, stepped, state.own, layer_units, usages)
        inner = restarted(state.inner, optimizer.init(changed), changed, masks)
        return optax.tree.sub(changed, params), state._replace(inner=inner, own=method_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _usage(name: str, units: Units, params: Params, activations: Any) -> Usage:
    """Return what the `activations` that were given to `update` show of one layer."""
    if not isinstance(activations, Mapping) or jnp.shape(activations.get(name, 0))[-1:] != (units.count,):
        raise ValueError(f"give update activations={{'{name}': an array [examples, ..., {units.count}], ...}}")
    rows = jnp.asarray(activations[name], float).reshape(-1, units.count)
    return Usage(
        activity=mean_magnitudes(rows),
        outgoing=outgoing_magnitudes(params, units),
        is_open=jnp.ones(units.count, bool),
        mean=rows.mean(axis=0),
    )


def _initial_state(
    optimizer: optax.GradientTransformation, key: jax.Array, params: Params, method_state: Any
) -> RewritingState:
    key_words = jax.random.bits(key, (2,), jnp.uint32)
    return RewritingState(optimizer.init(params), key_words, steps=jnp.int32(0), own=method_state)


def _check_given(params: Params) -> None:
    if params is None:
        raise ValueError("this method changes the parameters: call update(grads, state, params)")


def _optimizer_step(
    optimizer: optax.GradientTransformation,
    grads: Params,
    state: RewritingState,
    params: Params,
    extra: dict[str, Any],
    ages: Sequence[Params] = (),
) -> tuple[Params, jax.Array, RewritingState]:
    """Return the weights after the optimiser's step, this step's key, and the state."""
    _check_given(params)
    update = partial(optax.with_extra_args_support(optimizer).update, params=params, **extra)
    updates, inner = update_by_age(update, grads, state.inner, params, ages)
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.steps)
    return optax.apply_updates(params, updates), key, state._replace(inner=inner, steps=state.steps + 1)


def _named_units(params: Params, layers: Layers) -> list[Units]:
    """Find the weights of each layer that `layers` names, and of the layers that read it."""
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    modules = [path_name(path).rpartition("/")[0] for path in paths]

    def places_of(name: str) -> tuple[int, ...]:
        """Return the places of a layer's arrays among the leaves, with the kernel's first."""
        places = [place for place, module in enumerate(modules) if module == name]
        if not places:
            places = [place for place, module in enumerate(modules) if module.endswith(f"/{name}")]
        if sum(leaves[place].ndim > 1 for place in places) != 1:
            known = dict.fromkeys(module for module, leaf in zip(modules, leaves, strict=True) if leaf.ndim > 1)
            raise ValueError(f"'{name}' must name one dense or convolutional layer, of: {', '.join(known)}")
        return tuple(sorted(places, key=lambda place: -leaves[place].ndim))

    def units_of(name: str, readers: Sequence[str]) -> Units:
        incoming = places_of(name)
        outgoing = tuple(places_of(reader)[0] for reader in readers)
        count = leaves[incoming[0]].shape[-1]
        if not outgoing or any(leaves[place].shape[-2] % count for place in outgoing):
            raise ValueError(f"{list(readers)} cannot be the layers that read the {count} units of '{name}'")
        biases = []
        for reader in readers:
            kernel, *vectors = places_of(reader)
            if len(vectors) == 1 and leaves[vectors[0]].shape == leaves[kernel].shape[-1:]:
                biases.append((kernel, vectors[0]))
        return Units(count, incoming, outgoing, tuple(biases))

    return [units_of(name, [readers] if isinstance(readers, str) else readers) for name, readers in layers.items()]
