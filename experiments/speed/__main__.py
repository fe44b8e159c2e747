"""Times cl_jax beside what a user would pick instead, and prints one table, worst first. Run nothing else meanwhile.

The peers need their own environment:
    python -m venv ../peers && ../peers/bin/pip install torch==2.14.1 torchvision==0.29.1 avalanche-lib==0.6.0
    ../peers/bin/pip install transformers peft sentence-transformers pandas timm onnxruntime onnxscript
So does the newest JAX:
    python3.13 -m venv ../newest && ../newest/bin/pip install -e '.[backbones]'
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cl_jax.methods.names import method_title
from cl_jax.report.tables import TextTable
from experiments.harness import Experiment, parser
from experiments.speed import backbones, classifier, language, loop, processes, steps
from experiments.speed.timing import ratio

ROUNDS = 5
FEW_ROUNDS = 2  # Work that takes many seconds gets so many turns.
ALEXNET_PEERS = {"avalanche": "Avalanche", "eager": "PyTorch", "compiled": "torch.compile"}


class Comparison(NamedTuple):
    """One row of the table. Its cell has the seconds of each side's turns, and may have their peak bytes."""

    work: str
    peer: str
    cell: dict[str, Any]
    our_side: str = "ours"
    peer_side: str = "peer"

    @property
    def times_as_fast(self) -> float:
        return float(np.median(np.divide(self.cell[self.peer_side], self.cell[self.our_side])))

    def row(self) -> list[Any]:
        speed = ratio(self.cell[self.peer_side], self.cell[self.our_side])
        return [self.work, speed, self._cost(self.our_side), f"{self.peer}: {self._cost(self.peer_side)}"]

    def _cost(self, side: str) -> str:
        seconds = np.median(self.cell[side])
        time = f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
        return f"{time}, {self.cell['bytes'][side] / 1e9:.1f} GB" if "bytes" in self.cell else time


def tables(experiment: Experiment, options: Any) -> Iterator[Comparison]:
    for rows in (2000, 50_000):
        cell = experiment.cell(f"table/fit/{rows}", classifier.compare_fit, rows, ROUNDS)
        yield Comparison(f"fit on {rows:,} rows", "boosting", cell)
        for verb in ("learn", "predict"):
            cell = experiment.cell(f"table/command/{verb}/{rows}", classifier.compare_table_command, verb, rows, 3)
            yield Comparison(f"cl-jax {verb} on {rows:,} rows", "boosting", cell)
    cell = experiment.cell("table/month", classifier.compare_month, ROUNDS)
    yield Comparison("partial_fit on the twelfth month's 5,000 rows", "boosting on all twelve", cell)
    for rows, label in {1: "one row", 50_000: "50,000 rows"}.items():
        cell = experiment.cell(f"table/predict/{rows}", classifier.compare_predict, rows, ROUNDS)
        yield Comparison(f"predict on {label}", "boosting", cell)


def texts(experiment: Experiment, options: Any) -> Iterator[Comparison]:
    cell = experiment.cell("texts/learn", classifier.compare_learn_texts, options, FEW_ROUNDS)
    yield Comparison("cl-jax learn on 2,500 texts", "sentence-transformers and logistic regression", cell)
    cell = experiment.cell("texts/predict", classifier.compare_one_text, options, ROUNDS)
    yield Comparison("predict on one text", "sentence-transformers' encode", cell)


def features(experiment: Experiment, options: Any) -> Iterator[Comparison]:
    for model in (*backbones.NAMES, backbones.TEXT_MODEL):
        cell = experiment.cell(f"features/{model}", backbones.compare_features, model, options, ROUNDS)
        work = f"one example's features from {model.rpartition('/')[2]}"
        yield Comparison(work, "PyTorch", cell)
        if model in backbones.BESIDE_ONNX:
            yield Comparison(work, "ONNX Runtime", cell, peer_side="onnx")
            yield Comparison(f"{work}, newest JAX", "ONNX Runtime", cell, "newest", "onnx")


def language_models(experiment: Experiment, options: Any) -> Iterator[Comparison]:
    cell = experiment.cell("language/learn", language.compare_learn, options, 1)
    yield Comparison("cl-jax learn with plain LoRA, on 32 texts of 300 to 500 tokens", "PEFT", cell)
    shapes = {"8 prompts of 32 tokens": ([8, 32, 8], ROUNDS), "one text of 2,048 tokens": ([1, 2048, 2048], FEW_ROUNDS)}
    for label, (shape, rounds) in shapes.items():
        cell = experiment.cell(f"language/step/{shape[1]}", language.compare_step, shape, options, rounds)
        yield Comparison(f"a LoRA step on {label}", "PEFT", cell)
    cells = experiment.cell("language/generate", language.compare_generation, [1, 16], options, 3)
    yield Comparison(f"generating {language.TOKENS} tokens for one prompt", "transformers", cells["1"])
    yield Comparison(f"generating {language.TOKENS} tokens for 16 prompts", "transformers", cells["16"])


def own_loop(experiment: Experiment, options: Any) -> Iterator[Comparison]:
    for width, count in {256: 300, 2000: 10}.items():
        cell = experiment.cell(f"loop/{width}", loop.compare_own_loop, width, count, 2 * ROUNDS)
        yield Comparison(f"jax.jit(trainer.step) with SI and Adam, on an MLP of width {width:,}", "JAX by hand", cell)


def training(experiment: Experiment, options: Any) -> Iterator[Comparison]:
    data_dir = experiment.data_dir
    cell = experiment.cell("split_mnist", processes.compare_split_mnist, data_dir, options.peer_python, FEW_ROUNDS)
    yield Comparison("the command for EWC on split MNIST, the first time", "Avalanche", cell, "cold")
    yield Comparison("the command for EWC on split MNIST, again", "Avalanche", cell)

    for method in ("ewc", "si", "si_xda"):
        peers = ["eager", "compiled"] if method == "si_xda" else list(ALEXNET_PEERS)
        cell = experiment.cell(f"step/{method}", steps.compare_step, method, peers, data_dir, options.peer_python, 3)
        work = f"an AlexNet step with {method_title(method)}"
        if "avalanche" in peers:
            yield Comparison(work, "Avalanche", cell, peer_side="avalanche")
        faster = min("eager", "compiled", key=lambda side: np.median(cell[side]))
        yield Comparison(work, ALEXNET_PEERS[faster], cell, peer_side=faster)

    for size in steps.RESNETS:
        cell = experiment.cell(f"resnet/{size}", steps.compare_resnet, size, data_dir, options, ROUNDS)
        faster = min("contiguous_format", "channels_last", key=lambda side: np.median(cell[side]))
        yield Comparison(f"a step of the {size} ResNet-18", "PyTorch", cell, peer_side=faster)
        yield Comparison(f"a step of the {size} ResNet-18, newest JAX", "PyTorch", cell, "newest", faster)


def first_run(experiment: Experiment, options: Any) -> str:
    """The README's first experiment has no peer, so its unit is the time that importing JAX and its libraries takes."""
    rows: list[Any] = []
    for name, python, reference in (
        ("default_run", sys.executable, "all"),
        ("default_run/newest JAX", options.newest_python, "all"),
        ("default_run/final reference", sys.executable, "final"),
    ):
        cell = experiment.cell(name, processes.default_run, python, reference, FEW_ROUNDS)
        rows.append([name, f"{np.median(cell['seconds']):.0f}", ratio(cell["seconds"], cell["bare"])])
    return TextTable(["first run", "seconds", "in bare imports"], rows).markdown()


def main() -> None:
    groups = {group.__name__: group for group in (tables, texts, features, language_models, own_loop, training)}
    parts = [*groups, "first_run"]
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts, in place of all")
    arguments.add_argument("--peer-python", default="../peers/bin/python", help="the Python of the peers' environment")
    arguments.add_argument("--newest-python", default="../newest/bin/python", help="one with the newest JAX")
    arguments.add_argument("--files", type=Path, default=Path("data"), help="its text/ has CLINC150 and Wikipedia text")
    options = arguments.parse_args()
    experiment = Experiment("speed", options.data_dir)

    chosen = [group for name, group in groups.items() if name in options.only]
    comparisons = [comparison for group in chosen for comparison in group(experiment, options)]
    comparisons.sort(key=lambda comparison: comparison.times_as_fast)
    if comparisons:
        header = ["work", "times as fast", "cl_jax", "the peer"]
        print(TextTable(header, [comparison.row() for comparison in comparisons]).markdown())
    if "first_run" in options.only:
        print(first_run(experiment, options))


if __name__ == "__main__":
    main()
