"""The settings of a language model's run, and what one command asks of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_jax.config.code import imported, is_code
from cl_jax.config.parsing import (
    check_local,
    describe_changes,
    first_values,
    flatten,
    parse_choices,
    setting_key,
)
from cl_jax.config.schema import GENERAL, SEED, Precision, section_of
from cl_jax.config.setting import (
    AT_LEAST_ZERO,
    COUNT,
    POSITIVE,
    Section,
    Setting,
    Settings,
    column_names,
    declared_settings,
    setting,
    settings_by_key,
)
from cl_jax.config.settings_file import read_flat
from cl_jax.core.composition import Combination
from cl_jax.core.fingerprints import fingerprint
from cl_jax.core.strategy import Strategy
from cl_jax.data.readers.layouts import NamedColumns
from cl_jax.errors import InputError
from cl_jax.methods import language
from cl_jax.methods.names import METHOD_SETTINGS, Entry, entries_of, entry_of, method_name
from cl_jax.storage.folder import open_folder

METHODS = entries_of(language)
DEFAULT_METHOD = "routed+self_distill"
# `--task` takes these for the base model and for the merge of all adapters, so no task may have such a name.
BASE_TASK = "base"
MERGED_TASK = "merged"
RESERVED_TASKS = (BASE_TASK, MERGED_TASK)


class LanguageConfig(Section):
    """Everything but the method and the sources that decides a task's results."""

    name = ""

    backbone: str = setting("", "a causal language model: a Hugging Face id, or a folder")
    precision: Precision = setting("float32", "of its weights; bfloat16 halves their memory", key="backbone.precision")
    rank: int = setting(16, "the rank of the adapters", "[1, 256]", key="backbone.rank")
    layers: tuple[str, ...] = setting(
        (), "linear layers that get adapters, such as q_proj; by default all in the blocks", key="backbone.layers"
    )
    seeds: tuple[int, ...] = setting((0,), "the one seed", SEED)
    general_tokens: int = setting(
        4096, "the most tokens of --general that are scored", COUNT, key="data.general_tokens"
    )
    answers_per_task: int = setting(
        32,
        "examples of free text that are answered for ROUGE-L",
        "[0, 1e9]",
        key="data.answers_per_task",
        may_change=True,
    )

    size: int = setting(
        512, "the most tokens of an example, within the model's limit", "[4, 1e6]", key="backbone.size", per_task=True
    )
    epochs: int = setting(
        0, "passes over a task; with 0, enough for 80 steps, but from 1 to 10", "[0, 1e4]", per_task=True
    )
    max_steps: int = setting(
        0, "the most steps on a task; 0 is no limit", "[0, 1e9]", key="train.max_steps", per_task=True
    )
    learning_rate: float = setting(2e-3, "AdamW's highest rate", POSITIVE, key="train.learning_rate", per_task=True)
    weight_decay: float = setting(0.0, "AdamW's weight decay", AT_LEAST_ZERO, key="train.weight_decay", per_task=True)
    train_per_task: int = setting(
        0, "train on a sample of this size; 0 takes all", "[0, 1e9]", key="data.train_per_task", per_task=True
    )
    test_share: float = setting(
        0.1, "share of a source that is held out for testing", "[0, 0.5]", key="data.test_share", per_task=True
    )
    test_per_task: int = setting(
        200, "the most examples that are held out", COUNT, key="data.test_per_task", per_task=True
    )
    batch_size: int = setting(
        8, "examples in one pass", "[1, 65536]", key="train.batch_size", per_task=True, saves_memory=True
    )
    accumulate: int = setting(
        1, "passes whose gradients make one step", COUNT, key="train.accumulate", per_task=True, saves_memory=True
    )
    rematerialise: bool = setting(
        False, "compute each block again for its gradient, to save memory", key="train.remat", may_change=True
    )

    def task_settings(self) -> Settings:
        """Return the settings that each task may have for itself."""
        fields = declared_settings(type(self)).items()
        return {declared.key: getattr(self, name) for name, declared in fields if declared.per_task}


class Generation(Section):
    """How prompts are continued."""

    name = "generate"

    tokens: int = setting(128, "the most tokens of a completion", "[1, 1e5]")
    temperature: float = setting(0.0, "of the sampling; 0 always takes the likeliest token", AT_LEAST_ZERO)
    batch_size: int = setting(16, "prompts that are continued at once", "[1, 65536]")


class Command(Section):
    """The sources, the folder and the devices of one command. None of this is stored as a setting."""

    name = ""

    method: tuple[str, ...] = GENERAL["method"]  # type: ignore[assignment]
    objective: str = setting("language", "what the targets are", ("language",))
    data: tuple[str, ...] = setting((), "the sources, each of which is one task")
    task: str = setting("", "the task's name; an earlier task of that name is continued")
    valid: tuple[str, ...] = setting((), "a source to test each task on, in place of a part of its own")
    general: str = setting("", "text that is only scored, to measure what fine-tuning costs")
    encoding: str = setting("", "the encoding of a file that is neither Unicode nor Windows-1252")
    text: str = setting("", "the column of prompts", names_columns=True)
    label: str = setting("", "the column of completions")
    out: str = setting("", "the run's folder")
    checkpoint_every: float = GENERAL["checkpoint_every"]  # type: ignore[assignment]
    devices: int = GENERAL["devices"]  # type: ignore[assignment]
    dry_run: bool = GENERAL["dry_run"]  # type: ignore[assignment]

    @property
    def columns(self) -> NamedColumns:
        return NamedColumns(column_names(self.text), self.label)


LANGUAGE = settings_by_key(LanguageConfig)


@dataclasses.dataclass(frozen=True)
class LanguageRequest:
    """What one command asks for, with the folder's settings in place of those that it does not give."""

    command: Command
    config: LanguageConfig
    method: Combination
    settings: Settings  # These are the config, the method's name and its settings, as they are stored.
    given: Settings  # These are the settings that the command itself gives.
    code: dict[str, str]  # Each of the user's own methods has a fingerprint.

    @property
    def is_routed(self) -> bool:
        return bool(self.method.of_kind(language.Routed))


def as_language(given: Mapping[str, Any], file: Path | None = None) -> Settings | None:
    """Return the settings, with those of a file below them, if they ask for a language model or name its folder."""
    flags = {setting_key(key): value for key, value in flatten(given)}
    in_file = read_flat(file) if file else {}
    merged = in_file | flags
    asked = first_values(parse_choices({key: merged[key] for key in ("objective", "out") if key in merged}, GENERAL))
    is_stored = bool(asked.get("out")) and open_folder(Path(asked["out"]).expanduser()).product == "language"
    if is_stored and asked.get("objective", "language") != "language":
        raise InputError(f"{asked['out']} holds a language model: give another --out")
    if asked.get("objective") != "language" and not is_stored:
        return None
    if "method" not in flags and is_code(str(in_file.get("method"))):
        raise InputError(f"{file} names code, which no file may import: repeat it after --method")
    return merged | asked


def language_request(
    given: Mapping[str, Any], stored: Settings, strategies: Sequence[Strategy] = (), usual_length: int = 0
) -> LanguageRequest:
    """Check a command's settings, and fill in the rest.

    Args:
        given: the command's settings, still unchecked.
        stored: the folder's settings. They replace the defaults, and only a task's own may differ from them.
        strategies: the user's methods that come as objects.
        usual_length: the tokens of an example that a method's `task_length` must hold, unless that is given.
    """
    entries = _method_entries(given, stored)
    method_settings = {key: declared for entry in entries.values() for key, declared in entry.settings.items()}
    declared_by_key = LANGUAGE | method_settings
    name = "+".join(entries) or "sgd"
    chosen = _checked(given, settings_by_key(Command) | declared_by_key, name)

    earlier = {key: declared.parse(key, stored[key]) for key, declared in declared_by_key.items() if key in stored}
    known = earlier | chosen
    settings = {
        key: known[key] if key in known else declared.default_for("") for key, declared in declared_by_key.items()
    }
    for key, limit in task_lengths(settings).items():
        if key not in chosen:
            settings[key] = max(limit, usual_length)
    settings |= {"method": name, "strategies": ", ".join(map(repr, strategies))}
    if not settings["backbone"]:
        raise InputError("--objective language needs a --backbone, such as HuggingFaceTB/SmolLM2-135M")
    free = {key for key, declared in declared_by_key.items() if declared.per_task or declared.may_change}
    fixed = {key: value for key, value in settings.items() if key not in free}
    if changes := describe_changes(stored | earlier, fixed):
        raise InputError(f"the folder holds a run with other settings: {changes}. Give another folder")

    command = section_of(Command, chosen)
    check_local("--out", command.out)
    method = Combination((*(entry.build(settings) for entry in entries.values()), *strategies))
    method.check("domain")
    code = {part: fingerprint(imported(part)) for part in entries if is_code(part)}
    code |= {f"the method {strategy.name}": fingerprint(strategy) for strategy in strategies}
    return LanguageRequest(command, section_of(LanguageConfig, settings), method, settings, chosen, code)


def task_lengths(settings: Settings) -> Settings:
    """Return the settings by which methods limit the tokens of an example that they protect."""
    lengths = {key: value for key, value in settings.items() if key.endswith(".task_length")}
    # A method that writes no examples has no use for their length.
    return {key: value for key, value in lengths.items() if settings.get(key.replace("task_length", "written_rows"), 1)}


def _method_entries(given: Mapping[str, Any], stored: Settings) -> dict[str, Entry]:
    """Return the parts of the method that is given, or else stored: the built-in ones first, in their order."""
    named = parse_choices({"method": given["method"]}, GENERAL)["method"][0] if "method" in given else ()
    if len(named) > 1:
        raise InputError("a language model's run takes one method; join parts with +")
    if not named and is_code(stored.get("method", "")):
        raise InputError(f"this run was trained with your own code: repeat --method {stored['method']}")
    method = method_name(named[0]) if named else stored.get("method", DEFAULT_METHOD)
    parts = [part for part in method.split("+") if part != "sgd"]
    for part in parts:
        if part == "regmean":
            raise InputError("regmean merges what routed has learned: use routed, and then export or --task merged")
        if part not in METHODS and not is_code(part):
            raise InputError(f"a language model has no method '{part}': join any of sgd, {', '.join(METHODS)} by +")
    built_in = {part: entry for part, entry in METHODS.items() if part in parts}
    return built_in | {part: entry_of(part) for part in sorted(filter(is_code, parts))}


def _checked(given: Mapping[str, Any], known: Mapping[str, Setting], method: str) -> Settings:
    """Return the given settings in their types. One that belongs to another product or method is refused as such."""
    others = GENERAL | METHOD_SETTINGS
    for entry in METHODS.values():
        others |= entry.settings
    chosen: Settings = {}
    for key, values in parse_choices(given, others | dict(known)).items():
        if key not in known:
            raise InputError(f"{key} has no effect on a language model that is trained with {method}")
        if len(values) > 1 or (key == "seeds" and len(values[0]) != 1):
            raise InputError(f"{key} takes one value for a language model: run each in its own --out")
        chosen[key] = values[0]
    return chosen
