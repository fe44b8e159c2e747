"""What a run or a classifier makes of a source, seen from outside."""

import contextlib
import io

import numpy as np

import cl_jax

TINY = {"epochs": 1, "reference": "none", "model.kind": "mlp", "model.widths": [4]}


def description(data, **settings):
    """Return what a dry run prints. Bad input raises an `InputError`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cl_jax.run("sgd", data=data, out="unused", dry_run=True, settings=TINY | settings)
    return output.getvalue()


def tiny_run(data, out="run", **settings):
    return cl_jax.run("sgd", data=data, out=out, settings=TINY | settings)


def kept(out="run"):
    """Return the validation and the test inputs of a run's first source, as its network got them."""
    with np.load(f"{out}/kept/source-0.npz") as file:
        return file["x_train"], file["x_test"]


def assert_same_examples(cli, first, second, *options):
    """A classifier forgets only examples that it has learned, value for value."""
    status, _, errors = cli("learn", "same", first, "--head", "ncm", *options)
    assert status == 0, errors
    status, output, errors = cli("forget", "same", second)
    assert status == 0 and "holds 0 example(s)" in output, output + errors
