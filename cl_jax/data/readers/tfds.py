"""Image classification sets from tensorflow-datasets, an optional extra."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cl_jax.data.readers.images import Size, resize
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import gathered


def read_tfds(
    name: str, data_dir: str, choose_size: Callable[[Iterable[tuple[int, ...]]], Size], limits: Limits
) -> dict[str, Any]:
    """Return `x_train` and `y_train`, and `x_test` and `y_test` if the set has a labelled test or validation split."""
    title = f"tfds:{name}"
    builder = _prepared_builder(name, data_dir)
    info = builder.info
    supervised_image, supervised_label = (info.supervised_keys or (None, None))[:2]
    image_key = _feature_key(title, info, "Image", preferred=(supervised_image, "image"))
    label_key = _feature_key(title, info, "ClassLabel", preferred=(supervised_label, "label"))
    if "train" not in info.splits:
        raise InputError(f"{title} has no train split, only: {', '.join(info.splits)}")
    examples = partial(_examples, title, builder)

    splits = {"train": "train"}
    for split in ("test", "validation"):
        # Some sets withhold their test labels, and mark them -1.
        if split in info.splits and next(examples(split))[label_key] >= 0:
            splits["test"] = split
            break

    size = choose_size(example[image_key].shape[:2] for example in examples("train"))
    shape = (*size, info.features[image_key].shape[-1] or 3)
    count = sum(info.splits[split].num_examples for split in splits.values())
    on_disk = limits.stays_on_disk(title, count, count * math.prod(shape))
    classes = np.array(info.features[label_key].names)

    def read(split: str) -> tuple[Any, np.ndarray]:
        labels = np.empty(info.splits[split].num_examples, int)

        def parts() -> Iterator[np.ndarray]:
            for row, example in enumerate(examples(split)):
                labels[row] = example[label_key]
                image = example[image_key]
                if image.dtype == np.uint16:
                    image = (image >> 8).astype(np.uint8)
                yield np.broadcast_to(resize(image, size), (1, *shape)).astype(np.uint8)

        images = gathered(title, parts, len(labels), on_disk)
        if labels.min() < 0:
            raise InputError(f"{title}: some examples of the {split} split have no label")
        return images, classes[labels]

    arrays = {}
    for role, split in splits.items():
        arrays[f"x_{role}"], arrays[f"y_{role}"] = read(split)
    return arrays


def _prepared_builder(name: str, data_dir: str) -> Any:
    """Return the set's builder, after downloading and preparing the set if that has not been done."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(
            f"tfds:{name} needs {error.name}: install cl_jax with its extra, pip install '.[tfds]'"
        ) from error
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")  # Otherwise TensorFlow would take the memory that JAX needs.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Otherwise it asks Google Cloud Storage even about local data.
    try:
        builder = tfds.builder(name, data_dir=data_dir or None)
        if not builder.is_prepared():
            builder.download_and_prepare()
    except Exception as error:  # Each builder fails in its own way.
        raise InputError(f"cannot load tfds:{name}: {_first_line(error)}") from error
    return builder


def _examples(title: str, builder: Any, split: str) -> Iterator[dict[str, Any]]:
    import tensorflow_datasets as tfds

    try:
        if builder.info.file_format.value == "array_record":
            yield from builder.as_data_source(split=split)
        else:
            uncached = tfds.ReadConfig(try_autocache=False)
            yield from builder.as_dataset(split=split, shuffle_files=False, read_config=uncached).as_numpy_iterator()
    except Exception as error:  # Each file format fails in its own way.
        raise InputError(
            f"{title}: cannot read the {split} split in {builder.data_dir}: {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _feature_key(title: str, info: Any, kind: str, preferred: tuple[str | None, ...]) -> str:
    """Return the first of the `preferred` features that is of this `kind`, or else the only one that is."""
    found = [key for key, feature in info.features.items() if type(feature).__name__ == kind]
    for key in preferred:
        if key in found:
            return str(key)
    if len(found) != 1:
        raise InputError(f"{title} is not an image classification set: it has no single {kind} feature")
    return str(found[0])
