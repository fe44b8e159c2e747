"""Telling a language model's folder from the others, without importing JAX."""

import os
from pathlib import Path

LANGUAGE_MANIFEST = "language.json"


def is_language_run(folder: Path) -> bool:
    return os.path.isfile(folder / LANGUAGE_MANIFEST)  # noqa: PTH113  Path.is_file would raise for a name that is too long.
