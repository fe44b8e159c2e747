"""How steps are put into dispatches for an accelerator: in chunks, in loops, donated, and stacked under `vmap`."""

import json

import jax
import numpy as np
import pytest

from cl_jax.experiment import accuracy as evaluator
from cl_jax.experiment import compiled
from cl_jax.training.state import blank_state
from tests.helpers import flat
from tests.internals import MemoryCheckpoints, Trained, make_job, train_stacked


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield switch
    jax.clear_caches()


def test_evaluation_takes_fewer_images_the_larger_they_are(as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    data = {"x_train": np.zeros((8, 96, 96, 3), np.uint8), "y_train": np.arange(8) % 2}
    job = make_job("sgd", [data], model__widths=[64, 8, 8, 8], data__image_size=96)
    widths = []

    def count_hits(network, metrics, method, pool, data, state, lanes):
        widths.append(lanes[..., 0].size)
        return {"accuracy": np.zeros(len(lanes))}

    monkeypatch.setattr(evaluator, "count_hits", count_hits)
    evaluator.evaluate(job, job.method, blank_state(jax.random.key(0), [[True]]), 0, [0])
    assert widths == [32]


def test_most_steps_run_in_loops_of_a_fixed_length_and_give_the_same_weights(as_on_a_gpu):
    job = make_job("si", tasks=1, epochs=1)
    on_a_cpu = Trained(job)
    as_on_a_gpu()

    def fit(*arguments):
        assert "length=16" in str(compiled.fit.trace(*arguments).jaxpr)
        return compiled.fit(*arguments)

    np.testing.assert_allclose(flat(Trained(job, fit=fit).learners), flat(on_a_cpu.learners), atol=1e-6)


def test_an_epoch_is_one_dispatch_that_donates_its_state():
    calls = []

    def fit(trainer, state, stage, chunk, rate):
        calls.append((state, chunk))
        return jax.block_until_ready(compiled.fit(trainer, state, stage, chunk, rate))

    Trained(make_job("si", tasks=1, epochs=1), fit=fit)
    ((state, chunk),) = calls
    assert chunk.length > 40
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((state.learner.shared, state.learner.state)))
    assert not chunk.pool.inputs.is_deleted() and chunk.pool.inputs.dtype == np.uint8


def test_jobs_under_vmap_match_those_alone_and_resume_exactly():
    """One stops early, so the other goes on beside an idle lane."""
    settings = [{"seeds": 0, "si__strength": 0.1, "epochs": 2}, {"seeds": 1, "si__strength": 1.0, "epochs": 3}]
    jobs = [make_job("si", tasks=2, **given) for given in settings]

    def together(starts):
        stores = [MemoryCheckpoints(start) for start in starts]
        sessions = train_stacked(jobs, stores, interval=0)
        return [flat(session.state.learner) for session in sessions], stores

    learners, stores = together([None, None])
    for job, learner in zip(jobs, learners, strict=True):
        np.testing.assert_allclose(learner, flat(Trained(job).learners[-1]), rtol=1e-2, atol=1e-3)
    assert json.loads(stores[1].saved[1].record)["cursor"]["epoch"] == 2
    resumed, _ = together([stores[0].saved[-1], stores[1].saved[1]])
    np.testing.assert_array_equal(resumed, learners)


def test_jobs_under_vmap_donate_their_states():
    donated = []

    def watch(session):
        def fit(trainer, state, *others, fit=session.fit):
            result = fit(trainer, state, *others)
            donated.append(all(leaf.is_deleted() for leaf in jax.tree.leaves(state.learner.shared)))
            return result

        session.fit = fit

    train_stacked([make_job("sgd", tasks=1, epochs=1, seeds=seed) for seed in (0, 1)], [None, None], before=watch)
    assert donated == [True, True]
