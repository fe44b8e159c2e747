"""Which methods combine, and what a combination must leave alone."""

import pytest
from numpy.testing import assert_array_equal

from cl_jax import InputError, Strategy
from cl_jax.experiment.batches import index_batches
from tests.helpers import (
    Trained,
    flat,
    make_job,
    unequal_tasks,
)
from tests.methods.helpers import train


@pytest.fixture(scope="module")
def sgd():
    return train("sgd")


@pytest.mark.parametrize("method", ["er+ewc+xda", "derpp+si"])
def test_padding_reaches_no_statistic(method, monkeypatch):
    job = make_job(method, unequal_tasks()[:2], epochs=2)
    clean = Trained(job)

    def other_padding(*arguments):
        batches = index_batches(*arguments)
        batches[batches[..., 3] == 0, :2] = (5, 1)
        return batches

    monkeypatch.setattr("cl_jax.experiment.job.index_batches", other_padding)
    assert_array_equal(flat(Trained(job).learners[1]), flat(clean.learners[1]))


@pytest.mark.parametrize("scenario", ["domain", "class"])
@pytest.mark.parametrize("method", ["pnn", "pathnet", "packnet", "hat", "xdg", "xda", "er+si_xdg"])
def test_methods_that_need_the_task_name_one_that_fits(method, scenario):
    with pytest.raises(InputError, match="needs the task at test time") as refusal:
        make_job(method, scenario=scenario)
    suggested = str(refusal.value).split("Use ")[1].split(",")[0]
    make_job(suggested, scenario=scenario)


@pytest.mark.parametrize(
    "method", ["xda+ln", "er+agem", "pnn+ewc", "joint+si", "hat+imm_mean", "ewc+ewc_xda", "hat+ln", "hat+xda"]
)
def test_combinations_that_cannot_work_are_refused_with_the_reason(method):
    with pytest.raises(InputError, match=r"cannot be combined with \w+: .+\. Use \w+"):
        make_job(method)


def test_compound_names_are_compositions():
    assert make_job("ewc_xda").method == make_job("xda+ewc").method


def test_a_part_that_does_nothing_changes_nothing(sgd):
    class Idle(Strategy):
        pass

    assert train("sgd", strategies=[Idle()]).record == sgd.record
