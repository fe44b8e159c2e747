"""A checkpoint keeps the names of its arrays from release to release."""

import json

from tests.helpers import (
    ROOT,
    MemoryCheckpoints,
    make_job,
    open_loop,
)


def test_the_stored_names_are_those_of_the_first_release():
    expected = json.loads((ROOT / "tests" / "fixtures" / "format-1" / "array-names.json").read_text())
    for method, names in expected.items():
        job = make_job(method, tasks=2, **{"model.widths": [4], "train.optimizer": "adam"})
        session = open_loop(job, checkpoints := MemoryCheckpoints())
        session.save()
        assert sorted(checkpoints.saved[0].arrays) == sorted(names)
