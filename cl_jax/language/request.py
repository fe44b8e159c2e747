"""What the user asked of a language model's run: its settings, its method and its sources."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_jax.config.code import is_code
from cl_jax.config.parsing import check_local, first_values, flatten, parse_choices, setting_key, typed
from cl_jax.config.schema import GENERAL, Launch, section_of
from cl_jax.config.setting import Settings, column_names
from cl_jax.core.composition import Combination
from cl_jax.core.strategy import Strategy
from cl_jax.data.readers.layouts import Columns
from cl_jax.errors import InputError
from cl_jax.experiment.settings_file import read_flat
from cl_jax.language.config import LANGUAGE, LanguageConfig
from cl_jax.methods import language
from cl_jax.methods.names import METHOD_SETTINGS, Entry, entries_of, entry_of, method_name
from cl_jax.storage.folder import open_folder

METHODS = entries_of(language)
DEFAULT_METHOD = "self_distill"
OF_THE_SOURCES = ("data", "general", "encoding", "text", "label")
OF_THE_COMMAND = ("method", "objective", "out", "checkpoint_every", "devices", "dry_run", *OF_THE_SOURCES)
BATCH_SETTINGS = ("train.batch_size", "train.accumulate")
MAY_CHANGE = ("train.remat", *BATCH_SETTINGS)  # A later task may need more memory than the first.


@dataclasses.dataclass(frozen=True)
class LanguageRequest:
    settings: Settings  # These are the method and all that decides the results, as they are stored.
    config: LanguageConfig
    method: Combination
    launch: Launch
    general: str
    encoding: str
    columns: Columns


def task_lengths(settings: Settings) -> Settings:
    """Return the settings by which methods limit the tokens of an example that they protect."""
    return {key: value for key, value in settings.items() if key.endswith(".task_length")}


def as_language(given: Mapping[str, Any], file: Path | None = None) -> Settings | None:
    """Return the settings, with those of a file below them, if they ask for a language model or name its folder."""
    flags, filed = {setting_key(key): value for key, value in flatten(given)}, read_flat(file) if file else {}
    merged = filed | flags
    asked = first_values(parse_choices({key: merged[key] for key in ("objective", "out") if key in merged}, GENERAL))
    is_stored = bool(asked.get("out")) and open_folder(Path(asked["out"]).expanduser()).product == "language"
    if is_stored and asked.get("objective", "language") != "language":
        raise InputError(f"{asked['out']} holds a language model's run: give another --out")
    if asked.get("objective") != "language" and not is_stored:
        return None
    if "method" not in flags and is_code(str(filed.get("method"))):
        raise InputError(f"{file} names code, which no file may import: repeat it after --method")
    return merged | asked


def language_request(
    given: Mapping[str, Any], stored: Settings, strategies: Sequence[Strategy] = (), length: int = 0
) -> LanguageRequest:
    """A run's `stored` settings stand in for the defaults, and may not be changed.

    A method's `task_length` is at least the usual `length` of the examples, unless it is given.
    """
    named = parse_choices({"method": given["method"]}, GENERAL)["method"][0] if "method" in given else ()
    if len(named) > 1:
        raise InputError("a language model's run takes one method; join parts with +")
    if not named and is_code(stored.get("method", "")):
        raise InputError(f"this run was trained with your own code: repeat --method {stored['method']}")
    entries = _entries(method_name(named[0]) if named else stored.get("method", DEFAULT_METHOD))
    name = "+".join(entries) or "sgd"
    own = LANGUAGE | {key: declared for entry in entries.values() for key, declared in entry.settings.items()}
    known = {key: GENERAL[key] for key in OF_THE_COMMAND} | own
    others = GENERAL | METHOD_SETTINGS | {key: one for entry in METHODS.values() for key, one in entry.settings.items()}
    chosen: Settings = {}
    for key, (value, *more) in parse_choices(given, others | known).items():
        if key not in known:
            raise InputError(f"{key} has no effect on a language model that is trained with {name}")
        if more or (key == "seeds" and len(value) != 1):
            raise InputError(f"{key} takes one value for a language model: run each in its own --out")
        chosen[key] = value
    settings = {key: chosen[key] if key in chosen else _earlier(key, one, stored) for key, one in own.items()}
    settings |= {key: max(limit, length) for key, limit in task_lengths(settings).items() if key not in chosen}
    settings |= {"method": name, "strategies": ", ".join(map(repr, strategies))}
    if not settings["backbone"]:
        raise InputError("--objective language needs a --backbone, such as HuggingFaceTB/SmolLM2-135M")
    _check_unchanged(settings, stored, own)
    launch, method = (
        section_of(Launch, chosen),
        Combination((*(one.build(settings) for one in entries.values()), *strategies)),
    )
    check_local("--out", launch.out)
    method.check("domain")
    config = section_of(LanguageConfig, settings)
    columns = Columns(column_names(chosen.get("text", "")), chosen.get("label", ""))
    general = chosen.get("general", "")
    return LanguageRequest(settings, config, method, launch, general, chosen.get("encoding", ""), columns)


def _entries(method: str) -> dict[str, Entry]:
    names = [name for name in method.split("+") if name != "sgd"]
    for name in (name for name in names if name not in METHODS and not is_code(name)):
        choices = ", ".join(["sgd", *METHODS])
        raise InputError(f"a language model has no method '{name}': join any of {choices} by +")
    return {name: METHODS[name] for name in METHODS if name in names} | {
        name: entry_of(name) for name in sorted(filter(is_code, names))
    }


def _earlier(key: str, declared: Any, stored: Settings) -> Any:
    return declared.parse(key, stored[key]) if key in stored else declared.default_for("")


def _check_unchanged(settings: Settings, stored: Settings, own: Mapping[str, Any]) -> None:
    old = {key: own[key].parse(key, value) if key in own else value for key, value in stored.items()}
    changed = [key for key in settings if key not in MAY_CHANGE and old.get(key, settings[key]) != settings[key]]
    if changed:
        listed = "; ".join(
            f"{key} was {typed(old[key]) or 'none'}, now {typed(settings[key]) or 'none'}" for key in changed
        )
        raise InputError(f"the folder holds a run with other settings: {listed}. Give another --out")
