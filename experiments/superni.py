"""Nine tasks of Super-NaturalInstructions in turn, on distilgpt2. `--files` holds `text/superni`.

The runs are short, so that two CPU cores can make them. Each method has two settings, which are compared by the final
validation loss on three of the tasks. The better one then learns all nine, with their instructions and without.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cl_jax
from cl_jax.language.answers import rouge_l
from cl_jax.report.tables import Number, TextTable
from experiments.harness import Experiment, parser
from experiments.language import SMALL_MODEL

Task = dict[str, pd.DataFrame]

TRAIN = 128  # One pass over so many examples makes 16 steps.
VALID = 14
TEST = 40
TUNING_TASKS = ("evalution", "sst2", "sciq")
SETTINGS = {
    "backbone": SMALL_MODEL,
    "epochs": 1,
    "backbone.precision": "bfloat16",
    "backbone.size": 320,
    "data.answers_per_task": 0,
    "data.general_tokens": 64,
}
GENERATION = {"generate.tokens": 24, "generate.batch_size": 32}
RATES = [{"train.learning_rate": rate} for rate in (2e-3, 5e-4)]
GRID: dict[str, list[dict[str, Any]]] = {
    "routed+self_distill": RATES,
    "joint": RATES,
    "sgd": RATES,
    "self_distill": [{"self_distill.written_rows": 1, "self_distill.written_strength": value} for value in (0.1, 1)],
    "ewc": [{"ewc.strength": strength} for strength in (300, 3000)],
    "er": [{"er.strength": strength} for strength in (0.3, 1)],
    "olora": [{"olora.strength": strength} for strength in (0.005, 0.5)],
}


def read_tasks(files: Path, has_instructions: bool) -> dict[str, Task]:
    tasks = {}
    for path in sorted((files / "text" / "superni").glob("*_train.jsonl")):
        train = pd.read_json(path, lines=True, dtype=str)
        test = pd.read_json(path.with_name(path.name.replace("_train", "_test")), lines=True, dtype=str)
        splits = {"train": train[:TRAIN], "valid": train[-VALID:], "test": test[:TEST]}
        if not has_instructions:
            splits = {name: rows.assign(instruction=rows.input, input="") for name, rows in splits.items()}
        tasks[path.name.split("_")[1]] = splits
    return tasks


def train(experiment: Experiment, cell: str, method: str, tasks: dict[str, Task], settings: Any, files: Path) -> Any:
    """Learn the tasks in turn, or all at once, and return the loaded model."""
    if method == "joint":
        tasks = {"all": {split: pd.concat([task[split] for task in tasks.values()]) for split in ("train", "valid")}}
    sources = []
    for name, task in tasks.items():
        folder = experiment.runs / f"{cell}-data"
        folder.mkdir(parents=True, exist_ok=True)
        sources.append({"train": str(folder / f"{name}.jsonl"), "test": str(folder / f"{name}-valid.jsonl")})
        task["train"].to_json(sources[-1]["train"], orient="records", lines=True)
        # The run's own report is not used, so it gets a single example.
        task["valid"][:1].to_json(sources[-1]["test"], orient="records", lines=True)
    general = files / "text" / "wikipedia_valid.txt"
    experiment.run_language(cell, method.replace("joint", "sgd"), data=sources, general=general, **SETTINGS | settings)
    return cl_jax.load(experiment.runs / cell, settings=GENERATION)


def validation_loss(cell: str, experiment: Experiment, method: str, settings: Any, files: Path) -> float:
    all_tasks = read_tasks(files, has_instructions=False)
    tasks = {name: all_tasks[name] for name in TUNING_TASKS}
    model = train(experiment, cell, method, tasks, settings, files)
    return float(np.mean([model.score(task["valid"]).loss for task in tasks.values()]))


def tested(cell: str, experiment: Experiment, method: str, settings: Any, files: Path, instructed: bool) -> Any:
    """Return each task's ROUGE-L at the end, for each way in which the run's model can answer."""
    tasks = read_tasks(files, instructed)
    model = train(experiment, cell, method, tasks, settings, files)
    tests = pd.concat([task["test"].assign(task=name) for name, task in tasks.items()], ignore_index=True)
    prompts = (tests.instruction + "\n\n" + tests.input).str.strip()
    turns = prompts.map(lambda prompt: [{"role": "user", "content": prompt}])
    answers = {method: pd.Series(model(turns.tolist()))}
    if model.is_routed:
        told = answers[method].copy()
        for name, rows in tests[model.route(turns.tolist()) != tests.task].groupby("task").groups.items():
            told[rows] = model(turns[rows].tolist(), task=name)
        answers["separate adapters, told the task"] = told
        # With its sources at hand, the merge would be refitted on all of them, and so be joint training again.
        shutil.rmtree(experiment.runs / f"{cell}-data")
        answers["merged"] = pd.Series(model(turns.tolist(), task="merged"))
    rouge = {label: written.combine(tests.output, rouge_l) for label, written in answers.items()}
    return {label: values.groupby(tests.task).mean().to_dict() for label, values in rouge.items()}


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--files", type=Path, default=Path("data"))
    arguments.add_argument("--methods", nargs="+", default=list(GRID), help="only these")
    options = arguments.parse_args()
    experiment = Experiment("superni")
    rows: dict[str, list[Any]] = {}
    for method in options.methods:
        losses = []
        for number, settings in enumerate(GRID[method]):
            losses.append(
                experiment.cell(f"{method}-{number}", validation_loss, experiment, method, settings, options.files)
            )
        chosen = GRID[method][int(np.argmin(losses))]
        described = " ".join(f"{key}={value}" for key, value in chosen.items())
        for name, instructed in {"instructed": True, "bare": False}.items():
            found = experiment.cell(f"{method}-{name}", tested, experiment, method, chosen, options.files, instructed)
            for label, of_tasks in found.items():
                rows.setdefault(label, [label, described]).append(Number(100 * np.mean(list(of_tasks.values()))))
    print(TextTable(["method", "chosen", "with instructions", "without"], list(rows.values())).markdown())
