"""A run's folder: what it holds, and whether a request continues that."""

import hashlib
import itertools
import logging
import re
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Curriculum
from cl_jax.errors import InputError
from cl_jax.files import read_json, replacing, write_json
from cl_jax.settings.general import EXECUTION
from cl_jax.settings.methods import parts_of
from cl_jax.settings.request import ALL, BEFORE, Choices, Request, parse_settings
from cl_jax.settings.resolve import tuned_settings
from cl_jax.settings.setting import Settings
from cl_jax.settings.writing import plain, settings_toml, typed
from cl_jax.storage.checkpoints import check_place
from cl_jax.storage.migrations import manifest as migrations
from cl_jax.storage.versions import is_classifier

SETTINGS, MANIFEST = "settings.toml", "run.json"
# These may change as long as the earlier tasks stay the same, which their fingerprints tell.
JUDGED_BY_CONTENT = {"tasks", "task_order", "data", "data.reader", "data.max_gb", "data.resident_gb", "encoding"}

log = logging.getLogger("cl_jax")


class RunFolder:
    def __init__(self, path: Path, request: Request | None = None) -> None:
        """The `request` tells the settings of the user's own code."""
        self.path, self.request = path, request
        check_place(path)
        try:
            if any(part.is_file() for part in (path, *path.parents)):
                raise InputError(f"--out {path} is a file, or lies inside one")
            with suppress(FileNotFoundError):
                path.stat()  # since Python 3.14, `is_file` hides such errors as a name that is too long
        except OSError as error:
            raise InputError(f"cannot use --out {path}: {error.strerror}") from error
        self.manifest = read_json(path / MANIFEST, migrations.STEPS) if (path / MANIFEST).exists() else {}
        known = ALL | {k: s for m in request.methods for k, s in request.own_settings(m).items()} if request else ALL
        self.stored = parse_settings(self.manifest["settings"], path / SETTINGS, known) if self.manifest else None
        if is_classifier(path):
            raise InputError(f"{path} holds a classifier, and this is another experiment: give another --out")
        if not self.manifest and any((path / name).exists() for name in ("results.json", "checkpoints")):
            raise InputError(f"{path} holds results or checkpoints, but no {MANIFEST}: give another --out")

    @property
    def spec(self) -> InputSpec | None:
        return InputSpec.from_stored(self.manifest["preprocessing"]) if self.manifest else None

    @property
    def earlier_defaults(self) -> Settings:
        """For the settings that are newer than the run: what it did without them."""
        if not self.stored:
            return {}
        known = {key for method in self.stored.methods for key in self.stored.choices(method)}
        return {key: value for key, value in BEFORE.items() if key not in known or key in self.manifest["predates"]}

    def defaults_of(self, method: str) -> Settings:
        """Those that the method began with, which a later release may have changed."""
        stored = self.stored
        name = stored and next((name for name in stored.methods if parts_of(name) == parts_of(method)), None)
        if not (stored and name):
            return self.earlier_defaults
        began = stored.choices(name)
        if "given" in self.manifest:
            keys = began.keys() - self.manifest["given"].get(name, began)
        else:  # until it was recorded, only the tuned defaults changed
            keys = set(tuned_settings(stored.get("benchmark"), stored.get("scenario"), parts_of(name)))
        return self.earlier_defaults | {key: began[key][0] for key in keys if len(began.get(key, ())) == 1}

    def check_settings(self, choices: dict[str, Choices], custom: dict[str, str]) -> None:
        if not self.stored:
            return
        differences = {}
        if [parts_of(method) for method in self.stored.methods] != [parts_of(method) for method in choices]:
            differences["method"] = (" ".join(self.stored.methods), " ".join(choices))
        for method, stored_method in zip(choices, self.stored.methods, strict=False):
            old, new = self.earlier_defaults | plain(self.stored.choices(stored_method)), plain(choices[method])
            old["benchmark"], new["benchmark"] = (side.get("benchmark", "own data") for side in (old, new))
            changed = [key for key in new if key not in JUDGED_BY_CONTENT and old.get(key, new[key]) != new[key]]
            differences |= {key: (typed(old[key]), typed(new[key])) for key in changed}
        for key in self.manifest["custom"] | custom:
            if (sides := (self.manifest["custom"].get(key, "built in"), custom.get(key, "built in")))[0] != sides[1]:
                differences[key] = sides
        if differences:
            listed = "; ".join(f"{key} was {old}, now {new}" for key, (old, new) in differences.items())
            raise InputError(
                f"{self.path} holds a run with other settings: {listed}. "
                f"Give another --out, or continue it with --config {self.path / SETTINGS}"
            )

    def check_measured(self, measured: dict[str, list[float]]) -> None:
        for key, old in self.manifest.get("measured", {}).items():
            if len(new := measured.get(key, old)) != len(old) or not np.allclose(
                new, old, 1e-3 * (type(old[0]) is float), 0
            ):
                raise InputError(f"{self.path} holds a run with other settings: {key} differ. Give another --out")

    def check_sources(self, corpus: Corpus) -> None:
        stored = self.manifest.get("sources", [])
        for source, fingerprint, old in zip(corpus.sources, corpus.fingerprints, stored, strict=False):
            if fingerprint != old["fingerprint"]:
                was = "has changed since" if source.name == old["name"] else f"differs from {old['name']}, on which"
                advice = ", or move it away to go on with what the run kept of it" * (self.path / "kept").exists()
                raise InputError(
                    f"the content of {source.name} {was} the run in {self.path} began: give another --out{advice}"
                )

    def check_tasks(self, curricula: dict[int, Curriculum]) -> None:
        if not self.manifest:
            return
        for seed, curriculum in curricula.items():
            old, new = self.manifest["tasks"][str(seed)], [task.fingerprint for task in curriculum.tasks]
            if len(new) < len(old):
                raise InputError(f"{self.path} holds a run of {len(old)} tasks, not {len(new)}: give another --out")
            if new[: len(old)] != old:
                raise InputError(
                    f"with these --tasks, --task-order and --data, the {len(old)} task(s) in {self.path} would change. "
                    "Only later ones can be added, and none to a stream: give another --out"
                )

    def record(
        self,
        choices: dict[str, Choices],
        custom: dict[str, str],
        measured: dict[str, list[float]],
        corpus: Corpus,
        curricula: dict[int, Curriculum],
    ) -> None:
        """The manifest decides. The settings file is a copy of its settings, for `--config`."""
        exact = itertools.chain((entry["exact"] for entry in self.manifest.get("sources", [])), itertools.repeat(True))
        sources = zip((source.name for source in corpus.sources), corpus.fingerprints, exact, strict=False)
        manifest: dict[str, Any] = {
            "settings": settings_toml(choices),
            "predates": list(self.earlier_defaults),
            "custom": custom,
            "measured": measured,
            "preprocessing": corpus.spec.to_stored(),
            "sources": [dict(zip(("name", "fingerprint", "exact"), own, strict=True)) for own in sources],
            "tasks": {str(seed): [task.fingerprint for task in plan.tasks] for seed, plan in curricula.items()},
        }
        if "given" in self.manifest:
            manifest["given"] = self.manifest["given"]
        elif self.request and not self.manifest:
            manifest["given"] = {method: sorted(self.request.choices(method)) for method in choices}
        if changed := any(self.manifest.get(key) != manifest[key] for key in ("sources", "tasks")):
            write_json(self.path / MANIFEST, manifest, migrations.STEPS)
        text, copy = (manifest if changed else self.manifest)["settings"], self.path / SETTINGS
        if not copy.exists() or copy.read_text("utf-8-sig", "replace") != text:
            if not changed:
                log.warning(f"{copy} was changed or damaged: writing it again from {MANIFEST}")
            with replacing(copy) as file:
                file.write(text.encode())


def default_path(request: Request, common: Settings) -> Path:
    """Named from all that may not change, so that a command with more tasks finds the run that it continues."""
    sources, tasks = common.get("data", ()), common["tasks"]
    choices = [request.choices(method) for method in request.methods]
    fixed: list[Any] = [
        sorted(item for item in own.items() if item[0] not in {*common, *EXECUTION, "method"}) for own in choices
    ]
    # A setting that a later release added counts only if it is used, so that the same command finds the same folder.
    ignored = JUDGED_BY_CONTENT | {key for key in BEFORE.keys() & common.keys() if common[key] == ALL[key].default}
    fixed += [[(key, value) for key, value in common.items() if key not in ignored], common["task_order"]]
    if sources:
        fixed += [
            str(PurePath(sources[0])),
            tasks if len(sources) == 1 and not (common["data.classes_per_task"] or common["task_sizes"]) else 1,
        ]
    words = [*request.methods[:3], PurePath(sources[0]).stem if sources else common["benchmark"]]
    digest = hashlib.sha256(repr((request.methods, fixed)).encode()).hexdigest()[:8]
    path = Path("runs") / re.sub(r"[^\w+-]", "_", "-".join([*words, digest]))
    stored = None if is_classifier(path) else RunFolder(path).stored
    return path.with_name(f"{path.name}-{tasks}-tasks") if stored and stored.get("tasks") > tasks else path
