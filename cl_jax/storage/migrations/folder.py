"""Earlier releases gave each product a manifest of its own. These are read as the one that all three now share."""

from pathlib import Path

from cl_jax.errors import InputError
from cl_jax.storage.files import Content, is_present, read_json
from cl_jax.storage.migrations import language, manifest

# A classifier that took over an experiment's sums has both files, so its own comes first.
OLD_MANIFESTS = {"classifier": "classifier.json", "language": "language.json", "experiment": "run.json"}


def read_old_manifest(folder: Path) -> Content | None:
    """Return the folder's product, facts and history, or None if no earlier release stored it."""
    for product, name in OLD_MANIFESTS.items():
        path = folder / name
        if not is_present(path):
            continue
        if product == "classifier":
            history = read_json(path).get("history")
            if not history:
                raise InputError(f"{path} is damaged, or is not a cl_jax file")
            return {"product": product, "facts": {}, "history": history}
        facts = read_json(path, language.STEPS if product == "language" else manifest.STEPS)
        facts = {key: value for key, value in facts.items() if key not in ("format", "checksum")}
        return {"product": product, "facts": facts, "history": []}
    return None


def remove_old_manifest(folder: Path, product: str) -> None:
    """Remove the file that today's manifest has replaced, so that no earlier release goes on from it."""
    (folder / OLD_MANIFESTS[product]).unlink(missing_ok=True)
