"""Telling a language model's folder from the others, without importing JAX."""

from pathlib import Path

from cl_jax.files import is_present

LANGUAGE_MANIFEST = "language.json"


def is_language_run(folder: Path) -> bool:
    return is_present(folder / LANGUAGE_MANIFEST)
