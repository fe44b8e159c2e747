"""What a language model keeps of each task, and of its ordinary chat. `--files` holds `text/`, with the data.

`three` teaches distilgpt2 three tasks in turn, and `halves` the two halves of Banking77. `chat` teaches
SmolLM2-135M-Instruct three tasks, with instructions or without. Nothing is tuned: all runs have the default settings,
but for weights in bfloat16. With `--peer-python`, PEFT loads and answers for each merged adapter.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cl_jax
from cl_jax.report.tables import Number, TextTable
from experiments.harness import Experiment, parser

Splits = dict[str, pd.DataFrame]

SMALL_MODEL = "distilbert/distilgpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = Path(__file__).with_name("language_peer.py")
SETTINGS = {"backbone.precision": "bfloat16", "data.general_tokens": 1024}
RIVALS = {"sgd": {}, "er": {}, "self_distill": {"self_distill.written_rows": 1}}
INSTRUCTIONS = {
    "Banking77": "Route this ticket: ",
    "E2E": "Describe this restaurant: ",
    "CLINC150": "Name the intent: ",
}
TEST_EXAMPLES = 200
ANSWER_TOKENS = 24
SHOWN_QUESTIONS = ["Hi, how are you?", "What is the capital of France?", "How do I boil an egg?"]


def intents(files: Path, name: str, kept: slice, train: int | None = None) -> Splits:
    """Take some of the intents, in alphabetical order, with all their test examples."""
    frames = {split: pd.read_csv(files / "text" / f"{name}_{split}.csv") for split in ("train", "test")}
    categories = sorted(frames["train"].category.unique())[kept]
    splits = {}
    for split, frame in frames.items():
        rows = frame[frame.category.isin(categories)].sample(frac=1, random_state=0)
        splits[split] = pd.DataFrame({"prompt": rows.text + "\nIntent:", "completion": " " + rows.category})
    return {"train": splits["train"][:train], "test": splits["test"]}


def restaurants(files: Path, train: int, test: int) -> Splits:
    """Take E2E's shorter examples. The test has one description for each set of facts."""
    splits = {}
    for split in ("train", "test"):
        rows = pd.read_csv(files / "text" / f"e2e_{split}.csv").sample(frac=1, random_state=0)
        rows = rows[rows.mr.str.len() + rows.ref.str.len() <= 220]
        splits[split] = pd.DataFrame({"prompt": rows.mr + "\nDescription:", "completion": " " + rows.ref})
    return {"train": splits["train"][:train], "test": splits["test"].drop_duplicates("prompt")[:test]}


def three_tasks(files: Path) -> dict[str, Splits]:
    return {
        "Banking77": intents(files, "banking77", slice(None, None, 8), 240),
        "E2E": restaurants(files, 240, 64),
        "CLINC150": intents(files, "clinc150", slice(None, None, 15), 240),
    }


def as_conversations(pairs: pd.DataFrame, instruction: str) -> pd.DataFrame:
    """Make each prompt a user's turn, without its cue."""
    questions = instruction + pairs.prompt.str.rpartition("\n")[0]
    return pd.DataFrame({"instruction": questions, "output": pairs.completion.str.strip()})


def unrelated_questions(files: Path) -> dict[str, list[str]]:
    """Return 200 questions. The router's constants were chosen on other rows of the same two files."""
    science = pd.read_json(files / "text" / "superni" / "task591_sciq_test.jsonl", lines=True).input
    requests = pd.read_csv(files / "text" / "clinc150_out_of_scope.csv").text
    return {"SciQ": science[:100].tolist(), "CLINC150's out of scope": requests[:100].tolist()}


def train(experiment: Experiment, cell: str, method: str | None, tasks: dict[str, Splits], **options: Any) -> Any:
    """Learn the tasks from files, as a user would, and return the loaded model with the run's results."""
    paths = []
    for name, splits in tasks.items():
        paths.append(experiment.runs / f"{cell}-data" / f"{name}.jsonl")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        splits["train"].to_json(paths[-1], orient="records", lines=True)
    results = experiment.run_language(cell, method, data=paths, **SETTINGS | options)
    return cl_jax.load(experiment.runs / cell, settings={"generate.tokens": ANSWER_TOKENS}), results["runs"][0]


def scores(model: Any, tasks: dict[str, Splits], told: bool = False) -> dict[str, dict[str, float]]:
    return {name: model.score(splits["test"], task=name if told else None)._asdict() for name, splits in tasks.items()}


def in_sequence(cell: str, experiment: Experiment, method: str | None, tasks: Any, **options: Any) -> dict[str, Any]:
    model, run = train(experiment, cell, method, tasks, **options)
    figures = {"final": scores(model, tasks), "general_loss": run["general_loss"]}
    if model.is_routed:
        figures["own"] = scores(model, tasks, told=True)
    return figures


def chat_answers(cell: str, experiment: Experiment, run: str, questions: dict[str, list[str]]) -> dict[str, Any]:
    """Compare the answers to unrelated questions with the base model's."""
    model = cl_jax.load(experiment.runs / run, settings={"generate.tokens": ANSWER_TOKENS})
    same = {}
    for name, asked in questions.items():
        same[name] = float(np.mean(np.array(model(asked)) == np.array(model(asked, task="base"))))
    return {"same": same, "answers": model(SHOWN_QUESTIONS)}


def merged_by_peft(
    cell: str, experiment: Experiment, run: str, tasks: dict[str, Splits], peer: str, refit: int
) -> dict[str, Any]:
    """Export one adapter, and let transformers and PEFT score the test examples and answer ordinary questions."""
    folder = experiment.runs / f"{cell}-adapter"
    print(cl_jax.load(experiment.runs / run).export(folder, refit=refit))
    examples = {name: splits["test"].to_numpy().tolist() for name, splits in tasks.items()}
    (folder / "examples.json").write_text(json.dumps({"tasks": examples, "questions": SHOWN_QUESTIONS}))
    return json.loads(subprocess.run([peer, PEER, "score", folder], check=True, stdout=subprocess.PIPE).stdout)


def show(rows: dict[str, dict[str, dict[str, float]]]) -> None:
    """Print the loss on E2E, and the share of exact answers on every other task."""
    names = list(next(iter(rows.values())))
    table: list[list[Any]] = []
    for label, of_tasks in rows.items():
        cells = [Number(of_tasks[name]["exact"] * 100) for name in names]
        if "E2E" in names:
            cells[names.index("E2E")] = Number(of_tasks["E2E"]["loss"], digits=3)
        table.append([label, *cells])
    print(TextTable(["", *names], table).markdown())


def with_merges(experiment: Experiment, run: str, routed: Any, tasks: Any, peer: str | None) -> dict[str, Any]:
    rows = {"each task's own adapter": routed["own"], "the default": routed["final"]}
    for label, refit in {"merged": 128, "merged, with --refit 0": 0}.items():
        if peer or f"{run}-merged-{refit}" in experiment.cells:
            merged = experiment.cell(f"{run}-merged-{refit}", merged_by_peft, experiment, run, tasks, peer, refit)
            rows[label] = merged["tasks"]
            print(f"{label}: {merged['answers']}")
    return rows


def three(files: Path, peer: str | None) -> None:
    experiment = Experiment("language_three")
    tasks = three_tasks(files)
    options = {"backbone": SMALL_MODEL, "general": files / "text" / "wikipedia_test.txt"}
    runs = {"default": experiment.cell("default", in_sequence, experiment, None, tasks, **options)}
    rows = with_merges(experiment, "default", runs["default"], tasks, peer)
    for method, settings in RIVALS.items():
        runs[method] = experiment.cell(method, in_sequence, experiment, method, tasks, **options | settings)
        rows[method] = runs[method]["final"]
    show(rows)
    for method, run in runs.items():
        print(
            f"{method}: the loss on Wikipedia goes from {run['general_loss'][0]:.2f} to {run['general_loss'][-1]:.2f}"
        )


def halves(files: Path, peer: str | None) -> None:
    experiment = Experiment("language_halves")
    tasks = {name: intents(files, "banking77", slice(start, None, 2)) for start, name in enumerate(("even", "odd"))}
    routed = experiment.cell("default", in_sequence, experiment, None, tasks, backbone=SMALL_MODEL)
    show({"each task's own adapter": routed["own"], "the default": routed["final"]})


def chat(files: Path, peer: str | None) -> None:
    experiment = Experiment("language_chat")
    for run, instructions in {"instructed": INSTRUCTIONS, "bare": dict.fromkeys(INSTRUCTIONS, "")}.items():
        tasks = {}
        for name, splits in three_tasks(files).items():
            chosen = {"train": splits["train"], "test": splits["test"][:TEST_EXAMPLES]}
            tasks[name] = {split: as_conversations(pairs, instructions[name]) for split, pairs in chosen.items()}
        routed = experiment.cell(run, in_sequence, experiment, None, tasks, backbone=CHAT_MODEL)
        answers = experiment.cell(f"{run}-questions", chat_answers, experiment, run, unrelated_questions(files))
        print(f"{run}: {answers}")
        show(with_merges(experiment, run, routed, tasks, peer if run == "instructed" else None))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (three, halves, chat)}
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("--files", type=Path, default=Path("data"))
    arguments.add_argument("--peer-python", help="a Python that has transformers and peft")
    given = arguments.parse_args()
    parts[given.part](given.files, given.peer_python)
