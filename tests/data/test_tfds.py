"""In their own processes, which keeps TensorFlow out of the others."""

from importlib.util import find_spec

import pytest

from tests.helpers import COMMAND, QUICK, python, results_in

PREPARE = """
import numpy as np, tensorflow_datasets as tfds
from tests.helpers import digit_arrays
tfds.core.utils.gcs_utils._is_gcs_disabled = True
arrays = digit_arrays()
arrays |= {key: np.pad(arrays[key], ((0, 0), (10, 10), (10, 10))) for key in ("x_train", "x_test")}
np.savez("digits.npz", **arrays)

class Mnist(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("3.0.1")

    def _info(self):
        image, label = tfds.features.Image(shape=(28, 28, 1)), tfds.features.ClassLabel(num_classes=10)
        features = tfds.features.FeaturesDict({"image": image, "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, manager):
        return {split: self._generate_examples(split) for split in ("train", "test")}

    def _generate_examples(self, split):
        for row, (image, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"])):
            yield row, {"image": image[..., None], "label": label}

for file_format in ("tfrecord", "array_record"):
    Mnist(data_dir=file_format, file_format=file_format).download_and_prepare()
"""
RUN = """
import pathlib, sys
from cl_jax.cli.main import execute
for source in (["--data", "digits.npz"], ["--data", "tfds:mnist", "--data-dir", "tfrecord"],
               ["--data", "tfds:mnist", "--set", "data.resident_gb=0", "--data-dir", "array_record"],
               ["--benchmark", "split_mnist", "--data-dir", "tfrecord", "--set", "data.reader=tfds"]):
    assert execute([*sys.argv[1:], *source, "--out", source[-1] + "-run"]) == 0
    assert ("tensorflow" in sys.modules) == (source[1] != "digits.npz")
assert execute(["--data", "tfds:no_such_set", "--data-dir", "tfrecord"]) == 2
(shard,) = pathlib.Path("tfrecord").rglob("*train.tfrecord*")
shard.write_bytes(shard.read_bytes()[:5000])
assert execute(["--data", "tfds:mnist", "--data-dir", "tfrecord"]) == 2
"""


@pytest.mark.skipif(not find_spec("tensorflow_datasets"), reason="needs the tfds extra")
@pytest.mark.slow
def test_a_prepared_set_gives_what_its_arrays_give():
    """The bundled digits, padded to MNIST's size and prepared under its name."""
    job = ["--method", "sgd", "--tasks", "2", *QUICK, "model.kind=mlp"]
    for finished in (python("-c", PREPARE), python("-c", RUN, *job)):
        assert finished.returncode == 0, finished.stderr
    assert "cannot read the train split" in finished.stderr
    digests = {
        results_in(f"{name}-run")["runs"][0]["params_sha256"] for name in ("digits.npz", "tfrecord", "array_record")
    }
    assert len(digests) == 1
    assert results_in("data.reader=tfds-run")["runs"][0]["tasks"][1]["classes"] == ["2", "3"]


@pytest.mark.slow
def test_without_the_extra_the_message_says_what_to_install():
    hidden = f"import runpy, sys; sys.modules['tensorflow'] = None; runpy.run_path({COMMAND[1]!r}, run_name='__main__')"
    finished = python("-c", hidden, "--data", "tfds:mnist")
    assert finished.returncode == 2 and ".[tfds]" in finished.stderr
