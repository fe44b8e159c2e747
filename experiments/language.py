"""What fine-tuning a language model learns and forgets. `--files` holds `text/` with the intents, E2E and Wikipedia.

`one` teaches SmolLM2-135M the intents of Banking77. `three` teaches distilgpt2 three tasks in turn. Each setting is
trained once and judged on validation data, and only each method's best is then scored on test data.
"""

import dataclasses
import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import cl_jax
from cl_jax.data.readers.layouts import read_records
from cl_jax.language.config import LanguageConfig
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.results import score
from cl_jax.language.tasks import encode_general
from cl_jax.report.figures import line_style, new_figure
from cl_jax.report.tables import Number, TextTable
from cl_jax.runtime.devices import Devices
from experiments.harness import Experiment, parser, save_figure

Splits = dict[str, pd.DataFrame]
Grid = dict[str, list[dict[str, float]]]

ONE: Grid = {
    "sgd": [{"train.learning_rate": 2e-3}],
    "self_distill": [{"self_distill.written_strength": strength} for strength in (0.1, 1)],
}
THREE: Grid = {
    "sgd": [{}],
    "smaller rate": [{"train.learning_rate": rate} for rate in (7e-4, 2e-4)],
    "self_distill": [{"self_distill.written_strength": strength} for strength in (0.1, 1)],
    "ewc": [{"ewc.strength": 100, "ewc.online": False}, {"ewc.strength": 3000}],
    "si": [{"si.strength": strength} for strength in (0.1, 1)],
    "imm_mean": [{}],
    "imm_mode": [{}],
    "er": [{"er.strength": 1}],
}


@dataclasses.dataclass(frozen=True)
class Setup:
    name: str
    backbone: str
    tasks: list[Splits]
    files: Path
    general_tokens: int

    def general(self, split: str) -> str:
        return str(self.files / "text" / f"wikipedia_{split}.txt")


def intents(files: Path, name: str, every: int, train: int, valid: int) -> Splits:
    """Take every so-manieth intent in alphabetical order, with its whole test split."""
    frames = {split: pd.read_csv(files / "text" / f"{name}_{split}.csv") for split in ("train", "test")}
    kept = sorted(frames["train"].category.unique())[::every]
    own = {split: frame[frame.category.isin(kept)] for split, frame in frames.items()}
    pairs = {
        split: pd.DataFrame({"prompt": f.text + "\nIntent:", "completion": " " + f.category})
        for split, f in own.items()
    }
    shuffled = pairs["train"].sample(frac=1, random_state=0)
    return {"train": shuffled[:train], "valid": shuffled[train : train + valid], "test": pairs["test"]}


def restaurants(files: Path, train: int, valid: int, test: int) -> Splits:
    """Take the shorter examples. Validation and test have one description for each set of facts, and share none."""
    splits = {}
    for split in ("train", "test"):
        own = pd.read_csv(files / "text" / f"e2e_{split}.csv").sample(frac=1, random_state=0)
        own = own[own.mr.str.len() + own.ref.str.len() <= 220]
        splits[split] = pd.DataFrame({"prompt": own.mr + "\nDescription:", "completion": " " + own.ref})
    held, tests = (
        splits[split].drop_duplicates("prompt")[:count] for split, count in (("train", valid), ("test", test))
    )
    return {"train": splits["train"][~splits["train"].prompt.isin(held.prompt)][:train], "valid": held, "test": tests}


def trained(experiment: Experiment, cell: str, setup: Setup, method: str, settings: dict[str, float]) -> dict[str, Any]:
    """Train, and return the figures on validation data."""
    tasks = [{"train": task["train"], "test": task["valid"]} for task in setup.tasks]
    results = cl_jax.run(
        "sgd" if method == "smaller rate" else method,
        objective="language",
        backbone=setup.backbone,
        data=tasks,
        general=setup.general("valid"),
        epochs=1,
        out=experiment.runs / cell,
        settings=settings | {"data.general_tokens": setup.general_tokens},
    )
    return {key: results["runs"][0][key] for key in ("loss", "exact", "general_loss", "loss_before")}


def tested(experiment: Experiment, cell: str, setup: Setup) -> dict[str, Any]:
    """Score the last model, and the base model on general text, on test data."""
    model = cl_jax.load(experiment.runs / cell)
    scores = [model.score(task["test"]) for task in setup.tasks]
    pretrained = Pretrained(LanguageConfig(backbone=setup.backbone), Devices())
    source = read_records("Wikipedia", setup.general("test"))
    today = datetime.date.today().isoformat()
    passages = encode_general(source, pretrained.tokenizer, pretrained.longest, 2 * setup.general_tokens, today)

    def general_loss(adapters: Any) -> float:
        return score(pretrained, pretrained.weights(), adapters, passages).loss

    general = [experiment.cell(f"{setup.name}/base", lambda _: general_loss({})), general_loss(model.adapters)]
    return {"loss": [own.loss for own in scores], "exact": [own.exact for own in scores], "general_loss": general}


def objective(figures: dict[str, Any]) -> float:
    """What tuning lowers: the mean final loss on the tasks, plus the final loss on general text over their number."""
    return (sum(figures["loss"][-1]) + figures["general_loss"][-1]) / len(figures["loss"][-1])


def measure(experiment: Experiment, setup: Setup, grid: Grid) -> dict[str, Any]:
    found = {}
    for method, candidates in grid.items():
        cells = {
            f"{setup.name}/{method} {' '.join(f'{k}={v}' for k, v in own.items())}".strip(): own for own in candidates
        }
        valid = {
            cell: experiment.cell(cell, lambda c, own=own, m=method: trained(experiment, c, setup, m, own))
            for cell, own in cells.items()
        }
        # Plain fine-tuning is the rival at its best on the task alone.
        best = min(valid, key=lambda cell: objective(valid[cell]) if method != "sgd" else -valid[cell]["exact"][-1][-1])
        test = experiment.cell(f"{best}/test", lambda _, best=best: tested(experiment, best, setup))
        found[method] = {"settings": cells[best], "valid": valid[best], "test": test, "all": list(valid.values())}
    return found


def learned_and_forgotten(figures: dict[str, Any]) -> tuple[float, float]:
    """Return the tasks' loss just after learning each, and how far the earlier ones' rose afterwards."""
    loss = np.array(figures["loss"], float)
    return float(np.diagonal(loss).mean()), float((loss[-1] - np.diagonal(loss))[:-1].mean())


def tradeoff(found: dict[str, Any]) -> Figure:
    figure = new_figure(8, 3.6)
    tasks, general = figure.subplots(1, 2, sharey=True)
    for index, (method, own) in enumerate(found.items()):
        learned, forgotten = np.transpose([learned_and_forgotten(figures) for figures in own["all"]])
        rises = [figures["general_loss"][-1] - figures["general_loss"][0] for figures in own["all"]]
        tasks.plot(forgotten, learned, marker="o", label=method, **line_style(index))
        general.plot(rises, learned, marker="o", **line_style(index))
    tasks.set(xlabel="rise in the first two tasks' loss", ylabel="loss on each task just after learning it")
    general.set(xlabel="rise in the loss on Wikipedia")
    figure.legend(loc="outside right center")
    return figure


def show(found: dict[str, Any], names: list[str]) -> None:
    rows: list[list[Any]] = []
    for method, own in found.items():
        test = own["test"]
        setting = " ".join(f"{key}={value}" for key, value in own["settings"].items())
        figures = [Number(test["general_loss"][-1], digits=2), *(Number(loss, digits=2) for loss in test["loss"])]
        figures += [Number(100 * exact) for name, exact in zip(names, test["exact"], strict=True) if name != "E2E"]
        is_sequence = len(own["valid"]["loss"]) > 1
        figures.append(Number(learned_and_forgotten(own["valid"])[1] if is_sequence else np.nan, digits=2))
        rows.append([method, setting, *figures])
    header = [
        "method",
        "setting",
        "Wikipedia",
        *names,
        *(f"{name} exact" for name in names if name != "E2E"),
        "forgetting",
    ]
    print(
        TextTable(header, rows).without_empty_columns().markdown(),
        f"The base model has {test['general_loss'][0]:.2f} on Wikipedia.\n",
    )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=["one", "three"])
    arguments.add_argument("--files", type=Path, default=Path("data"))
    arguments.add_argument("--methods", nargs="+", help="only these")
    options = arguments.parse_args()
    experiment = Experiment(f"language_{options.part}")
    files = options.files
    grid = {
        name: own
        for name, own in (ONE if options.part == "one" else THREE).items()
        if name in (options.methods or [name])
    }
    if options.part == "one":
        setup = Setup("one", "HuggingFaceTB/SmolLM2-135M", [intents(files, "banking77", 4, 640, 160)], files, 2048)
        show(measure(experiment, setup, grid), ["Banking77"])
    else:
        tasks = [
            intents(files, "banking77", 8, 240, 80),
            restaurants(files, 240, 32, 64),
            intents(files, "clinc150", 15, 240, 80),
        ]
        show(
            found := measure(experiment, Setup("three", "distilbert/distilgpt2", tasks, files, 1024), grid),
            ["Banking77", "E2E", "CLINC150"],
        )
        save_figure("language", tradeoff, found)
