"""The `list` command."""

import argparse
import textwrap

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.code import is_code
from cl_jax.config.parsing import typed
from cl_jax.config.schema import GENERAL
from cl_jax.config.setting import settings_by_key
from cl_jax.experiment.defaults import method_choices, shared_config
from cl_jax.experiment.making import make_request
from cl_jax.experiment.request import Request
from cl_jax.language.config import DEFAULT_METHOD, LANGUAGE, METHODS, Generation
from cl_jax.methods.names import BUILT_IN, PAIRS, entry_of, method_name, parts_of
from cl_jax.runtime.terminal import aligned


def print_lists(options: argparse.Namespace) -> None:
    """Print the methods, benchmarks and settings, including those of the user's own `--method` and `--model`."""
    request, method = make_request({"benchmark": options.benchmark, "model": options.model}), options.method
    shared, names = shared_config(request), [*BUILT_IN, *filter(is_code, parts_of(method_name(method or "sgd")))]
    print("Methods (join any with +, as in er+ewc+xda)")
    _print_columns([("sgd", "Plain fine-tuning"), *((name, entry_of(name).variant.summary) for name in names)])
    for stem in ("ewc", "si"):
        print("  " + " ".join(name for name in PAIRS if name.startswith(f"{stem}_")))

    print("\nBenchmarks")
    _print_columns([(name, benchmark.summary) for name, benchmark in BENCHMARKS.items()])

    print(f"\nSettings (--set KEY=VALUE), with their defaults on {shared.benchmark} in the task scenario")
    general = {key: own for key, own in GENERAL.items() if "." in key or key in ("tasks", "epochs")}
    rows: dict[str, tuple[str, ...]] = {}
    for name in ("sgd", *names):
        own = general | request.own_settings(name)
        unset = Request(request.common | {key: ["(required)"] for key in own if own[key].required}, {})
        for key, (default,) in method_choices(unset, name, shared, ()).items():
            if key in own and (key not in rows or is_code(name)):
                choices = f" ({', '.join(allowed)})" if (allowed := own[key].choices) else ""
                rows[key] = (key, typed(default), own[key].help + choices)
    _print_columns(list(rows.values()))
    print("\nA combination may have its own tuned defaults; each run writes all of its settings to settings.toml.")

    print(f"\nMethods for --objective language (default: {DEFAULT_METHOD}), and its settings")
    _print_columns([(name, entry.variant.summary) for name, entry in METHODS.items()])
    own = LANGUAGE | {key: one for entry in METHODS.values() for key, one in entry.settings.items()}
    _print_columns([(key, typed(one.default), one.help) for key, one in (own | settings_by_key(Generation)).items()])


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    print(textwrap.indent(aligned(rows, gap=2), "  "))
