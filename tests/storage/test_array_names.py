"""A checkpoint keeps the names of its arrays from release to release."""

import json

import pytest

from tests.helpers import ROOT, Killed, after_each_save, checkpoint_record, small_run

EXPECTED = json.loads((ROOT / "tests" / "fixtures" / "format-1" / "array-names.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("method", EXPECTED)
def test_the_stored_names_are_those_of_the_first_release(method, monkeypatch):
    def kill(cursor):
        raise Killed

    after_each_save(monkeypatch, kill)
    with pytest.raises(Killed):
        small_run(method, out="run", tasks=2, model__widths=[4], train__optimizer="adam", checkpoint_every=0)
    names = [name for name, _ in checkpoint_record("run/checkpoints/seed-0")["arrays"]]
    assert sorted(name for name in names if not name.startswith("scratch")) == sorted(EXPECTED[method])
