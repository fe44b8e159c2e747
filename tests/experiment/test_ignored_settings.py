"""A setting that the data or the method would ignore is refused."""

from pathlib import Path

import pytest

import cl_jax


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoding cp1251", "encoding has no effect on a benchmark"),
        ("--set data.image_size=8", "data.image_size has no effect on a benchmark"),
        ("--data x.npz --set data.reader=tfds", "data.reader has no effect on your own"),
        ("--method ncm slda --tasks 1 --epochs 3", "epochs has no effect on a closed-form head"),
        ("--method ncm --tasks 1 --set train.learning_rate=1", "train.learning_rate has no effect on a closed-form"),
        ("--method sgd --tasks 1 --set train.schedule=fixed train.patience=2", "no effect with train.schedule=fixed"),
        ("--method sgd --tasks 1 --class-order natural", "--class-order has no effect on permuted_digits"),
    ],
)
def test_a_setting_with_no_effect_is_refused(cli, flags, message):
    status, _, errors = cli(*flags.split())
    assert status == 2 and message in errors and not Path("runs").exists()


def test_it_is_accepted_if_any_method_reads_it_or_a_run_began_with_it(cli):
    assert cli("--method", "ncm", "sgd", "--tasks", "1", "--epochs", "3", "--dry-run")[0] == 0
    cl_jax.run("ncm", tasks=1, epochs=3, out="run")
    assert cli("--method", "ncm", "--tasks", "1", "--epochs", "3", "--out", "run")[0] == 0
