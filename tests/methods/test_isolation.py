"""The methods that give each task weights of its own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.methods.helpers import train


@pytest.mark.parametrize("method", ["sgd_f", "pnn", "pathnet", "packnet"])
@pytest.mark.slow
def test_old_logits_stay_bit_identical_under_adam_and_weight_decay(method):
    extra = {"pathnet__generations": 2} if method == "pathnet" else {}
    trained = train(method, train__optimizer="adam", train__weight_decay=0.1, train__keep_optimizer=True, **extra)
    for task in (0, 1):
        assert_array_equal(trained.outputs(task, after=task).logits, trained.outputs(task, after=2).logits)
    assert trained.accuracy[2][:2] == [trained.accuracy[0][0], trained.accuracy[1][1]]


def test_packnet_hands_on_its_share_of_each_layer():
    owners = train("packnet", packnet__prune=0.5).learners[2].state["packnet"]["body"]["layer1"]
    assert_array_equal(np.bincount(owners["kernel"].ravel()) / 48**2, [1 / 2, 1 / 4, 1 / 8, 1 / 8])
    assert not owners["bias"].any()


def test_hat_forgets_little_and_its_stress_tests_act():
    stresses = [{}, {"hat__exhaust": 0.9}, {"hat__protect_last": 1}]
    plain, exhausted, released = runs = [train("hat", epochs=10, **stress) for stress in stresses]
    capacities = [np.array(run.record["diagnostics"]["hat.capacity"]) for run in runs]
    assert abs(plain.accuracy[2][0] - plain.accuracy[0][0]) < 0.005
    assert (np.diff(capacities[0], axis=0) >= 0).all()
    assert capacities[0][0].max() < 0.89 < capacities[1][0].min()
    assert exhausted.accuracy[2][2] < plain.accuracy[2][2]
    assert (capacities[2][2] < capacities[0][2]).all()
    assert released.accuracy[2][0] < plain.accuracy[2][0]


@pytest.mark.parametrize("epochs", [1, 4, 9])
def test_pathnet_keeps_to_its_epochs(epochs):
    history = train("pathnet", tasks=1, epochs=epochs, data__train_per_task=64).record["history"]
    assert epochs - 1 <= len(history) <= epochs and history
