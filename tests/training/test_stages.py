"""Methods of several stages in a user's loop, with the five functions and with each stage by hand."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from cl_jax.methods import GDumb, LwF, PackNet, PathNet
from tests.helpers import flat
from tests.loops import TASKS, X, accuracy, learn, make

FEW = [batches[:4] for batches in TASKS[:2]]


def fresh(trainer):
    return trainer.init(jax.random.key(0), X[:1])


def learn_with_all_batches(trainer, tasks, epochs, state=None):
    state = state or fresh(trainer)
    for batches in tasks:
        state = trainer.begin_task(state, batches[0], train=batches, valid=batches[:2], steps_per_epoch=len(batches))
        for batch in batches * epochs:
            state, _ = jax.jit(trainer.step)(state, batch)
        state = trainer.end_task(state, batches)
    return state


def learn_mixed(trainer, state, count):
    tasks = np.repeat(np.arange(count), 32)
    joined = [map(np.concatenate, zip(*batches, strict=True)) for batches in zip(*TASKS[:count], strict=True)]
    mixed = [cl_jax.Batch(x, y, tasks, np.ones(len(tasks))) for x, y in joined]
    state = trainer.begin_task(state, mixed[0])
    for batch in mixed * 6:
        state, _ = jax.jit(trainer.step)(state, batch)
    return trainer.end_task(state, mixed)


def test_joint_starts_afresh_and_learns_from_batches_that_mix_tasks():
    trainer = make("joint", tasks=2)
    untrained = fresh(trainer)
    first = learn_mixed(trainer, untrained, 1)
    assert_array_equal(flat(trainer.begin_task(first, TASKS[1][0]).learner.shared), flat(untrained.learner.shared))
    state = learn_mixed(trainer, first, 2)
    assert min(accuracy(trainer, state, task) for task in (0, 1)) > 0.8


def test_packnet_prunes_and_retrains_in_end_task_and_leaves_an_old_task_as_it_was():
    trainer = make(PackNet(prune=0.5), tasks=2)
    first = learn(trainer, TASKS[:1], epochs=4)
    second = learn(trainer, TASKS[1:2], first, epochs=4)
    assert np.mean(first.learner.shared["body"]["layer0"]["kernel"] == 0) == 0.5
    assert_array_equal(trainer.predict(first, X, 0), trainer.predict(second, X, 0))
    assert min(accuracy(trainer, second, task) for task in (0, 1)) > 0.75


def test_pathnet_holds_its_tournaments_in_begin_task_and_leaves_an_old_task_as_it_was():
    trainer = make(PathNet(generations=2), optimizer=optax.sgd(0.1), epochs=8, tasks=2)
    begun = trainer.begin_task(fresh(trainer), TASKS[0][0], train=TASKS[0], valid=TASKS[0][:2])
    assert accuracy(trainer, begun, 0) > 0.4
    first = learn_with_all_batches(trainer, TASKS[:1], 4)
    second = learn_with_all_batches(trainer, TASKS[1:2], 4, first)
    assert_array_equal(trainer.predict(first, X, 0), trainer.predict(second, X, 0))
    assert min(accuracy(trainer, second, task) for task in (0, 1)) > 0.7


def test_lwfs_warm_up_trains_only_the_new_head_in_begin_task():
    trainer = make(LwF(warm_up=0.5), epochs=6, tasks=2)
    first = learn(trainer, TASKS[:1], epochs=3)
    warm = trainer.begin_task(first, TASKS[1][0], train=iter(TASKS[1]))
    assert_array_equal(flat(warm.learner.shared), flat(first.learner.shared))
    assert_array_equal(trainer.predict(warm, X, 0), trainer.predict(first, X, 0))
    assert accuracy(trainer, warm, 1) > 0.5


def test_gdumb_learns_only_in_end_task_and_from_its_buffer():
    trainer = make(GDumb(capacity=400, epochs=20), tasks=2)
    untrained = trainer.begin_task(fresh(trainer), TASKS[0][0])
    stepped, metrics = jax.jit(trainer.step)(untrained, TASKS[0][0])
    assert_array_equal(flat(stepped.learner), flat(untrained.learner))
    assert metrics["accuracy"] < 0.4
    state = learn(trainer, TASKS[:2])
    assert min(accuracy(trainer, state, task) for task in (0, 1)) > 0.7


def begin_second_task(trainer, **options):
    return trainer.begin_task(learn(trainer, [FEW[0]], epochs=0), TASKS[1][0], **options)


def begin_first_task(trainer, **options):
    return trainer.begin_task(fresh(trainer), TASKS[0][0], **options)


def end_under_jit(trainer):
    return jax.jit(trainer.end_task)(begin_first_task(trainer), FEW[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learn(make("joint"), FEW), r"pass a cl_jax\.Batch with each example's task"),
        (lambda: begin_second_task(make("lwf"), train=FEW[1]), "'warm_up' before your steps: give trainer the epochs="),
        (lambda: begin_second_task(make("lwf", epochs=4)), "batches as train="),
        (lambda: begin_first_task(make("pathnet"), train=FEW[0], valid=FEW[0]), "give trainer the epochs="),
        (lambda: begin_first_task(make("pathnet", epochs=4), valid=FEW[0]), "batches as train="),
        (lambda: begin_first_task(make("pathnet", epochs=4), train=FEW[0]), "pass them as valid="),
        (lambda: end_under_jit(make("packnet", tasks=1)), "under jit, give trainer its epochs="),
    ],
)
def test_what_a_stage_lacks_is_named(call, message):
    with pytest.raises(cl_jax.InputError, match=message):
        call()


def step_by_step(trainer, state, stage, batches):
    values = []
    for batch in batches:
        state, value = jax.jit(trainer.step)(state, batch, stage)
        values.append(value)
    return state, stacked(values)


def scanned(trainer, state, stage, batches):
    @jax.jit
    def scan(state, stage, batches):
        return trainer.run_steps(state, stage, lambda step, state: jax.lax.scan(step, state, batches))

    return scan(state, stage, stacked(batches))


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def learn_stage_by_stage(trainer, tasks, take_steps):
    state = fresh(trainer)
    for batches in tasks:
        state = trainer.open_task(state, batches[0])
        for stage in trainer.stages(state, batches[0]):
            state = trainer.begin_stage(state, stage, len(batches))
            mean = None
            if not isinstance(stage.definition, cl_jax.Apply):
                state, values = take_steps(trainer, state, stage, batches * max(stage.epochs, 1))
                mean = jax.tree.map(lambda leaf: leaf.mean(axis=0), values)
            state = jax.jit(trainer.end_stage)(state, stage, mean)
    return state


@pytest.mark.parametrize(
    ("method", "take_steps"),
    [
        ("er+ewc+lwf", scanned),
        ("packnet", step_by_step),
        pytest.param("er+ewc+lwf", step_by_step, marks=pytest.mark.slow),
        pytest.param("packnet", scanned, marks=pytest.mark.slow),
        pytest.param("si+xdg", scanned, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_loop_over_the_stages_agrees_with_the_five_functions(method, take_steps):
    trainer = make(method, cl_jax.models.mlp([24], dropout=0.1), optax.sgd(0.05, momentum=0.5), epochs=2, tasks=2)
    by_hand = learn_stage_by_stage(trainer, FEW, take_steps)
    expected = learn_with_all_batches(trainer, FEW, 2)
    assert_allclose(flat(by_hand.learner), flat(expected.learner), atol=1e-5)
    assert_allclose(trainer.predict(by_hand, X[:9], 1), trainer.predict(expected, X[:9], 1), atol=1e-4)


def test_a_stage_without_batches_refuses_a_step():
    trainer = make("packnet")
    batch = TASKS[0][0]
    state = trainer.open_task(fresh(trainer), batch)
    _, pruning, _ = trainer.stages(state, batch)
    with pytest.raises(cl_jax.InputError, match="takes no batches: call end_stage"):
        trainer.step(trainer.begin_stage(state, pruning), batch, pruning)
