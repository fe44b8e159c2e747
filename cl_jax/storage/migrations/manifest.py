"""The steps from each released format of `run.json` to the next."""

from pathlib import Path

from cl_jax.files import Content
from cl_jax.storage.migrations.input_spec import current_input_spec


def _add_settings(manifest: Content, path: Path) -> Content:
    settings = path.with_name("settings.toml").read_text("utf-8-sig")
    return manifest | {"settings": settings, "predates": [], "measured": {}}


def _mark_sources(manifest: Content, path: Path) -> Content:
    """Today's readers cannot promise the fingerprints that the earlier ones gave."""
    sources = [source | {"exact": False} for source in manifest["sources"]]
    return manifest | {"sources": sources, "preprocessing": current_input_spec(manifest["preprocessing"], path.parent)}


STEPS = (_add_settings, _mark_sources)
