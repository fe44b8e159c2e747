"""Do `si_xda` and its PyTorch form take the same steps? Both learn three short tasks on a narrow AlexNet.

cl_jax trains with the settings of `experiments.author eight`. `author_peer.py` reads CIFAR itself, and replays the
run from the same weights, shuffles and dropout masks. A gate is a jump, so rounding alone soon parts two free runs.
Most rows are therefore kept in step: after each step the peer takes over cl_jax's weights, phi, mu and integral.
Its schedule, best epoch, anchors and importances stay its own.
"""

import dataclasses
import itertools
import pickle
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax import Learner, TaskStage, Trainer, TrainerState
from cl_jax.data.tasks.curriculum import Examples
from cl_jax.experiment import compiled
from cl_jax.experiment.batches import Chunk
from cl_jax.experiment.job import Job
from cl_jax.experiment.sequence import Listener, SequenceLoop
from cl_jax.models.primitives import dropout
from cl_jax.models.stack import layer_name
from cl_jax.report.tables import TextTable
from cl_jax.runtime.process import tune_process
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.training.device_data import ROW, WEIGHT
from cl_jax.training.loop import Saver
from cl_jax.training.state import StepInfo
from experiments.author import HIS
from experiments.harness import make_job, parser

PEER = Path(__file__).with_name("author_peer.py")
WIDTHS = (52, 16, 16, 64, 64)  # These are wide enough for the convolutions to take the same code as at full width.
SIZES = {"train": 144, "valid": 72, "test": 100}  # An epoch ends on a batch of 16, as on the 40% sample.
HANDICAP = 10.0
CHOICES = ("--implicit", "--task-gradient", "--until-best", "--late-mu")
COLUMNS = {
    "first batch": ("phi", "mu"),
    "step": ("weights", "phi", "mu", "integral"),
    "epoch": ("objective",),
    "consolidation": ("weights", "phi", "importance", "accuracy"),
}
Arrays = list[np.ndarray]
States = dict[str, list[dict[str, Arrays]]]


def short_job(data_dir: str, settings: dict[str, Any]) -> Job:
    short = {"epochs": 8, "task_order": HIS["task_order"][:3], "model.widths": WIDTHS, "data_dir": data_dir}
    return make_job("si_xda", HIS | short | settings)


def torch_body(shared: Any) -> Arrays:
    """PyTorch puts outputs first, and channels before positions, which also reorders the first dense layer's inputs."""
    arrays = []
    for index in range(len(WIDTHS)):
        layer = jax.tree.map(np.array, shared["body"][layer_name(index)])
        kernel = layer["kernel"].reshape(2, 2, WIDTHS[2], -1) if index == 3 else layer["kernel"]
        kernel = kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
        arrays += [kernel.reshape(len(kernel), -1) if index == 3 else kernel, layer["bias"]]
    return arrays


class Recorded(Listener):
    """Trains a job's shortened tasks, and keeps what the peer needs and every state, in PyTorch's layout."""

    def __init__(self, whole: Job, folder: Path) -> None:
        cut = [
            {split: Examples(*(part[:size] for part in getattr(task, split))) for split, size in SIZES.items()}
            for task in whole.tasks
        ]
        tasks = [dataclasses.replace(task, **own) for task, own in zip(whole.tasks, cut, strict=True)]
        self.job = dataclasses.replace(whole, tasks=tasks)
        self.states = {moment: [] for moment in COLUMNS}
        self.shuffles = list[np.ndarray]()
        self.masks = list[Arrays]()
        self.handicaps = list[float]()
        self.loop = SequenceLoop(self.job, Saver(Checkpoints(folder), np.inf, StopRequest()), self, self.fit)
        learner = self.loop.state.learner
        heads = [array for task in range(len(tasks)) for array in self.head(learner, task)]
        self.record = {"initial": torch_body(learner.shared) + heads, "widths": WIDTHS, "splits": [], "tests": []}
        for full, task in zip(whole.tasks, tasks, strict=True):  # The peer numbers a task's examples in file order.
            rows = np.sort(np.concatenate([full.train.rows, full.valid.rows]))
            self.record["splits"].append([np.searchsorted(rows, own.rows) for own in (task.valid, task.train)])
            self.record["tests"].append(np.searchsorted(np.sort(full.test.rows), task.test.rows))
        with mock.patch.object(self.loop, "validate", partial(self.handicapped, self.loop.validate)):
            self.loop.learn()
        masks = [np.packbits(mask) for step in self.masks for mask in step]
        self.record |= {"shuffles": self.shuffles, "masks": masks, "handicaps": self.handicaps, "states": self.states}

    def handicapped(self, validate: Callable[..., list[float]], *arguments: Any) -> list[float]:
        """Short tasks improve in every epoch. So both forms count the second task's as worse after its second."""
        (objective, accuracy) = validate(*arguments)
        at = self.loop.cursor
        self.handicaps.append(HANDICAP * (at.task == 1 and at.epoch > 1))
        return [objective + self.handicaps[-1], accuracy]

    def head(self, learner: Learner, task: int) -> Arrays:
        classes = len(self.job.tasks[task].classes)
        return [np.array(learner.heads[name])[task, ..., :classes].T for name in ("kernel", "bias")]

    def keep(self, moment: str, learner: Learner, **more: Arrays) -> None:
        task = len(self.states["consolidation"])
        phi, mu = ([np.moveaxis(np.array(site[task]), -1, 0) for site in sites] for sites in learner.state["xda"])
        weights = torch_body(learner.shared) + self.head(learner, task)
        self.states[moment].append({"weights": weights, "phi": phi, "mu": mu} | more)

    def keep_masks(self, state: TrainerState, stage: TaskStage, step: int, examples: int) -> None:
        """Draw the dropout masks of one step of a stage again, from that step's key."""
        key = StepInfo.of(state, stage.name, stage.repeat).at_step(state._replace(step=step)).key
        sites = enumerate(zip(self.job.trainer.model.layers, self.job.problem.sites, strict=True))
        kept = [
            dropout(jax.random.fold_in(key, index), jnp.ones((examples, *shape)), layer.dropout) > 0
            for index, (layer, shape) in sites
            if layer.dropout
        ]
        self.masks += [[np.moveaxis(np.array(mask), -1, 1) for mask in kept]] if kept else []

    def fit(self, trainer: Trainer, state: TrainerState, stage: TaskStage, chunk: Chunk, rate: Any) -> Any:
        """Take the loop's steps unchanged. A chunk is a whole epoch here, so its beginnings first run on copies."""
        task = self.loop.cursor.task
        batches = chunk.batches[: chunk.length]
        if self.loop.cursor.epoch == 0:
            self.keep("first batch", state.learner)
            self.keep_masks(state, self.job.stages(task)[0], 0, batches[0, :, WEIGHT].sum())
        rows = batches[..., ROW][batches[..., WEIGHT] > 0]
        self.shuffles.append(np.argmax(rows[:, None] == self.job.tasks[task].train.rows, axis=1))
        for index, batch in enumerate(batches):
            beginning = chunk._replace(length=np.int32(index + 1))
            after, _ = compiled.fit(trainer, compiled.copy(state), stage, beginning, rate)
            self.keep("step", after.learner, integral=torch_body(after.learner.state["si"].path_integral))
            self.keep_masks(state, stage, int(state.step) + index, batch[:, WEIGHT].sum())
        return compiled.fit(trainer, state, stage, chunk, rate)

    def epoch_ended(self, entry: dict[str, Any], epochs_so_far: int) -> None:
        self.states["epoch"].append({"objective": [np.array(entry["valid_objective"])]})

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        learner = self.loop.state.learner
        importance = torch_body(learner.state["si"].importance)
        self.keep("consolidation", learner, importance=importance, accuracy=[np.array(accuracies)])


def differences(ours: States, theirs: States) -> list[str]:
    """The largest difference of each quantity. The median moment's follows, since rounding can flip a gate."""
    cells = []
    for moment, names in COLUMNS.items():
        for name in names:
            if moment not in theirs:
                cells.append("-")
                continue
            each = [
                np.max([np.abs(a - b).max() for a, b in zip(our[name], their[name], strict=True)])
                for our, their in zip(ours[moment], theirs[moment], strict=True)
            ]
            cells.append(f"{np.max(each):.0e}" + (f" ({np.median(each):.0e})" if moment in ("step", "epoch") else ""))
    return cells


def describe_schedule(run: Recorded) -> str:
    """A comparison says nothing about the best epoch or a lower rate unless the run meets them."""
    tasks = [list(own) for _, own in itertools.groupby(run.loop.record["history"], lambda entry: entry["task"])]
    best = [min(own, key=lambda entry: entry["valid_objective"])["epoch"] + 1 for own in tasks]
    return f"best epochs {best}, last rates {[round(own[-1]['rate'], 4) for own in tasks]}"


def describe_start(job: Job, run: Recorded) -> str:
    """The replay shares the first weights and the split too, so they are held against PyTorch's rules here."""
    scaled = [kernel * np.sqrt(kernel[0].size) for kernel in run.record["initial"][::2]]
    bounds = [np.abs(own).max() for own in scaled]
    deviations = [own.std() * np.sqrt(3) for own in scaled]
    sizes = {(len(task.train.rows), len(task.valid.rows)) for task in job.tasks}
    return (
        f"As shares of PyTorch's, the kernels' bounds are {min(bounds):.2f} to {max(bounds):.2f}, and their deviations "
        f"{min(deviations):.2f} to {max(deviations):.2f}. Whole tasks train and validate on {sorted(sizes)} examples."
    )


def describe_masks(run: Recorded) -> str:
    """The replay shares the masks, so it cannot tell whether they are independent. Then each score is about 1."""
    rates = [layer.dropout for layer in run.job.trainer.model.layers]
    steps = [step for step in run.masks if len(step[0]) == run.job.problem.batch_size]
    layers = [
        (np.stack(own).reshape(*np.shape(own)[:2], -1)[..., :1024] - (1 - rate)) / np.sqrt(rate * (1 - rate))
        for own, rate in zip(zip(*steps, strict=True), rates, strict=True)
    ]
    products = {
        "rate": layers,
        "steps": [own[1:] * own[:-1] for own in layers],
        "examples": [own[:, 1:] * own[:, :-1] for own in layers],
        "units": [own[..., 1:] * own[..., :-1] for own in layers],
        "layers": [a[..., : WIDTHS[-1]] * b[..., : WIDTHS[-1]] for a, b in itertools.combinations(layers, 2)],
    }
    scores = {
        name: np.concatenate([own.sum((1, 2)) / np.sqrt(own[0].size) for own in each])
        for name, each in products.items()
    }
    return ", ".join(f"{name} {np.sqrt(np.mean(own**2)):.2f}" for name, own in scores.items())


def main(data_dir: str, peer_python: str, folder: Path) -> None:
    def replay(run: Recorded, without: str = "", in_step: bool = True, double: bool = False) -> States:
        path = folder / "record.pickle"
        path.write_bytes(pickle.dumps(run.record | {"in_step": in_step, "double": double}))
        choices = [choice for choice in CHOICES if choice != without]
        subprocess.run([peer_python, PEER, "0", data_dir, "--replay", path, *choices], check=True)
        return pickle.loads(path.read_bytes())

    plain = Recorded(short_job(data_dir, {"model.dropout": [0.0]}), folder / "plain")
    job = short_job(data_dir, {})
    dropped = Recorded(job, folder / "dropped")
    in_step = replay(plain)
    free = replay(plain, in_step=False)
    rows = {
        "no dropout": differences(plain.states, in_step),
        "dropout": differences(dropped.states, replay(dropped)),
        "PyTorch against itself in float64": differences(in_step, replay(plain, double=True)),
        **{f"without {choice}": differences(plain.states, replay(plain, choice)) for choice in CHOICES},
        "free": differences(plain.states, free),
        "free, PyTorch against itself in float64": differences(free, replay(plain, in_step=False, double=True)),
    }
    columns = [f"{moment}: {name}" for moment, names in COLUMNS.items() for name in names]
    print(TextTable(["comparison", *columns], [[label, *cells] for label, cells in rows.items()]).markdown())
    print(f"\nWithout dropout: {describe_schedule(plain)}. With it: {describe_schedule(dropped)}.")
    print(describe_start(job, dropped))
    print(f"The masks' departures from independent draws, in standard errors: {describe_masks(dropped)}.")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--peer-python", required=True, help="the Python of the peers' environment")
    options = arguments.parse_args()
    if not options.data_dir:
        arguments.error("the peer needs --data-dir, with CIFAR's binary files")
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.data_dir, options.peer_python, Path(scratch))
