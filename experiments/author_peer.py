"""SI+XdA in plain PyTorch, with every choice of the thesis's author: a check on `experiments.author eight`.

It runs in the peers' environment, and never imports cl_jax. It prints the mean accuracy just learned, at the end and
throughout, at eight epochs a task. Each option replaces one of his choices that `dinu2019.toml` lacks with cl_jax's.
"""

import argparse
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peer_cifar import read_task
from torch import Tensor, nn
from torch.nn import functional

ORDER = (2, 8, 4, 9, 1, 6, 7, 3, 0, 5)
EPOCHS = 8
BATCH = 64
PATIENCE = 5
RATE = 0.05
STRENGTH = 0.1
DAMPING = 1e-3
WIDTHS = (64, 128, 256, 2048, 2048)
DROPOUT = (0.2, 0.2, 0.5, 0.5, 0.5)
SCALES = (1, 1 / 2, 1 / 4, 1 / 32, 1 / 32)
OPTIONS = {
    "--implicit": "take the penalty as an implicit step",
    "--task-gradient": "leave the penalty's gradient out of the path integral",
    "--until-best": "leave the epochs after the best out of it",
    "--zero-biases": "start the biases at 0",
    "--late-mu": "set phi and mu in a pass of their own, and take XdA's penalty before a batch enters mu",
}


class Task:
    def __init__(self, number: int, data_dir: Path, split: list[np.ndarray] | None = None) -> None:
        self.classes, label_bytes = (2, 1) if number < 5 else (20, 2)
        patterns = ("cifar-10-*/data_*", "cifar-10-*/test_*") if number < 5 else ("cifar-100-*/tr*", "cifar-100-*/te*")
        splits = (read_task(data_dir, f"{pattern}.bin", number % 5, self.classes, label_bytes) for pattern in patterns)
        (x, y), self.test = ((images, labels % self.classes) for images, labels in splits)
        held, rest = split or torch.randperm(len(x)).tensor_split([len(x) // 10])
        self.valid = (x[held], y[held])
        self.train = (x[rest], y[rest])
        self.phi: list[Tensor] = []
        self.mu: list[Tensor] = []

    def penalty(self) -> Tensor:
        sites = zip(SCALES, self.phi, self.mu, strict=True)
        return 1e4 / (1000 + sum(scale * (phi - mu).abs().sum() for scale, phi, mu in sites))


class Learner:
    def __init__(self, tasks: list[Task], options: argparse.Namespace, widths: tuple[int, ...] = WIDTHS) -> None:
        convolutions = map(nn.Conv2d, (3, *widths), widths, (4, 3, 2))
        self.body = nn.ModuleList([*convolutions, nn.Linear(4 * widths[2], widths[3]), nn.Linear(*widths[3:])])
        self.heads = {task: nn.Linear(widths[4], task.classes) for task in tasks}
        self.weights = list(self.body.parameters())
        self.options = options
        for layer in [*self.body, *self.heads.values()] if options.zero_biases else []:
            nn.init.zeros_(layer.bias)
        self.importance = [torch.zeros_like(weight) for weight in self.weights]

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x * ((torch.rand(x.shape) >= rate) / (1 - rate))

    def watch(self, moment: str, task: Task, **more: list[Tensor]) -> None:
        """A replay compares the two forms here."""

    def logits(self, x: Tensor, task: Task, train: bool) -> Tensor:
        for site, (layer, rate) in enumerate(zip(self.body, DROPOUT, strict=True)):
            z = layer(x if site < 3 else x.flatten(1))
            h = functional.layer_norm(z, z.shape[1:])
            if train:
                mean = h.detach().mean(0)
                if site == len(task.phi):
                    task.phi.append(mean.clone().requires_grad_())
                    task.mu.append(mean)
                task.mu[site] = 0.99 * task.mu[site] + 0.01 * mean
            x = h * (h >= task.phi[site])
            x = self.dropout(x, rate) if train else x
            x = functional.max_pool2d(x, 2) if site < 3 else x
        return self.heads[task](x)

    @torch.no_grad()
    def loss_and_accuracy(self, task: Task, x: Tensor, y: Tensor) -> tuple[float, float]:
        logits = torch.cat([self.logits(batch, task, False) for batch in x.split(BATCH)])
        return functional.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()

    def learn(self, task: Task) -> None:
        (x, y) = task.train
        rate = RATE
        best = np.inf
        stale = 0
        anchors = [w.detach().clone() for w in self.weights]
        integrals = [torch.zeros_like(w) for w in self.weights]
        held = list(zip(self.weights, self.importance, anchors, strict=True))
        for _ in range(EPOCHS):
            for rows in self.shuffled(len(x)).split(BATCH):
                if self.options.late_mu and not task.phi:
                    self.logits(x[rows], task, True)
                    task.mu = [phi.detach().clone() for phi in task.phi]
                    self.watch("first batch", task)
                penalty = task.penalty() if self.options.late_mu else None
                loss = functional.cross_entropy(self.logits(x[rows], task, True), y[rows])
                loss = loss + (task.penalty() if penalty is None else penalty)
                trained = [*self.weights, *self.heads[task].parameters(), *task.phi]
                gradients = torch.autograd.grad(loss, trained)
                with torch.no_grad():
                    for (weight, omega, anchor), gradient, integral in zip(held, gradients, integrals, strict=False):
                        along = gradient.clone() if self.options.task_gradient else gradient
                        gradient.addcmul_(omega, weight - anchor, value=2 * STRENGTH)
                        if self.options.implicit:
                            gradient.div_(1 + 2 * rate * STRENGTH * omega)
                        integral.addcmul_(along, gradient, value=rate)
                    for value, gradient in zip(trained, gradients, strict=True):
                        value.sub_(gradient, alpha=rate)
                self.watch("step", task, integral=integrals)
            drift = sum((omega * (weight - anchor) ** 2).sum().item() for weight, omega, anchor in held)
            objective = self.loss_and_accuracy(task, *task.valid)[0] + task.penalty().item() + STRENGTH * drift
            self.watch("epoch", task, objective=[torch.tensor(objective)])
            if objective < best:
                best = objective
                kept = [value.detach().clone() for value in trained]
                stale = 0
                counted = [integral.clone() for integral in integrals] if self.options.until_best else integrals
            elif (stale := stale + 1) == PATIENCE:
                rate = rate / 3
                stale = 0
        for value, at_best in zip(trained, kept, strict=True):
            value.data.copy_(at_best)
        pairs = zip(self.importance, counted, strict=True)
        self.importance = [0.5 * old + 0.5 * path.relu() / (path * path + DAMPING) for old, path in pairs]
        self.watch("consolidation", task, importance=self.importance)


class Replay(Learner):
    """Learns from the weights, shuffles and dropout masks that `author_steps.py` recorded, and keeps its own states."""

    def __init__(self, record: dict[str, Any], options: argparse.Namespace) -> None:
        torch.set_default_dtype(torch.float64 if record["double"] else torch.float32)
        self.tasks = [Task(n, options.data_dir, split) for n, split in zip(ORDER, record["splits"], strict=False)]
        for task, rows in zip(self.tasks, record["tests"], strict=True):
            splits = task.train, task.valid, [part[rows] for part in task.test]
            task.train, task.valid, task.test = ((x.to(torch.get_default_dtype()), y) for x, y in splits)
        super().__init__(self.tasks, options, record["widths"])
        self.record = record
        self.states = dict[str, list[dict[str, list[np.ndarray]]]]()
        heads = [weight for head in self.heads.values() for weight in head.parameters()]
        self.take([*self.weights, *heads], record["initial"])

    def take(self, tensors: list[Tensor], values: list[np.ndarray]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(torch.tensor(value))

    def shuffled(self, count: int) -> Tensor:
        return torch.tensor(self.record["shuffles"].pop(0))

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not self.record["masks"]:
            return x
        kept = np.unpackbits(self.record["masks"].pop(0), count=x.numel()).reshape(x.shape)
        return x * torch.tensor(kept) / (1 - rate)

    def loss_and_accuracy(self, task: Task, x: Tensor, y: Tensor) -> tuple[float, float]:
        loss, accuracy = super().loss_and_accuracy(task, x, y)
        return loss + (self.record["handicaps"].pop(0) if x is task.valid[0] else 0), accuracy

    def watch(self, moment: str, task: Task, **more: list[Tensor]) -> None:
        state = {"weights": [*self.weights, *self.heads[task].parameters()], "phi": task.phi, "mu": task.mu} | more
        if moment == "consolidation":
            seen = self.tasks[: self.tasks.index(task) + 1]
            state["accuracy"] = [torch.tensor([self.loss_and_accuracy(old, *old.test)[1] for old in seen])]
        states = self.states.setdefault(moment, [])
        states.append({name: [tensor.detach().numpy().copy() for tensor in own] for name, own in state.items()})
        if self.record["in_step"] and moment in ("first batch", "step"):
            for name, values in self.record["states"][moment][len(states) - 1].items():
                self.take(state[name], values)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("seed", type=int)
    arguments.add_argument("data_dir", type=Path)
    arguments.add_argument("--replay", type=Path, help="repeat this record of author_steps.py, and overwrite it")
    for option, meaning in OPTIONS.items():
        arguments.add_argument(option, action="store_true", help=meaning)
    options = arguments.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # so that a seed repeats
    torch.set_flush_denormal(True)
    if options.replay:
        replay = Replay(pickle.loads(options.replay.read_bytes()), options)
        for task in replay.tasks:
            replay.learn(task)
        options.replay.write_bytes(pickle.dumps(replay.states))
        sys.exit()
    tasks = [Task(number, options.data_dir) for number in ORDER]
    learner = Learner(tasks, options)
    rows = []
    for count, task in enumerate(tasks, 1):
        learner.learn(task)
        rows.append([learner.loss_and_accuracy(seen, *seen.test)[1] for seen in tasks[:count]])
        print(f"task {count}: {np.round(rows[-1], 3)}", file=sys.stderr)
    print(np.mean([row[-1] for row in rows]), np.mean(rows[-1]), np.mean([np.mean(row) for row in rows]))
