"""A run's folder: what it holds, and whether a request continues that."""

import hashlib
import itertools
import logging
import re
from pathlib import Path, PurePath
from typing import Any

from cl_jax.config.parsing import Choices, parse_choices, plain, typed
from cl_jax.config.schema import GENERAL, LAUNCH, Config
from cl_jax.config.setting import Settings
from cl_jax.core.fingerprints import was_edited
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Curriculum
from cl_jax.errors import InputError
from cl_jax.experiment.request import KNOWN, Request
from cl_jax.experiment.settings_file import parse_settings, settings_toml
from cl_jax.methods.names import parts_of
from cl_jax.storage.checkpoints import check_place
from cl_jax.storage.files import Content, replacing
from cl_jax.storage.folder import MANIFEST, open_folder

SETTINGS = "settings.toml"
# These may change as long as the earlier tasks stay the same, which their fingerprints tell.
JUDGED_BY_CONTENT = {"tasks", "task_order", "data", "data.reader", "data.max_gb", "data.resident_gb", "encoding"}
# A folder's default name comes from these, in this order. Those with a star count only if they differ from their
# default, like any that is not listed, so that a new setting does not rename the folder of an old command.
NAMED_BY = (
    "benchmark scenario *objective *model *backbone *label *text class_order *task_sizes *stream *augment seeds "
    "reference data.valid_share data.test_share data.split_seed data.classes_per_task data.train_per_task "
    "data.test_per_task *data.test_every data.image_size *data.kind *data.pixel_range *data.merge_names data.channels "
    "*backbone.crop *backbone.size *backbone.rank *backbone.precision *data.ignore *data.categorical *data.calibrate"
)

log = logging.getLogger("cl_jax")


class RunFolder:
    def __init__(self, path: Path, request: Request | None = None) -> None:
        """The `request` tells the settings of the user's own code."""
        self.path, self.request = path, request
        check_place(path)
        self.folder = open_folder(path)
        self.folder.check_can_hold("experiment")
        known = (
            {**KNOWN, **{k: s for m in request.methods for k, s in request.own_settings(m).items()}}
            if request
            else KNOWN
        )
        self.stored = None
        if self.manifest:
            written = parse_settings(self.manifest["settings"], path / SETTINGS, known)
            implied = parse_choices(self.manifest.get("implied", {}), known)
            self.stored = Request(implied | written.common, written.by_method)

    @property
    def manifest(self) -> Content:
        return self.folder.facts

    @property
    def spec(self) -> InputSpec | None:
        return InputSpec.from_stored(self.manifest["preprocessing"]) if self.manifest else None

    def defaults_of(self, method: str) -> Settings:
        """Return the defaults with which the run began. A later release may have changed them."""
        if not self.stored:
            return {}
        name = next(
            (name for name in self.stored.methods if parts_of(name) == parts_of(method)), self.stored.methods[0]
        )
        given = self.manifest["given"].get(name, ())
        return {key: own[0] for key, own in self.stored.choices(name).items() if key not in given and len(own) == 1}

    def in_stored_order(self, choices: Choices) -> Choices:
        """A sweep numbers its candidates by the order of its settings."""
        order = self.manifest.get("sweep_order", [])
        places = {key: -1 if key in GENERAL else _place(key.partition(".")[0], order) for key in choices}
        return dict(sorted(choices.items(), key=lambda item: places[item[0]]))

    def check_settings(self, choices: dict[str, Choices], custom: dict[str, str]) -> None:
        if not self.stored:
            return
        differences = {}
        if [parts_of(method) for method in self.stored.methods] != [parts_of(method) for method in choices]:
            differences["method"] = (" ".join(self.stored.methods), " ".join(choices))
        for method, stored_method in zip(choices, self.stored.methods, strict=False):
            old, new = plain(self.stored.choices(stored_method)), plain(choices[method])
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

    def check_measured(self, measured: dict[str, list[int]]) -> None:
        for key, old in self.manifest.get("measured", {}).items():
            if measured.get(key, old) != old:
                raise InputError(f"{self.path} holds a run with other settings: {key} differ. Give another --out")

    def check_code(self, code: dict[str, str]) -> None:
        """Refuse code that was edited after it trained anything. Until then, a mistake in it may be mended."""
        stored = self.manifest.get("code", {})
        edited = [name for name in code if name in stored and was_edited(stored[name], code[name])]
        saved = itertools.chain(self.path.glob("**/checkpoints/**/seed-*/*"), self.path.glob("references/*"))
        if edited and any(saved):
            raise InputError(
                f"{self.path} holds a run with other code: {' and '.join(edited)} changed since it began. "
                "Give another --out, or undo the change"
            )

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
        measured: dict[str, list[int]],
        code: dict[str, str],
        corpus: Corpus,
        curricula: dict[int, Curriculum],
    ) -> None:
        """The manifest decides. The settings file is a copy of its settings, for `--config`."""
        exact = itertools.chain((entry["exact"] for entry in self.manifest.get("sources", [])), itertools.repeat(True))
        sources = zip((source.name for source in corpus.sources), corpus.fingerprints, exact, strict=False)
        manifest: dict[str, Any] = {
            "settings": settings_toml(choices),
            "sweep_order": self.manifest.get("sweep_order", []),
            "custom": custom,
            "measured": measured,
            "code": self.manifest.get("code", {}) | code,
            "preprocessing": corpus.spec.to_stored(),
            "sources": [dict(zip(("name", "fingerprint", "exact"), own, strict=True)) for own in sources],
            "tasks": {str(seed): [task.fingerprint for task in plan.tasks] for seed, plan in curricula.items()},
        }
        if self.manifest:
            manifest["given"] = self.manifest["given"]
        elif self.request:
            manifest["given"] = {method: sorted(self.request.choices(method)) for method in choices}
        changed = any(self.manifest.get(key, {}) != manifest[key] for key in ("sources", "tasks", "code"))
        if changed:
            self.folder.commit("experiment", manifest)
        text, copy = self.manifest["settings"], self.path / SETTINGS
        if not copy.exists() or copy.read_text("utf-8-sig", "replace") != text:
            if not changed:
                log.warning(f"{copy} was changed or damaged: writing it again from {MANIFEST}")
            with replacing(copy) as file:
                file.write(text.encode())


def _place(name: str, order: list[str]) -> int:
    return order.index(name) if name in order else len(order)


def default_path(request: Request, config: Config) -> Path:
    """The name comes from all that may not change, so a command with more tasks finds the run that it continues."""
    sources, tasks, shared, listed = config.data.sources, config.tasks, config.shared(), NAMED_BY.split()
    fixed: list[Any] = [
        sorted(item for item in request.choices(method).items() if item[0] not in {*shared, *LAUNCH})
        for method in request.methods
    ]
    keys = [
        key for key in shared if key not in JUDGED_BY_CONTENT and (key in listed or shared[key] != GENERAL[key].default)
    ]
    keys.sort(key=lambda key: _place(key, NAMED_BY.replace("*", "").split()))
    fixed += [[(key, shared[key]) for key in keys], config.task_order]
    if sources:
        is_cut_evenly = len(sources) == 1 and not (config.data.classes_per_task or config.task_sizes)
        fixed += [str(PurePath(sources[0])), tasks if is_cut_evenly else 1]
    words = [*request.methods[:3], PurePath(sources[0]).stem if sources else config.benchmark]
    digest = hashlib.sha256(repr((request.methods, fixed)).encode()).hexdigest()[:8]
    path = Path("runs") / re.sub(r"[^\w+-]", "_", "-".join([*words, digest]))
    stored = None if open_folder(path).product == "classifier" else RunFolder(path).stored
    return path.with_name(f"{path.name}-{tasks}-tasks") if stored and stored.config.tasks > tasks else path
