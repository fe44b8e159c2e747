"""Without --out, a command finds its run by the folder's name. So a name must never change between releases."""

from pathlib import Path

import pytest
import tomli_w

# Release 0.1.0 gave these names.
RELEASED = {
    "ewc_xda-permuted_digits-3162c3e4": {},
    "si-permuted_digits-8c2e2e57": {"method": "si", "tasks": 3},
    "sgd-ewc-split_digits-bbc19606": {
        "method": ["sgd", "ewc"],
        "benchmark": "split_digits",
        "scenario": "class",
        "seeds": [0, 1],
    },
    "er+ewc-permuted_digits-18a7ab34": {
        "method": "er+ewc",
        "epochs": 2,
        "ewc.strength": [1, 10],
        "model.widths": [8, 8],
    },
    "ewc-jan-9418ab16": {"method": "ewc", "data": ["jan.npz", "feb.npz"]},
    "sgd-photos-2fc482f0": {
        "method": "sgd",
        "data": "photos",
        "tasks": 2,
        "augment": ["flip"],
        "data.image_size": 48,
    },
    "er-split_digits-cbc0383d": {
        "benchmark": "split_digits",
        "stream": "blurry",
        "stream.blur": 0.2,
        "stream.visits": 2,
    },
    "er-jan-9966cbbf": {"method": "er", "data": "jan.csv", "label": "team", "data.ignore": ["id"]},
    "er-jan-ae66624a": {
        "method": "er",
        "data": "jan.csv",
        "label": "team",
        "text": "body",
        "backbone": "org/bert",
        "backbone.size": 64,
    },
    "si-a-088934a4": {"method": "si", "data": "a.npz", "objective": "regression", "data.test_every": 2},
    "icarl-split_cifar100-4795fb2b": {
        "method": "icarl",
        "benchmark": "split_cifar100",
        "task_sizes": [50, 10],
        "class_order": "icarl",
        "scenario": "class",
    },
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_command_keeps_the_name_that_its_release_gave_it(cli, name):
    """A file stands where the folder would go, so the command names the folder and trains nothing."""
    Path("runs").touch()
    Path("settings.toml").write_text(tomli_w.dumps(RELEASED[name]))
    assert f"{Path('runs', name)} is a file" in cli("--config", "settings.toml")[2]
