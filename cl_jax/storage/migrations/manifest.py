"""The steps from each released format of `run.json` to the next."""

from pathlib import Path

from cl_jax.storage.files import Content, reading
from cl_jax.storage.migrations import settings
from cl_jax.storage.migrations.input_spec import current_input_spec


def _add_settings(manifest: Content, path: Path) -> Content:
    file = path.with_name("settings.toml")
    with reading(file):
        text = file.read_text("utf-8-sig")
    return manifest | {"settings": text, "measured": {}}


def _add_what_was_implied(manifest: Content, path: Path) -> Content:
    """Today's readers cannot promise the fingerprints that the earlier ones gave, so no source is exact.

    Where a run did not record which settings were given, all of them stand in for the defaults.
    """
    return (
        {"given": {}}
        | manifest
        | {
            "sources": [source | {"exact": False} for source in manifest["sources"]],
            "preprocessing": current_input_spec(manifest["preprocessing"], path.parent),
            "implied": settings.GENERAL | settings.OF_METHODS,
            "sweep_order": settings.SWEEP_ORDER.split(),
        }
    )


def _add_settings_of_format_4(manifest: Content, path: Path) -> Content:
    return manifest | {"implied": manifest.get("implied", {}) | settings.SINCE_FORMAT_4}


STEPS = (_add_settings, _add_what_was_implied, _add_settings_of_format_4)
