"""SI+XdA in plain PyTorch, with every choice of the thesis's author: a check on `experiments.author eight`.

It runs in the peers' environment, and never imports cl_jax. It prints the mean accuracy just learned, at the end and
throughout, at eight epochs a task. Each option replaces one of his choices that `dinu2019.toml` lacks with cl_jax's.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from peer_cifar import read_task
from torch import Tensor, nn
from torch.nn import functional

ORDER, EPOCHS, BATCH, PATIENCE = (2, 8, 4, 9, 1, 6, 7, 3, 0, 5), 8, 64, 5
RATE, STRENGTH, DAMPING = 0.05, 0.1, 1e-3
DROPOUT, SCALES = (0.2, 0.2, 0.5, 0.5, 0.5), (1, 1 / 2, 1 / 4, 1 / 32, 1 / 32)
OPTIONS = {
    "--implicit": "take the penalty as an implicit step",
    "--task-gradient": "leave the penalty's gradient out of the path integral",
    "--until-best": "leave the epochs after the best out of it",
    "--zero-biases": "start the biases at 0",
}


class Task:
    def __init__(self, number: int, data_dir: Path) -> None:
        self.classes, label_bytes = (2, 1) if number < 5 else (20, 2)
        patterns = ("cifar-10-*/data_*", "cifar-10-*/test_*") if number < 5 else ("cifar-100-*/tr*", "cifar-100-*/te*")
        splits = (read_task(data_dir, f"{pattern}.bin", number % 5, self.classes, label_bytes) for pattern in patterns)
        (x, y), self.test = ((images, labels % self.classes) for images, labels in splits)
        held, rest = torch.randperm(len(x)).tensor_split([len(x) // 10])
        self.valid, self.train = (x[held], y[held]), (x[rest], y[rest])
        self.phi: list[Tensor] = []
        self.mu: list[Tensor] = []

    def penalty(self) -> Tensor:
        sites = zip(SCALES, self.phi, self.mu, strict=True)
        return 1e4 / (1000 + sum(scale * (phi - mu).abs().sum() for scale, phi, mu in sites))


class Learner:
    def __init__(self, tasks: list[Task], options: argparse.Namespace) -> None:
        convolutions = [nn.Conv2d(3, 64, 4), nn.Conv2d(64, 128, 3), nn.Conv2d(128, 256, 2)]
        self.body = nn.ModuleList([*convolutions, nn.Linear(1024, 2048), nn.Linear(2048, 2048)])
        self.heads = {task: nn.Linear(2048, task.classes) for task in tasks}
        self.weights, self.options = list(self.body.parameters()), options
        for layer in [*self.body, *self.heads.values()] if options.zero_biases else []:
            nn.init.zeros_(layer.bias)
        self.importance = [torch.zeros_like(weight) for weight in self.weights]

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
            x = x * ((torch.rand(x.shape) >= rate) / (1 - rate)) if train else x
            x = functional.max_pool2d(x, 2) if site < 3 else x
        return self.heads[task](x)

    @torch.no_grad()
    def loss_and_accuracy(self, task: Task, x: Tensor, y: Tensor) -> tuple[float, float]:
        logits = torch.cat([self.logits(batch, task, False) for batch in x.split(BATCH)])
        return functional.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()

    def learn(self, task: Task) -> None:
        (x, y), rate, best, stale = task.train, RATE, np.inf, 0
        anchors, integrals = [w.detach().clone() for w in self.weights], [torch.zeros_like(w) for w in self.weights]
        held = list(zip(self.weights, self.importance, anchors, strict=True))
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(x)).split(BATCH):
                loss = functional.cross_entropy(self.logits(x[rows], task, True), y[rows]) + task.penalty()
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
            drift = sum((omega * (weight - anchor) ** 2).sum().item() for weight, omega, anchor in held)
            objective = self.loss_and_accuracy(task, *task.valid)[0] + task.penalty().item() + STRENGTH * drift
            if objective < best:
                best, kept, stale = objective, [value.detach().clone() for value in trained], 0
                counted = [integral.clone() for integral in integrals] if self.options.until_best else integrals
            elif (stale := stale + 1) == PATIENCE:
                rate, stale = rate / 3, 0
        for value, at_best in zip(trained, kept, strict=True):
            value.data.copy_(at_best)
        pairs = zip(self.importance, counted, strict=True)
        self.importance = [0.5 * old + 0.5 * path.relu() / (path * path + DAMPING) for old, path in pairs]


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("seed", type=int)
    arguments.add_argument("data_dir", type=Path)
    for option, meaning in OPTIONS.items():
        arguments.add_argument(option, action="store_true", help=meaning)
    options = arguments.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # so that a seed repeats
    torch.set_flush_denormal(True)
    tasks = [Task(number, options.data_dir) for number in ORDER]
    learner, rows = Learner(tasks, options), []
    for count, task in enumerate(tasks, 1):
        learner.learn(task)
        rows.append([learner.loss_and_accuracy(seen, *seen.test)[1] for seen in tasks[:count]])
        print(f"task {count}: {np.round(rows[-1], 3)}", file=sys.stderr)
    print(np.mean([row[-1] for row in rows]), np.mean(rows[-1]), np.mean([np.mean(row) for row in rows]))
