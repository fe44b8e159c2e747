"""An experiment's folder: its name, what its manifest holds, and whether a request continues the run in it."""

import hashlib
import itertools
import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from cl_jax.config.parsing import Choices, can_sweep, describe_changes, first_values, parse_choices, plain
from cl_jax.config.schema import GENERAL, LAUNCH, Config, settings_that
from cl_jax.config.setting import Settings
from cl_jax.config.settings_file import SETTINGS_FILE, parse_tables, settings_toml
from cl_jax.core.fingerprints import was_edited
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Curriculum
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.request import KNOWN, Request, request_from_tables
from cl_jax.experiment.results import FIGURE, RESULTS
from cl_jax.experiment.user_code import UserCode
from cl_jax.methods.names import parts_of
from cl_jax.storage.checkpoints import Checkpoints, check_place
from cl_jax.storage.files import Content, is_present, listed, make_folder, rename, replacing
from cl_jax.storage.folder import MANIFEST, Changed, open_folder
from cl_jax.storage.migrations import manifest as migrations

DRAFT_PREFIX = ".learning"
LOCK_PATIENCE_SECONDS = 60
METHOD_FILES = ("checkpoints", "tensorboard", FIGURE, RESULTS)
# A folder's default name is a digest of settings, and these come first, in this order. Those with a star count only if
# they differ from their default, like any that is not listed, so that a new setting renames no old command's folder.
NAMED_BY = (
    "benchmark scenario *objective *model *backbone *label *text class_order *task_sizes *stream *augment seeds "
    "reference data.valid_share data.test_share data.split_seed data.classes_per_task data.train_per_task "
    "data.test_per_task *data.test_every data.image_size *data.kind *data.pixel_range *data.merge_names data.channels "
    "*backbone.crop *backbone.size *backbone.rank *backbone.precision *data.ignore *data.categorical *data.calibrate"
)

log = logging.getLogger("cl_jax")


class RunFolder:
    """An experiment's folder, which need not exist yet.

    Attributes:
        stored: all settings of the run in it, or None if it holds none.
    """

    def __init__(self, path: Path, request: Request | None = None) -> None:
        """Open the folder. Without a `request` that names the user's code, that code's settings are passed over."""
        check_place(path)
        self.path = path
        self.folder = open_folder(path)
        self.folder.check_can_hold("experiment")
        self.stored = self._read_settings(request) if self.manifest else None

    @property
    def manifest(self) -> Content:
        return self.folder.facts

    @property
    def spec(self) -> InputSpec | None:
        return InputSpec.from_stored(self.manifest["preprocessing"]) if self.manifest else None

    @property
    def first_method(self) -> str:
        """The method with which the run began, if it began with only one."""
        if self.stored and len(self.stored.methods) == 1:
            return self.stored.methods[0]
        return self.manifest.get("first_method", "")

    def stored_name(self, method: str) -> str | None:
        """Return how the run spells a method, or None if it does not have it. So `ewc+xda` continues `ewc_xda`."""
        methods = self.stored.methods if self.stored else []
        return next((name for name in methods if parts_of(name) == parts_of(method)), None)

    def defaults_of(self, method: str) -> Settings:
        """Return the defaults with which the run began. A later release may have changed them.

        A method that is new to the run takes only the general ones, so that it can be compared with the others.
        """
        if not self.stored:
            return {}
        name = self.stored_name(method)
        source = name or self.stored.methods[0]
        given = self.manifest["given"].get(source, ())
        choices = self.stored.choices(source)
        defaults = first_values(
            {key: values for key, values in choices.items() if key not in given and len(values) == 1}
        )
        return defaults if name else {key: value for key, value in defaults.items() if key in GENERAL}

    def as_stored(self, choices_by_method: dict[str, Choices]) -> dict[str, Choices]:
        """Spell the methods, and order their settings, as the run did."""
        if not self.stored:
            return choices_by_method
        return {
            self.stored_name(method) or method: migrations.in_sweep_order(self.manifest, choices, GENERAL)
            for method, choices in choices_by_method.items()
        }

    def check_settings(self, choices_by_method: dict[str, Choices], user_code: UserCode) -> None:
        """Refuse other settings or objects than the run began with. Methods, seeds and swept values may be added."""
        if not self.stored:
            return
        changes = []
        if not set(self.stored.methods) <= set(map(self.stored_name, choices_by_method)):
            changes.append(f"method was {' '.join(self.stored.methods)}, now {' '.join(choices_by_method)}")
        for method, choices in choices_by_method.items():
            changes.append(self._describe_changes(method, choices))

        old_objects = self.manifest["custom"]
        new_objects = user_code.describe() | migrations.optimizer_as_described(self.manifest, user_code.optimizer)
        built_in = dict.fromkeys(old_objects | new_objects, "built in")
        changes.append(describe_changes(built_in | old_objects, built_in | new_objects))

        if described := "; ".join(dict.fromkeys(filter(None, changes))):
            raise InputError(
                f"{self.path} holds a run with other settings: {described}. "
                f"Give another --out, or continue it with --config {self.path / SETTINGS_FILE}. "
                "To add a method, a seed or a swept value, name the earlier ones too"
            )

    def grows(self, choices_by_method: dict[str, Choices]) -> bool:
        """Return whether these checked choices add a method, a seed or a swept value, or put them in another order."""
        if not self.stored:
            return False
        if list(choices_by_method) != self.stored.methods:
            return True
        stored = self.stored
        return any(
            describe_changes(_fixed(stored.choices(method)), _fixed(choices))
            for method, choices in choices_by_method.items()
        )

    def candidate_places(self, method: str, choices: Choices) -> list[str]:
        """Return the folder of each candidate's checkpoints. One that the run already has keeps its folder."""
        swept = {key: values for key, values in choices.items() if len(values) > 1}
        grid = list(itertools.product(*swept.values()))
        if not self.stored or not self.stored_name(method):
            return _numbered_places(len(grid))

        stored_choices = choices | self.stored.choices(method)
        stored_grid = list(itertools.product(*(stored_choices[key] for key in swept)))
        stored_places = self.manifest.get("places", {}).get(method) or _numbered_places(len(stored_grid))
        places = dict(zip(stored_grid, stored_places, strict=True))
        for values in grid:
            places.setdefault(values, f"candidate-{len(places)}")
        return [places[values] for values in grid]

    def check_sizes(self, sizes: dict[str, list[int]]) -> None:
        """Refuse a model or an optimiser of the user's whose arrays differ from the stored ones."""
        for name, old in self.manifest.get("measured", {}).items():
            if sizes.get(name, old) != old:
                raise InputError(f"{self.path} holds a run with other settings: {name} differ. Give another --out")

    def check_code(self, fingerprints: dict[str, str]) -> None:
        """Refuse code that was edited after it trained anything. Until then, a mistake in it may be mended."""
        stored = self.manifest.get("code", {})
        edited = [name for name in fingerprints if name in stored and was_edited(stored[name], fingerprints[name])]
        saved = itertools.chain(self.path.glob("**/checkpoints/**/seed-*/*"), self.path.glob("references/*"))
        if edited and any(saved):
            raise InputError(
                f"{self.path} holds a run with other code: {' and '.join(edited)} changed since it began. "
                "Give another --out, or undo the change"
            )

    def check_sources(self, corpus: Corpus) -> None:
        """Refuse a source whose content differs from what the run learned in its place."""
        stored = self.manifest.get("sources", [])
        for source, fingerprint, old in zip(corpus.sources, corpus.fingerprints, stored, strict=False):
            if fingerprint == old["fingerprint"]:
                continue
            change = "has changed since" if source.name == old["name"] else f"differs from {old['name']}, on which"
            advice = "give another --out"
            if (self.path / "kept").exists():
                advice += ", or move it away to go on with what the run kept of it"
            raise InputError(f"the content of {source.name} {change} the run in {self.path} began: {advice}")

    def check_tasks(self, curricula: dict[int, Curriculum]) -> None:
        """Refuse tasks that do not begin with all of the run's."""
        if not self.manifest:
            return
        for seed, new in _task_fingerprints(curricula).items():
            old = self.manifest["tasks"].get(seed, [])
            if len(new) < len(old):
                raise InputError(f"{self.path} holds a run of {len(old)} tasks, not {len(new)}: give another --out")
            if new[: len(old)] != old:
                raise InputError(
                    f"with these --tasks, --task-order and --data, the {len(old)} task(s) in {self.path} would change. "
                    "Only later ones can be added, and none to a stream: give another --out"
                )

    def next_manifest(
        self,
        request: Request,
        choices_by_method: dict[str, Choices],
        corpus: Corpus,
        curricula: dict[int, Curriculum],
        about_code: Content,
    ) -> Content:
        """Return what the manifest must hold once the request begins. `about_code` describes the user's code."""
        sources = [
            {"name": source.name, "fingerprint": fingerprint}
            for source, fingerprint in zip(corpus.sources, corpus.fingerprints, strict=True)
        ]
        new_methods = [method for method in choices_by_method if not self.stored_name(method)]
        given = {method: sorted(request.choices(method)) for method in new_methods}
        manifest = about_code | {
            "settings": settings_toml(choices_by_method),
            "given": self.manifest.get("given", {}) | given,
            "code": self.manifest.get("code", {}) | about_code["code"],
            "preprocessing": corpus.spec.to_stored(),
            "sources": sources,
            "tasks": _task_fingerprints(curricula),
        }
        if self.grows(choices_by_method) or "places" in self.manifest:
            manifest["first_method"] = self.first_method
            manifest["places"] = {
                method: self.candidate_places(method, choices) for method, choices in choices_by_method.items()
            }
        return migrations.carried_over(self.manifest, manifest)

    def record(self, manifest: Content) -> None:
        """Commit the manifest if it brings anything new, and copy its settings to a file for `--config`."""
        is_new = any(self.manifest.get(key, {}) != manifest[key] for key in ("sources", "tasks", "code"))
        if "places" in manifest and manifest["settings"] != self.manifest["settings"]:
            is_new = True
        if is_new:
            self.folder.commit("experiment", manifest)
        text = self.manifest["settings"]
        copy = self.path / SETTINGS_FILE
        if copy.exists() and copy.read_text("utf-8-sig", "replace") == text:
            return
        if not is_new:
            log.warning(f"{copy} was changed or damaged: writing it again from {MANIFEST}")
        with replacing(copy) as file:
            file.write(text.encode())

    def move_first_method(self, target: Path) -> None:
        """Move the first method's files to its subfolder, now that others have joined it. A later call completes it."""
        for name in METHOD_FILES:
            if is_present(self.path / name):
                make_folder(target)
                rename(self.path / name, target / name)

    def open_draft(self, num_sources: int, purpose: object) -> Path:
        """Return a copy of the run's first sources inside the folder, in which more can be learned.

        A draft that was begun for the same `purpose` is resumed. The copy's files are links, which cost nothing,
        since no stored file is ever changed in place. The caller holds the lock.
        """
        digest = hashlib.sha256(repr((self.manifest["sources"], purpose)).encode()).hexdigest()[:16]
        draft = self.path / f"{DRAFT_PREFIX}-{digest}"
        if is_present(draft):
            return draft
        self.discard_drafts()
        unfinished = self.path / DRAFT_PREFIX
        try:
            ignored = shutil.ignore_patterns(f"{DRAFT_PREFIX}*", ".lock*", "tensorboard")
            shutil.copytree(self.path, unfinished, ignore=ignored, copy_function=_link)
            _drop_later_sources(unfinished, num_sources)
            rename(unfinished, draft)
        except OSError as error:
            raise RunError(f"cannot write to {self.path}: {error.strerror or error}") from error
        return draft

    def commit_draft(self, draft: Path) -> None:
        """Make a draft count, by committing a manifest that names it, and then move its files into place."""
        try:
            self.folder.commit("experiment", open_folder(draft).facts | {"draft": draft.name})
            _move_into_place(draft)
        except OSError as error:
            advice = "Fix that, and run the same command"
            raise RunError(f"cannot write to {self.path}: {error.strerror}. {advice}") from error

    def discard_drafts(self) -> None:
        for draft in self.path.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(draft, ignore_errors=True)

    def _describe_changes(self, method: str, choices: Choices) -> str:
        """Say which settings differ from the run's, other than by added values."""
        assert self.stored
        name = self.stored_name(method)
        stored = self.stored.choices(name or self.stored.methods[0])
        if not name:
            stored = {key: values for key, values in stored.items() if not can_sweep(key)}
        extended = {key: values for key, values in stored.items() if _extends(key, choices.get(key, []), values)}
        return describe_changes(_fixed(stored), _fixed(choices | extended))

    def _read_settings(self, request: Request | None) -> Request:
        known = dict(KNOWN)
        if request:
            for method in request.methods:
                known |= request.declared_settings(method)
        path = self.path / SETTINGS_FILE
        written = request_from_tables(parse_tables(self.manifest["settings"], path), path, known)
        unwritten = parse_choices(migrations.unwritten_settings(self.manifest), known)
        return Request(unwritten | written.common, written.by_method)


def finish_commit(path: Path) -> None:
    """Move the files of a committed draft into place, if a kill has left that undone."""
    folder = open_folder(path)
    for draft in listed(path):
        if draft.name in (folder.facts.get("draft"), migrations.COMMITTED_DRAFT):
            with suppress(Changed), folder.changing(patience=LOCK_PATIENCE_SECONDS):
                _move_into_place(draft)


def default_path(request: Request, config: Config) -> Path:
    """Return the folder of a command with no `--out`.

    The name comes from all that may not change, so a command with more tasks finds the run that it continues.
    """
    sources = config.data.sources
    data_name = PurePath(sources[0]).stem if sources else config.benchmark
    digest = hashlib.sha256(repr((request.methods, _naming_values(request, config))).encode()).hexdigest()[:8]
    name = "-".join([*request.methods[:3], data_name, digest])
    path = Path("runs") / re.sub(r"[^\w+-]", "_", name)

    stored = None if open_folder(path).product == "classifier" else RunFolder(path).stored
    if stored and stored.config.tasks > config.tasks:  # A longer run cannot be cut short.
        return path.with_name(f"{path.name}-{config.tasks}-tasks")
    return path


def _naming_values(request: Request, config: Config) -> list[Any]:
    """Return the values whose digest names a folder. Any change here would rename the folders of old commands."""
    shared = config.shared()
    values: list[Any] = []
    for method in request.methods:
        given = request.choices(method)
        values.append([(key, given[key]) for key in sorted(given) if key not in shared and key not in LAUNCH])

    always_named = NAMED_BY.split()
    order = dict.fromkeys([*NAMED_BY.replace("*", "").split(), *shared])
    fixed = [key for key in order if key in shared and not GENERAL[key].may_change]
    values.append([(key, shared[key]) for key in fixed if key in always_named or shared[key] != GENERAL[key].default])
    values.append(config.task_order)

    if sources := config.data.sources:
        is_cut_evenly = len(sources) == 1 and not (config.data.classes_per_task or config.task_sizes)
        values.append(str(PurePath(sources[0])))
        values.append(config.tasks if is_cut_evenly else 1)
    return values


def _fixed(choices: Choices) -> Settings:
    """Return the settings that may not change. The others may, as long as the earlier tasks keep their fingerprints."""
    may_change = settings_that("may_change")
    fixed = {key: value for key, value in plain(choices).items() if key not in may_change}
    fixed.setdefault("benchmark", "own data")
    return fixed


def _extends(key: str, values: list[Any], stored_values: list[Any]) -> bool:
    """Return whether a setting still has all its stored values. The seeds are one value, which lists them."""
    if key == "seeds":
        return set(stored_values[0]) <= set(values[0])
    return set(stored_values) <= set(values)


def _numbered_places(num_candidates: int) -> list[str]:
    """Return the folders of a method's first candidates. A single one needs none."""
    return [f"candidate-{number}" for number in range(num_candidates)] if num_candidates > 1 else [""]


def _task_fingerprints(curricula: dict[int, Curriculum]) -> dict[str, list[str]]:
    return {str(seed): [task.fingerprint for task in curriculum.tasks] for seed, curriculum in curricula.items()}


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no links.
        shutil.copy2(source, target)


def _drop_later_sources(draft: Path, num_sources: int) -> None:
    """Leave out the sources that another command began and never finished."""
    folder = open_folder(draft)
    sources = folder.facts["sources"]
    if len(sources) == num_sources:
        return
    tasks = {seed: fingerprints[:num_sources] for seed, fingerprints in folder.facts["tasks"].items()}
    folder.commit("experiment", folder.facts | {"sources": sources[:num_sources], "tasks": tasks})
    for place in draft.glob("checkpoints/**/seed-*"):
        Checkpoints(place).keep_finished()
    for index in range(num_sources, len(sources)):
        (draft / "kept" / f"source-{index}.npz").unlink(missing_ok=True)


def _move_into_place(draft: Path) -> None:
    """Replace the folder's files with the draft's. After a kill at any point, calling it again completes the move."""
    for path in listed(draft):
        if path.name.startswith(".") or path.name == MANIFEST:
            continue
        target = draft.parent / path.name
        if path.is_dir() and is_present(target):
            rename(target, draft / f".old-{path.name}")
        rename(path, target)
    shutil.rmtree(draft, ignore_errors=True)
