"""Which methods combine, and what a combination must leave alone."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cl_jax import InputError, Strategy
from tests.helpers import flat
from tests.loops import TASKS, X, learn, make

SHORT_TASKS = [batches[:3] for batches in TASKS[:2]]


def padded(batch, filler):
    """Return the batch with its last examples replaced by padding that holds the `filler`."""
    inputs, labels = batch
    is_real = np.arange(len(labels)) < 25
    return np.where(is_real[:, None], inputs, np.float32(filler)), np.where(is_real, labels, filler), is_real


@pytest.mark.parametrize("method", ["er+ewc+xda", "derpp+si"])
def test_padding_reaches_no_statistic(method):
    trainer = make(method)

    def learned_with(filler):
        tasks = [[padded(batch, filler) for batch in batches] for batches in SHORT_TASKS]
        return flat(learn(trainer, tasks).learner)

    assert_array_equal(learned_with(0), learned_with(5))


@pytest.mark.parametrize("scenario", ["domain", "class"])
@pytest.mark.parametrize("method", ["pnn", "pathnet", "packnet", "hat", "xdg", "xda", "er+si_xdg"])
def test_methods_that_need_the_task_name_one_that_fits(method, scenario):
    with pytest.raises(InputError, match="needs the task at test time") as refusal:
        make(method, scenario=scenario)
    suggested = str(refusal.value).split("Use ")[1].split(",")[0]
    make(suggested, scenario=scenario)


@pytest.mark.parametrize(
    "method", ["xda+ln", "er+agem", "pnn+ewc", "joint+si", "hat+imm_mean", "ewc+ewc_xda", "hat+ln", "hat+xda"]
)
def test_combinations_that_cannot_work_are_refused_with_the_reason(method):
    with pytest.raises(InputError, match=r"cannot be combined with \w+: .+\. Use \w+"):
        make(method)


def test_compound_names_are_compositions():
    by_pair = make("ewc_xda").init(jax.random.key(0), X[:1])
    by_sum = make("xda+ewc").init(jax.random.key(0), X[:1])
    assert sorted(by_pair.learner.state) == ["ewc", "xda"]
    jax.tree.map(assert_array_equal, by_pair.learner, by_sum.learner)


def test_a_part_that_does_nothing_changes_nothing():
    class Idle(Strategy):
        pass

    plain = learn(make("sgd"), SHORT_TASKS)
    beside_idle = learn(make(["sgd", Idle()]), SHORT_TASKS)
    assert_array_equal(flat(beside_idle.learner), flat(plain.learner))
