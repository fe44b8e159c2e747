"""EWC and SI around, inside and beside other Optax transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from cl_jax import transforms


@pytest.mark.parametrize(("sgd_rate", "expected"), [(None, 3 - 0.1 * (1 + 8 * 2)), (0.1, (3 - 0.1 + 0.8 * 1) / 1.8)])
def test_ewc_transformation_by_hand(sgd_rate, expected):
    optimizer = transforms.ewc(optax.sgd(0.1), strength=2.0, sgd_rate=sgd_rate)
    state = transforms.consolidate_ewc(optimizer.init(jnp.zeros(())), jnp.ones(()), fisher=jnp.array(4.0))
    assert 3 + optimizer.update(jnp.ones(()), state, jnp.array(3.0))[0] == pytest.approx(expected)


def test_si_transformation_by_hand():
    optimizer = transforms.si(optax.sgd(0.5), strength=3.0)
    update, state = optimizer.update(jnp.array(2.0), optimizer.init(jnp.zeros(())), jnp.zeros(()))
    state = transforms.consolidate_si(state, update, damping=1.0)
    assert (state.anchor, state.importance) == (-1, 1)
    update, state = optimizer.update(jnp.array(2.0), state, jnp.zeros(()))
    assert (update, state.path_integral) == (-0.5 * (2 + 2 * 3 * 1), 2 * 4)


def loss(w):
    return (w - 1) ** 2 / 2


def optimum(optimizer, steps=3000, line_search=False):
    """Of `loss`, under a penalty with a Fisher of 1 that is anchored at 0."""

    def step(_, carry):
        value, grad = jax.value_and_grad(loss)(carry[0])
        extra = {"value": value} | ({"grad": grad, "value_fn": loss} if line_search else {})
        update, state = optimizer.update(grad, carry[1], carry[0], **extra)
        return carry[0] + update, state

    state = transforms.consolidate_ewc(optimizer.init(jnp.zeros(())), jnp.zeros(()), jnp.ones(()))
    return float(jax.lax.fori_loop(0, steps, step, (jnp.zeros(()), state))[0])


@pytest.mark.parametrize("strength", [1.0, 1e4])
@pytest.mark.parametrize(
    ("inner", "decay"),
    [
        (optax.sgd(0.1, momentum=0.9), 0),
        (optax.MultiSteps(optax.sgd(0.1), 8), 0),
        (optax.chain(optax.add_decayed_weights(2.0), optax.sgd(0.1)), 2),
    ],
)
def test_the_implicit_step_finds_the_optimum_of_loss_plus_penalty(inner, decay, strength):
    assert optimum(transforms.ewc(inner, strength, sgd_rate=0.1)) == pytest.approx(1 / (1 + strength + decay), rel=1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip(10), transforms.ewc(optax.sgd(0.1), 1.0)),
        optax.MultiSteps(transforms.si(transforms.ewc(optax.sgd(0.1), 1.0), 5.0), 2),
        transforms.ewc(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1000)), 1.0),
    ],
)
def test_consolidating_finds_its_state_and_extra_arguments_pass_through(optimizer):
    assert optimum(optimizer) == pytest.approx(0.5, rel=1e-3)


def test_a_line_search_sees_the_penalty():
    assert optimum(transforms.ewc(optax.lbfgs(), 1.0), steps=5, line_search=True) == pytest.approx(0.5, rel=1e-3)


BACKTRACKING = optax.scale_by_backtracking_linesearch(20, store_grad=True)


@pytest.mark.parametrize(
    "optimizer",
    [
        transforms.ewc(optax.lbfgs(), 1.0),
        transforms.si(optax.lbfgs(linesearch=BACKTRACKING), 0.5),
        optax.chain(optax.clip(10), transforms.si(transforms.ewc(optax.chain(optax.sgd(1), BACKTRACKING), 1.0), 0.5)),
    ],
)
def test_a_line_search_that_reuses_its_values_finds_the_second_tasks_optimum(optimizer):
    def step(_, carry):
        w, state, target = carry

        def task_loss(w):
            return (w - target) ** 2 / 2

        value, grad = optax.value_and_grad_from_state(task_loss)(w, state=state)
        update, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=task_loss)
        return w + update, state, target

    train = jax.jit(lambda *carry: jax.lax.fori_loop(0, 60, step, carry)[:2])
    w, state = train(jnp.float32(-2), optimizer.init(jnp.float32(-2)), 0.0)
    stiffness = 0
    if optax.tree.get(state, "fisher") is not None:
        state = transforms.consolidate_ewc(state, w, jnp.ones(()))
        stiffness = 1
    if optax.tree.get(state, "importance") is not None:
        state = transforms.consolidate_si(state, w)
        stiffness += float(optax.tree.get(state, "importance"))
    assert stiffness > 0.4 and train(w, state, 1.0)[0] == pytest.approx(1 / (1 + stiffness), rel=2e-3)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.chain(transforms.ewc(strength=1.0), optax.lbfgs()), "Wrap the optimiser"),
        (optax.chain(transforms.ewc(optax.sgd(1.0), 1.0), BACKTRACKING), "Wrap the optimiser"),
        (transforms.ewc(optax.lbfgs(), 1.0, sgd_rate=0.1), "leave out sgd_rate"),
    ],
)
def test_a_line_search_that_would_miss_the_optimum_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        optimum(optimizer, steps=1, line_search=True)


@pytest.mark.parametrize("part", ["masked", "partition"])
@pytest.mark.parametrize("method", ["ewc", "si"])
def test_only_the_masked_weights_are_consolidated(method, part):
    protected = getattr(transforms, method)(optax.sgd(0.1), 1.0)
    plain = optax.sgd(0.1)
    masks = [optax.masked(own, {"a": own is plain, "b": own is protected}) for own in (plain, protected)]
    groups = optax.partition({"a": plain, "b": protected}, {"a": "a", "b": "b"})

    def two_tasks(optimizer, params):
        state = optimizer.init(params)
        for target in (1, -1):
            for _ in range(3):
                updates, state = optimizer.update(jax.tree.map(lambda w, t=target: w - t, params), state, params)
                params = optax.apply_updates(params, updates)
            fisher = [jax.tree.map(jnp.square, params)] if method == "ewc" else []
            state = getattr(transforms, f"consolidate_{method}")(state, params, *fisher)
        return params

    start = {"a": {"x": jnp.float32(5), "y": jnp.float32(3)}, "b": jnp.float32(2)}
    both = two_tasks(optax.chain(*masks) if part == "masked" else groups, start)
    assert both["b"] == two_tasks(protected, start["b"])
    assert both["a"]["x"] == pytest.approx(-1 + (2 + 4 * 0.9**3) * 0.9**3)


def test_a_masked_nnx_optimizer_consolidates():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    kernels = optax.masked(transforms.ewc(optax.sgd(0.1)), lambda params: jax.tree.map(lambda w: w.ndim > 1, params))
    optimizer = nnx.Optimizer(model, kernels, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    transforms.consolidate_ewc(optimizer, params, jax.tree.map(lambda w: jnp.full_like(w, w.ndim), params))
    assert jax.tree.leaves(optimizer.opt_state.inner_state.fisher) == [2]


def test_a_state_without_the_transformation_is_refused():
    with pytest.raises(ValueError, match="holds no SIState"):
        transforms.consolidate_si(transforms.ewc(optax.sgd(0.1), 1.0).init(jnp.zeros(())), jnp.zeros(()))


@pytest.mark.parametrize("whole", [True, False])
def test_an_nnx_optimizer_consolidates(whole):
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(10), transforms.ewc(optax.sgd(0.2), 3.0)), wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    fisher = jax.tree.map(jnp.ones_like, params)
    if whole:
        transforms.consolidate_ewc(optimizer, params, fisher)
    else:
        optimizer.opt_state = transforms.consolidate_ewc(optimizer.opt_state, params, fisher)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: loss(m(jnp.ones(1))[0]))(model)))
    for _ in range(20):
        step(model, optimizer)
    assert model.kernel[0, 0] == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize(
    "chain",
    [
        lambda si: optax.chain(si(optax.scale_by_adam()), optax.scale(-0.1)),
        lambda si: optax.chain(optax.clip(10), si(), optax.adam(0.1)),
        lambda si: optax.chain(si(optax.adam(1.0)), optax.scale_by_schedule(lambda count: 0.1)),
    ],
)
def test_si_measures_the_real_steps_anywhere_in_a_chain(chain):
    def two_tasks(optimizer):
        w = jnp.zeros(())
        state = optimizer.init(jnp.zeros(()))
        for target in (1, -1):
            for _ in range(5):
                update, state = optimizer.update(w - target, state, w)
                w += update
            state = transforms.consolidate_si(state, w)
        return [float(w), float(optax.tree.get(state, "importance"))]

    expected = two_tasks(transforms.si(optax.adam(0.1), 0.5))
    assert two_tasks(chain(partial(transforms.si, strength=0.5))) == pytest.approx(expected, rel=1e-4)
