"""The `list` command."""

import argparse
import textwrap

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.code import is_code
from cl_jax.config.parsing import typed
from cl_jax.config.schema import GENERAL
from cl_jax.config.setting import settings_by_key
from cl_jax.experiment.defaults import method_choices, shared_config
from cl_jax.experiment.request import Request, make_request
from cl_jax.language.config import DEFAULT_METHOD, LANGUAGE, METHODS, Generation
from cl_jax.methods.names import BUILT_IN, PAIRS, entry_of, method_name, parts_of
from cl_jax.runtime.terminal import aligned


def print_lists(options: argparse.Namespace) -> None:
    """Print the methods, benchmarks and settings, including those of the user's own `--method` and `--model`."""
    request = make_request({"benchmark": options.benchmark, "model": options.model})
    users_methods = filter(is_code, parts_of(method_name(options.method or "sgd")))
    methods = [*BUILT_IN, *users_methods]

    print("Methods (join any with +, as in er+ewc+xda)")
    _print_columns([("sgd", "Plain fine-tuning"), *((name, entry_of(name).variant.summary) for name in methods)])
    for stem in ("ewc", "si"):
        print("  " + " ".join(name for name in PAIRS if name.startswith(f"{stem}_")))

    print("\nBenchmarks")
    _print_columns([(name, benchmark.summary) for name, benchmark in BENCHMARKS.items()])

    print(f"\nSettings (--set KEY=VALUE), with their defaults on {request.config.benchmark} in the task scenario")
    _print_columns(_setting_rows(request, ["sgd", *methods]))
    print("\nA combination may have its own tuned defaults; each run writes all of its settings to settings.toml.")

    print(f"\nMethods for --objective language (default: {DEFAULT_METHOD}), and its settings")
    _print_columns([(name, entry.variant.summary) for name, entry in METHODS.items()])
    _print_columns(_language_setting_rows())


def _setting_rows(request: Request, methods: list[str]) -> list[tuple[str, ...]]:
    """Return each setting's key, default and help. A default is that of the first method that has the setting."""
    shared = shared_config(request)
    general = {key: declared for key, declared in GENERAL.items() if "." in key or key in ("tasks", "epochs")}
    rows: dict[str, tuple[str, ...]] = {}
    for method in methods:
        settings = general | request.declared_settings(method)
        placeholders = {key: ["(required)"] for key, declared in settings.items() if declared.required}
        defaults = method_choices(Request(request.common | placeholders, {}), method, shared, ())
        for key, (default,) in defaults.items():
            if key in settings and (key not in rows or is_code(method)):
                choices = ", ".join(settings[key].choices)
                help_text = f"{settings[key].help} ({choices})" if choices else settings[key].help
                rows[key] = (key, typed(default), help_text)
    return list(rows.values())


def _language_setting_rows() -> list[tuple[str, ...]]:
    settings = dict(LANGUAGE)
    for entry in METHODS.values():
        settings |= entry.settings
    settings |= settings_by_key(Generation)
    return [(key, typed(declared.default), declared.help) for key, declared in settings.items()]


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    print(textwrap.indent(aligned(rows, gap=2), "  "))
