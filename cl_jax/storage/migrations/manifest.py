"""An experiment's manifest: the steps from each released format of `run.json`, and what an old run must keep doing."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from cl_jax.storage.files import Content, reading
from cl_jax.storage.migrations import experiment
from cl_jax.storage.migrations.experiment import current_input_spec

# Up to format 4, `learn` made its draft count by giving it this name. A kill may have left one whose files must move.
COMMITTED_DRAFT = ".learned"
FIRST_STEPS = "first steps"


def _add_settings(manifest: Content, path: Path) -> Content:
    file = path.with_name("settings.toml")
    with reading(file):
        text = file.read_text("utf-8-sig")
    return manifest | {"settings": text, "measured": {}}


def _add_what_was_implied(manifest: Content, path: Path) -> Content:
    """Add what the run did without saying so. No source is exact, since today's readers may round in another way.

    Where a run did not record which settings were given, all of them stand in for the defaults.
    """
    return manifest | {
        "given": manifest.get("given", {}),
        "sources": [source | {"exact": False} for source in manifest["sources"]],
        "preprocessing": current_input_spec(manifest["preprocessing"], path.parent),
        "implied": experiment.GENERAL | experiment.OF_METHODS,
        "sweep_order": experiment.SWEEP_ORDER.split(),
    }


def _add_settings_of_format_4(manifest: Content, path: Path) -> Content:
    return manifest | {"implied": manifest.get("implied", {}) | experiment.SINCE_FORMAT_4}


STEPS = (_add_settings, _add_what_was_implied, _add_settings_of_format_4)


def unwritten_settings(manifest: Content) -> Content:
    """Return the values that a run has for the settings that did not exist when it began."""
    return manifest.get("implied", {})


def in_sweep_order(manifest: Content, choices: Content, general: Collection[str]) -> Content:
    """Return a method's settings in the order by which the run has numbered its candidates: the `general` first."""
    sections = manifest.get("sweep_order", [])

    def place(key: str) -> int:
        if key in general:
            return -1
        section = key.partition(".")[0]
        return sections.index(section) if section in sections else len(sections)

    return {key: choices[key] for key in sorted(choices, key=place)}


def carried_over(stored: Content, new: Content) -> Content:
    """Return a run's new manifest, with the marks that a migration has left on the stored one."""
    sources = [source | {"exact": True} for source in new["sources"]]
    for source, stored_source in zip(sources, stored.get("sources", []), strict=False):
        source["exact"] = stored_source["exact"]
    return new | {"sources": sources, "sweep_order": stored.get("sweep_order", [])}


def lacks_sizes(manifest: Content) -> bool:
    """Return whether a stored run has no sizes of the user's model, as in format 1."""
    return bool(manifest) and not manifest["measured"]


def optimizer_as_described(manifest: Content, optimizer: Any) -> dict[str, str]:
    """Describe the user's optimiser by its steps on a toy problem, if the run has that in place of a fingerprint."""
    if optimizer is None or not manifest["custom"].get("optimizer", "").startswith(FIRST_STEPS):
        return {}
    import jax

    from cl_jax.core.values import Learner

    params: Any = Learner({"body": jax.numpy.ones((1, 1))})
    with suppress(Exception):  # Another optimiser may need the real parameters, or the loss.
        state = optimizer.init(params)
        steps = []
        for gradient in (0.5, -2.0, 30.0):
            gradients = Learner({"body": gradient * params.shared["body"]})
            updates, state = optimizer.update(gradients, state, params)
            steps.append(f"{updates.shared['body'].item():.3g}")
        return {"optimizer": f"{FIRST_STEPS} {' '.join(steps)}"}
    return {}
