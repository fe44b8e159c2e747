"""The methods for adapters: their mathematics against dense calculations, and what they keep."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.methods.language import AdapterEWC, AdapterIMM, SelfDistill
from cl_jax.pretrained.lora import fisher_margins, low_rank_update

RUN = {"objective": "language", "backbone": "llama", "data": ["letters.csv", "digits.csv"], "train.learning_rate": 0.01}


def random_adapter(seed, *stack):
    random = np.random.RandomState(seed)
    return {"down": jnp.array(random.randn(*stack, 1, 5, 2)), "up": jnp.array(random.randn(*stack, 1, 2, 3))}


def context(tasks, task):
    return cl_jax.Context(cl_jax.Problem("domain", tasks, 0, (), 1), jnp.int32(task), *[None] * 7)


def test_the_margins_are_the_row_and_column_sums_of_the_whole_weights_fisher():
    adapter = random_adapter(0)
    random = np.random.RandomState(1)
    x = jnp.array(random.randn(7, 5))
    weight = jnp.array(random.randn(5, 3))

    def log_likelihood(adapters):
        return jnp.sin(low_rank_update(jax.tree.map(lambda stack: stack[0], adapters["layer"]), x, x @ weight)).sum()

    whole = weight + 2 * adapter["down"][0] @ adapter["up"][0]
    fisher = sum(jax.grad(lambda w, row=row: jnp.sin(row @ w).sum())(whole) ** 2 for row in x)
    margins = fisher_margins(log_likelihood, {"layer": adapter})["layer"]
    assert_allclose(margins["inputs"][0], fisher.sum(axis=1), rtol=1e-4)
    assert_allclose(margins["outputs"][0], fisher.sum(axis=0), rtol=1e-4)


def test_ewc_penalises_the_product_of_the_factors():
    now = random_adapter(0)
    anchor = random_adapter(1)
    rows = jnp.arange(1.0, 6)
    columns = jnp.arange(4.0, 7)
    method = AdapterEWC(strength=3)
    ctx = context(2, 0)
    learner = method.init(cl_jax.Learner({"body": {"layer": anchor}}), ctx)
    learner = method.protect_task(learner, {"layer": {"inputs": rows[None], "outputs": columns[None]}}, ctx)
    change = 2 * (now["down"] @ now["up"] - anchor["down"] @ anchor["up"])[0]
    penalty = method.penalty(learner.replace(shared={"body": {"layer": now}}), context(2, 1))
    assert_allclose(penalty, 3 / 2 * np.sum(np.outer(rows, columns) / 15 * change**2), rtol=1e-4)


@pytest.mark.parametrize("decay", [1.0, 0.25])
def test_imm_merges_the_products_by_their_fishers(decay):
    method = AdapterIMM(mode=True, decay=decay)
    adapters = [*map(random_adapter, (0, 1))]
    fishers = np.array([[1.0, 2, 3], [3, 2, 9]])
    learner = method.init(cl_jax.Learner({"body": {"layer": adapters[0]}}), context(3, 0))
    for task, (adapter, fisher) in enumerate(zip(adapters, fishers, strict=True)):
        margins = {"layer": {"inputs": jnp.ones((1, 5)), "outputs": fisher[None]}}
        learner = method.record(learner.replace(shared={"body": {"layer": adapter}}), margins, context(3, task))
    merged = method.deploy(learner, context(3, 1)).shared["body"]["layer"]
    weights = fishers * [[decay], [1]]
    expected = sum(
        weight * (own["down"] @ own["up"]) for weight, own in zip(weights, adapters, strict=True)
    ) / weights.sum(0)
    assert_allclose(merged["down"] @ merged["up"], expected, rtol=1e-4, atol=1e-6)


def rises(method, out, **settings):
    """Return how far the loss rose on general text and on the first task."""
    (run,) = cl_jax.run(method, out=out, **RUN | settings)["runs"]
    assert run["loss"][1][1] < 0.6 * run["loss_before"][1]
    return np.array([run["general_loss"][2] - run["general_loss"][0], run["loss"][1][0] - run["loss"][0][0]])


@pytest.mark.parametrize(
    ("method", "settings", "keeps_general"),
    [
        (SelfDistill(task_length=8, written_rows=1), {}, True),
        pytest.param(
            SelfDistill(task_length=8, written_rows=1),
            {"backbone.layers": ["up_proj", "v_proj", "o_proj", "lm_head"]},
            True,
            marks=pytest.mark.slow,
        ),
        pytest.param(AdapterEWC(strength=10), {}, True, marks=pytest.mark.slow),
        pytest.param("er", {}, False, marks=pytest.mark.slow),
        pytest.param("si", {"si.strength": 1}, False, marks=pytest.mark.slow),
    ],
)
def test_a_method_forgets_less_than_half_as_much_as_plain_fine_tuning(files, method, settings, keeps_general):
    general, first = rises(method, "run", **settings) / rises("sgd", "plain")
    assert first < 0.5 and (general < 0.5 or not keeps_general)


@pytest.mark.slow
def test_mode_imm_forgets_less_than_plain_fine_tuning_over_three_seeds(files):
    """With one seed it may keep all of the first task or none."""
    merged, plain = (sum(rises(name, f"{name}{n}", seeds=[n])[1] for n in range(3)) for name in ("imm_mode", "sgd"))
    assert merged < 0.75 * plain


def test_a_method_for_adapters_refuses_any_other_model():
    trainer = cl_jax.trainer(SelfDistill(), cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=2)
    with pytest.raises(cl_jax.InputError, match="needs a pretrained model"):
        trainer.init(jax.random.key(0), np.ones((1, 3)))
