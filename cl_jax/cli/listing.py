"""The `list` command."""

from cl_jax.settings.benchmarks import BENCHMARKS
from cl_jax.settings.code import is_code
from cl_jax.settings.general import DATA, TRAINING
from cl_jax.settings.methods import METHODS, PARTS, STEMS, method_name, part, parts_of
from cl_jax.settings.request import GENERAL, Request, make_request
from cl_jax.settings.resolve import data_settings, method_choices
from cl_jax.settings.writing import typed


def print_lists(benchmark: str, method: str, model: str) -> None:
    """With the parts of `method` and the `model` that are the user's own."""
    request = make_request({"benchmark": benchmark, "model": model})
    common, names = data_settings(request), [*PARTS, *filter(is_code, parts_of(method_name(method or "sgd")))]
    print("Methods (join any with +, as in er+ewc+xda)")
    _print_columns([("sgd", "plain fine-tuning"), *((name, part(name).offer.summary) for name in names)])
    for stem in STEMS:
        print("  " + " ".join(name for name in METHODS if name.startswith(f"{stem}_")))

    print("\nBenchmarks")
    _print_columns([(name, benchmark.summary) for name, benchmark in BENCHMARKS.items()])

    print(f"\nSettings (--set KEY=VALUE), with their defaults on {common['benchmark']} in the task scenario")
    rows: dict[str, tuple[str, ...]] = {}
    for name in ("sgd", *names):
        own = {key: GENERAL[key] for key in ("tasks", "epochs", *DATA, *TRAINING)} | request.own_settings(name)
        unset = Request(request.common | {key: ["(required)"] for key in own if own[key].required}, {})
        for key, (default,) in method_choices(unset, name, common, ()).items():
            if key in own and (key not in rows or is_code(name)):
                choices = f" ({', '.join(allowed)})" if isinstance(allowed := own[key].allowed, tuple) else ""
                rows[key] = (key, typed(default), own[key].help + choices)
    _print_columns(list(rows.values()))
    print("\nA combination may have its own tuned defaults; each run writes all of its settings to settings.toml.")


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
