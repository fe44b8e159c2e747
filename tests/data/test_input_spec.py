"""The input means one thing in training, testing and predicting."""

import csv
import io
import os
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from flax import linen as nn
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from tests.helpers import digit_arrays, results_in, snapshot

Y = np.arange(300) % 2
TINY = {"model.kind": "mlp", "model.widths": [16]}


def split(x, y=Y):
    return {"x_train": x[:200], "y_train": y[:200], "x_test": x[200:], "y_test": y[200:]}


def train(data, out="run", method="sgd", **options):
    options = {"epochs": 6, "reference": "none"} | ({} if "model" in options else TINY) | options
    return cl_jax.run(method, data=data, out=out, **options)["runs"][0]["accuracy"][-1]


def classes(predict, x, task=None):
    return np.array(predict.class_names(task if task is not None else -1))[predict(x, task).probabilities.argmax(-1)]


def command_classes(cli, run, x):
    np.save("inputs.npy", x)
    status, output, errors = cli("predict", run, "inputs.npy")
    assert status == 0, errors
    return np.array([row["class"] for row in csv.DictReader(io.StringIO(output))])


def per_class(values, shape):
    return np.array(values)[Y].reshape(-1, *[1] * len(shape))


def pixels():
    arrays = digit_arrays([3, 5, 8])
    return arrays | {key: arrays[key] * np.uint8(15) for key in ("x_train", "x_test")}


@pytest.mark.parametrize("shape", [(10, 3), (6, 6), (6, 6, 3)])
@pytest.mark.slow
def test_a_dim_class_is_not_taken_for_another_scale(cli, shape):
    data = split(np.random.default_rng(0).random((300, *shape)) * per_class([5, 0.9], shape))
    (reported,) = train(data)
    x = data["x_test"]
    y = data["y_test"].astype(str)
    assert (
        np.mean(classes(cl_jax.load("run"), x) == y) == np.mean(command_classes(cli, "run", x) == y) == reported > 0.95
    )


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.sampled_from([(36,), (12, 3), (6, 6), (6, 6, 1), (1, 6, 6)]),
    dtype=st.sampled_from(["u1", "u2", ">i4", "f2", "f4", "f8"]),
    tops=st.tuples(*[st.sampled_from([0.9, 1.0, 1.9, 5.0, 255.0, 4000.0])] * 2),
    low=st.sampled_from([0, 0, -0.5]),
    outliers=st.lists(
        st.tuples(st.integers(0, 300 * 36 - 1), st.sampled_from([0, 1.05, 2.5, 255, -3, 1e4])), max_size=3
    ),
)
@pytest.mark.slow
def test_predicting_gives_the_reported_accuracy(cli, shape, dtype, tops, low, outliers):
    x = np.random.default_rng(0).uniform(low, 1, (300, *shape)) * per_class(tops, shape)
    for position, value in outliers:
        x.flat[position] = value
    x = (x if "f" in dtype else x.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)
    data = split(x)
    out = tempfile.mkdtemp(dir=".")
    (reported,) = train(data, out, epochs=1)
    predict = cl_jax.load(out)
    x = data["x_test"]
    y = data["y_test"].astype(str)
    assert np.mean(classes(predict, x) == y) == reported == np.mean(command_classes(cli, out, x) == y)

    jitted = jax.jit(lambda predict, x: predict(x).probabilities)
    x = x.astype(x.dtype.newbyteorder("="))
    together = jitted(predict, x)
    assert_allclose(together, predict(x).probabilities, atol=1e-4)


@pytest.mark.parametrize("stray", [1.05, 2.5, 1e4, -7])
def test_one_stray_value_leaves_the_clean_result(stray):
    clean = pixels() | {key: pixels()[key] / 255 for key in ("x_train", "x_test")}
    spoiled = clean | {"x_train": clean["x_train"].copy()}
    spoiled["x_train"][7, 3, 3] = stray
    assert train(spoiled, "spoiled") == pytest.approx(train(clean, "clean"), abs=0.01)


@pytest.mark.parametrize("white", [1, 255])
def test_a_run_takes_pixels_in_both_ranges_and_a_stray_flips_neither(cli, white):
    data = pixels()
    train(data | {key: data[key] / (255 / white) for key in ("x_train", "x_test")})
    predict = cl_jax.load("run")
    x = data["x_test"]
    expected = classes(predict, x)
    assert np.mean(expected.astype(int) == data["y_test"]) > 0.85
    for stray in (1.016, 1.9):
        unit = x / 255
        unit[:, 4, 4] = stray
        same = np.concatenate([classes(predict, unit), command_classes(cli, "run", unit)])
        assert_array_equal(same, np.tile(classes(predict, 255 * unit), 2))


def test_the_range_is_that_of_the_source_and_no_image_has_a_vote(cli):
    data = pixels() | {key: pixels()[key].astype("f4") for key in ("x_train", "x_test")}
    train(data)
    predict = cl_jax.load("run")
    x = data["x_test"].copy()
    x[:3] /= 255
    black = predict(np.zeros((3, 8, 8), np.uint8)).probabilities
    assert_allclose(predict(x).probabilities[:3], black, atol=0.02)
    assert_allclose(jax.jit(predict)(x).probabilities[:3], black, atol=0.02)
    assert_array_equal(command_classes(cli, "run", x)[:3], classes(predict, np.zeros((3, 8, 8), np.uint8)))
    assert_allclose(predict(np.ones((3, 8, 8), "f4")).probabilities, black, atol=0.02)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_nearly_black_images_stay_black(dtype):
    data = split((np.random.default_rng(0).integers(2, size=(300, 6, 6)) * per_class([250, 1], (6, 6))).astype(dtype))
    (reported,) = train(data)
    for x in (data["x_test"], data["x_test"].astype("f4"), data["x_test"] / 255):
        assert np.mean(classes(cl_jax.load("run"), x).astype(int) == data["y_test"]) == reported > 0.95


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.OptimizedLSTMCell(8))(x)[:, -1]


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Conv(4, (3, 3))(x))


class Embedding(nn.Module):
    cast: bool

    @nn.compact
    def __call__(self, ids):
        return nn.Embed(50, 8)(ids.astype(jnp.int32) if self.cast else ids).sum(axis=1)


def test_a_users_model_gets_the_shape_that_was_given():
    x = np.random.default_rng(0).normal(size=(300, 8, 3))
    x[:, 4:6, 0] += 3 * per_class([1, -1], (2,))
    assert train(split(x), model=Recurrent(), **{"train.optimizer": "adam", "train.learning_rate": 0.03}) > [0.95]


def test_a_users_convolution_still_gets_its_channel_axis():
    assert train(pixels(), model=Convolutional()) > [0.8]
    assert results_in("run")["preprocessing"]["shape"] == [8, 8, 1]


@pytest.mark.parametrize("cast", [False, True])
def test_token_ids_reach_an_embedding_unchanged(cast):
    data = split(20 + 2 * np.random.default_rng(0).integers(10, size=(300, 6)) + Y[:, None])
    assert train([data, data], method="er", model=Embedding(cast), **{"train.learning_rate": 0.3}) == [1, 1]
    assert_array_equal(classes(cl_jax.load("run", model=Embedding(cast)), data["x_test"], 0).astype(int), Y[200:])


def test_series_keep_their_size():
    alternating = (-1) ** np.arange(128)[:, None] * per_class([0.3, -0.3], (128, 24))
    data = split(np.random.default_rng(0).normal(size=(300, 128, 24)) + alternating)
    results = cl_jax.run(data=data, out="run", epochs=2, reference="none")
    assert results["runs"][0]["average_accuracy"] == 1 and results["preprocessing"]["shape"] == [128, 24]
    with pytest.raises(cl_jax.InputError, match=r"shape \(64, 24\), but the run takes"):
        cl_jax.run(data=[data, split(np.ones((300, 64, 24)))], out="run", epochs=2, reference="none")


@pytest.mark.slow
def test_a_column_that_begins_to_vary_later_is_learned_from():
    noise = np.random.default_rng(0).normal(size=(300, 2))
    first, second = (
        split(np.column_stack(columns))
        for columns in ((noise[:, 0] + 8 * Y, np.zeros(300)), (noise[:, 0], 1e6 * Y + 1e4 * noise[:, 1]))
    )
    before = train([first], method="er", epochs=20), cl_jax.load("run")(first["x_test"]).probabilities
    assert before[0] == [1] and train([first, second], method="er", epochs=20) == [1, 1]
    assert_array_equal(classes(cl_jax.load("run"), second["x_test"], 1).astype(int), Y[200:])
    assert train([first, second], "direct", method="er", epochs=20) == [1, 1]
    assert results_in("run")["runs"] == results_in("direct")["runs"]


@pytest.mark.parametrize("dtype", ["i8", "f8"])
def test_unix_times_a_minute_apart_differ(cli, caplog, dtype):
    data = split(np.column_stack([1_700_000_000 + 60 * Y, np.arange(300) % 7]).astype(dtype))
    assert train(data) == [1]
    predict = cl_jax.load("run")
    x = data["x_test"]
    assert_array_equal(classes(predict, x).astype(int), Y[200:])
    assert_array_equal(command_classes(cli, "run", x).astype(int), Y[200:])
    cl_jax.serving.predictor.log.addHandler(caplog.handler)
    right = np.array_equal(jax.jit(predict)(x).probabilities.argmax(-1), predict(x).probabilities.argmax(-1))
    assert (right, "float32 is too coarse" in caplog.text) == (dtype == "i8", dtype == "f8")


def test_a_sparse_matrix_is_its_dense_array():
    dense = pixels() | {key: pixels()[key].reshape(-1, 64) for key in ("x_train", "x_test")}
    sparse = dense | {key: scipy.sparse.csr_matrix(dense[key]) for key in ("x_train", "x_test")}
    assert train(sparse, "sparse") == train(dense, "dense")
    predict = cl_jax.load("sparse")
    assert_array_equal(predict(sparse["x_test"]).probabilities, predict(dense["x_test"]).probabilities)
    assert predict.class_names(None) == predict.class_names()


def test_settings_override_what_would_be_settled():
    data = pixels()
    train(data, "series", **{"data.kind": "series"})
    train(data, "deep", **{"data.pixel_range": 4095})
    assert results_in("series")["preprocessing"]["shape"] == [8, 8]
    assert results_in("deep")["preprocessing"]["mean"] == pytest.approx([data["x_train"].mean() * 255 / 4095])


def test_a_dry_run_prints_what_a_run_prints_first_and_writes_nothing(cli):
    data = pixels()
    np.savez("data.npz", **data | {"x_test": data["x_test"] / 255})
    job = ["--data", "data.npz", "--epochs", "1", "--reference", "none"]
    status, understood, _ = cli(*job, "--dry-run")
    assert status == 0 and not snapshot(os.environ["CL_JAX_CACHE"])
    assert not Path("runs").exists()
    counts = [np.sum(data[key] == 5) for key in ("y_train", "y_test")]
    for fact in ("8×8×1", "pixels from 0 to 255", f"5 ({counts[0]}+{counts[1]})", "are read as 0 to 1"):
        assert fact in understood
    assert cli(*job)[2].startswith(understood)


@pytest.mark.parametrize("method", ["si_cos_axda", "pnn"])
@pytest.mark.slow
def test_a_loaded_run_exports_with_any_batch_size(method):
    data = pixels() | {key: pixels()[key].repeat(3, 1).repeat(3, 2) for key in ("x_train", "x_test")}
    cl_jax.run(method, data=data, out="run", epochs=1, reference="none", settings={"model.widths": [2, 2, 2, 8]})
    predict = cl_jax.load("run")
    shape = jax.export.symbolic_shape("batch, 24, 24")
    exported = jax.export.export(jax.jit(lambda x: predict(x).probabilities))(jax.ShapeDtypeStruct(shape, np.uint8))
    assert_allclose(exported.call(data["x_test"][:5]), predict(data["x_test"][:5]).probabilities, atol=1e-5)
