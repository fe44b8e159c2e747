"""A run's full settings as a file that `--config` reads back."""

import tomli_w

from cl_jax.settings.request import FILE_NAMES, FORMAT, Choices
from cl_jax.settings.setting import Settings


def settings_toml(choices: dict[str, Choices]) -> str:
    """Settings on which the methods disagree go into a `[for.METHOD]` table."""
    common: Choices = {}
    for own in choices.values():
        common |= {k: v for k, v in own.items() if all(other.get(k, v) == v for other in choices.values())}
    differing = {method: {k: v for k, v in own.items() if k not in common} for method, own in choices.items()}
    by_method = {method: as_tables(own) for method, own in differing.items() if own}
    document = (
        {"format": FORMAT, "method": list(choices)} | as_tables(common) | ({"for": by_method} if by_method else {})
    )
    return tomli_w.dumps(document)


def plain(choices: Choices) -> Settings:
    """Single values as they are, and a sweep's as a list."""
    return {key: values[0] if len(values) == 1 else values for key, values in choices.items()}


def typed(value: object) -> str:
    """A value as `--set` takes it."""
    if isinstance(value, tuple):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, list):
        return ",".join(map(typed, value))
    return (
        f"{value:.10g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
    )


def as_tables(choices: Choices) -> Settings:
    names = {key: name for name, key in FILE_NAMES.items()}
    tables: Settings = {}
    for key, value in plain(choices).items():
        section, _, name = names.get(key, key).rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[name] = value
    return tables
