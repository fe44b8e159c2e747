"""A setting that the data would ignore is refused."""

import pytest


@pytest.mark.parametrize(
    "flags", ["--encoding cp1251", "--set data.image_size=8", "--data x.npz --set data.reader=tfds"]
)
def test_a_setting_with_no_effect_is_refused(cli, flags):
    status, _, errors = cli(*flags.split())
    assert status == 2 and "has no effect on" in errors
