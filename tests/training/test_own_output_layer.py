"""A user's own language model in `trainer`: it has its own output layer, and its targets have a mask."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

import cl_jax


class Bigrams(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(12)(nn.tanh(nn.Embed(12, 6)(ids)))


def task(number):
    """Each of the task's tokens has a successor. The last two targets of each text are wrong, and are masked."""
    ids = np.random.RandomState(number).randint(6, size=(16, 8)) + 6 * number
    mask = np.arange(8) < np.full((16, 1), 6)
    return ids, (np.where(mask, (ids + 1) % 6 + 6 * number, 0), mask)


def learned(method, tasks=2, **settings):
    trainer = cl_jax.trainer(method, Bigrams(), optax.sgd(1.0), objective="language", settings=settings, sgd_rate=1.0)
    state = trainer.init(jax.random.key(0), task(0)[0])
    for batch in map(task, range(tasks)):
        state = trainer.begin_task(state, batch)
        for _ in range(100):
            state, _ = jax.jit(trainer.step)(state, batch)
        state = trainer.end_task(state, [batch])
    return trainer, state


def loss(trainer, state, number):
    ids, (targets, mask) = task(number)
    return -np.take_along_axis(log_softmax(trainer.predict(state, ids), axis=2), targets[..., None], 2)[mask].mean()


def test_the_loss_is_the_mean_over_the_scored_tokens_however_the_mask_is_given():
    trainer, state = learned("sgd", tasks=1)
    (ids, (targets, mask)) = task(1)
    rows = np.arange(16) < 5
    mask = mask & (np.random.RandomState(0).rand(16, 8) < 0.5)
    each = -np.take_along_axis(log_softmax(trainer.predict(state, ids), axis=2), targets[..., None], 2)[..., 0]
    for batch in ((ids, (targets, mask)), (ids, targets, mask), (ids, np.where(mask, targets, -100))):
        assert trainer.step(state, batch)[1]["loss"] == pytest.approx(each[mask].mean(), rel=1e-5)
    assert trainer.step(state, (ids, (targets, mask), rows))[1]["loss"] == pytest.approx(
        each[:5][mask[:5]].mean(), rel=1e-5
    )
    assert set(state.learner.shared) == {"body"} and state.learner.heads is None


def test_the_fisher_is_taken_for_each_scored_token():
    trainer, state = learned("ewc", tasks=1, **{"ewc.labels": "empirical"})
    ids, (targets, mask) = task(0)
    scores = (np.eye(12)[targets] - softmax(trainer.predict(state, ids), axis=2)) * mask[..., None]
    expected = np.sum(scores.sum(axis=1) ** 2, axis=0) / mask.sum()
    assert_allclose(state.learner.state["ewc"].fisher["body"]["Dense_0"]["bias"], expected, rtol=1e-2, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("er", {}),
        *(
            pytest.param(*own, marks=pytest.mark.slow)
            for own in (("ewc", {}), ("si", {}), ("lwf", {}), ("imm_mean", {}), ("imm_mode", {}))
        ),
    ],
)
def test_a_method_keeps_the_first_task_better_than_plain_training(method, settings):
    plain = learned("sgd")
    own = learned(method, **settings)
    assert loss(*own, 0) < 0.8 * loss(*plain, 0) and loss(*own, 1) < 0.5 * loss(*learned("sgd", tasks=1), 1)


@pytest.mark.parametrize(
    ("method", "options", "targets", "message"),
    [
        ("icarl", {}, task(0)[1], "needs the trainer's own heads"),
        ("sgd", {"outputs": 12}, task(0)[1], "leave out outputs="),
        ("ewc", {"settings": {"ewc.labels": "exact"}}, task(0)[1], "sampled or empirical"),
        ("sgd", {}, np.zeros(16, int), r"whole numbers \[examples, tokens\]"),
        ("sgd", {}, np.zeros((16, 7), int), "must return logits for targets of shape"),
    ],
)
def test_what_cannot_work_is_refused(method, options, targets, message):
    with pytest.raises(cl_jax.InputError, match=message):
        trainer = cl_jax.trainer(method, Bigrams(), optax.sgd(1.0), objective="language", **options)
        batch = (task(0)[0], targets)
        trainer.step(trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch), batch)
