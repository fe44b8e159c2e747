"""Image classification sets from tensorflow-datasets, an optional extra."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cl_jax.data.readers.arrays import KEYS
from cl_jax.data.readers.images import Size, resize
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import gathered


def read_tfds(
    name: str, data_dir: str, choose_size: Callable[[Iterable[tuple[int, ...]]], Size], limits: Limits
) -> dict[str, Any]:
    label = f"tfds:{name}"
    builder = _prepared_builder(name, data_dir)
    image_key, label_key = _supervised_keys(label, builder.info)
    classes, sizes = np.array(builder.info.features[label_key].names), builder.info.splits
    if "train" not in sizes:
        raise InputError(f"{label} has no train split, only: {', '.join(sizes)}")

    examples = partial(_examples, label, builder)

    # Some sets withhold their test labels, and mark them -1.
    tests = (s for s in ("test", "validation") if s in sizes and next(examples(s))[label_key] >= 0)
    splits = ["train", *list(tests)[:1]]
    size = choose_size(example[image_key].shape[:2] for example in examples("train"))
    shape = (*size, builder.info.features[image_key].shape[-1] or 3)
    count = sum(sizes[split].num_examples for split in splits)
    on_disk = limits.stays_on_disk(label, count, count * int(np.prod(shape)))

    def read(split: str) -> tuple[Any, np.ndarray]:
        labels = np.empty(sizes[split].num_examples, int)

        def parts() -> Iterator[np.ndarray]:
            for row, example in enumerate(examples(split)):
                image, labels[row] = example[image_key], example[label_key]
                image = resize((image >> 8).astype(np.uint8) if image.dtype == np.uint16 else image, size)
                yield np.broadcast_to(image, (1, *shape)).astype(np.uint8)

        images = gathered(label, parts, len(labels), on_disk)
        if labels.min() < 0:
            raise InputError(f"{label}: some examples of the {split} split have no label")
        return images, classes[labels]

    return dict(zip(KEYS, (part for split in splits for part in read(split)), strict=False))


def _prepared_builder(name: str, data_dir: str) -> Any:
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
        raise InputError(f"cannot load tfds:{name}: {_gist(error)}") from error
    return builder


def _examples(label: str, builder: Any, split: str) -> Iterator[dict[str, Any]]:
    import tensorflow_datasets as tfds

    try:
        if builder.info.file_format.value == "array_record":
            yield from builder.as_data_source(split=split)
        else:
            uncached = tfds.ReadConfig(try_autocache=False)
            yield from builder.as_dataset(split=split, shuffle_files=False, read_config=uncached).as_numpy_iterator()
    except Exception as error:  # Each file format fails in its own way.
        raise InputError(f"{label}: cannot read the {split} split in {builder.data_dir}: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _supervised_keys(label: str, info: Any) -> tuple[str, str]:
    keys = []
    for position, (kind, usual) in enumerate((("Image", "image"), ("ClassLabel", "label"))):
        found = [key for key in info.features.keys() if type(info.features[key]).__name__ == kind]  # noqa: SIM118
        preferred = [key for key in ((info.supervised_keys or (None, None))[position], usual) if key in found]
        if not preferred and len(found) != 1:
            raise InputError(f"{label} is not an image classification set: it has no single {kind} feature")
        keys.append(str((preferred or found)[0]))
    return keys[0], keys[1]
