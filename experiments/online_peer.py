"""Avalanche's side of `experiments.online`. It runs in the peers' environment, and never imports cl_jax.

online_peer.py METHOD SEED DATA_DIR    prints the final accuracy of one pass over split CIFAR-10
"""

import math
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset
from avalanche.core import SupervisedPlugin
from avalanche.models import SlimResNet18
from avalanche.training import ER_ACE, ClassBalancedBuffer, GDumb, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from peer_cifar import Examples, read_task

BATCH = 10
CAPACITY = 1000
RATE = 0.1
GDUMB_EPOCHS = 5


class Cosine(SupervisedPlugin):
    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        self.step = 0

    def before_training_iteration(self, strategy: Any, **_: Any) -> None:
        progress = self.step / (GDUMB_EPOCHS * CAPACITY / BATCH - 1)
        self.step = self.step + 1
        strategy.optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * progress)) / 2


def read(data_dir: Path, pattern: str) -> list[Examples]:
    return [read_task(data_dir, f"cifar-10-batches-bin/{pattern}", task, 2) for task in range(5)]


def learner(method: str) -> Any:
    model = SlimResNet18(10)
    common = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), RATE), "train_mb_size": BATCH}
    common |= {"criterion": torch.nn.CrossEntropyLoss(), "evaluator": EvaluationPlugin(loggers=[])}
    if method == "er":
        return Naive(**common, plugins=[ReplayPlugin(CAPACITY, storage_policy=ClassBalancedBuffer(CAPACITY))])
    if method == "er_ace":
        return ER_ACE(**common, mem_size=CAPACITY, batch_size_mem=BATCH)
    return GDumb(**common, mem_size=CAPACITY, train_epochs=GDUMB_EPOCHS, plugins=[Cosine()])


@torch.inference_mode()
def accuracy(model: torch.nn.Module, tests: list[Examples]) -> float:
    images, labels = map(torch.cat, zip(*tests, strict=True))
    predicted = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(100)])
    return (predicted == labels).float().mean().item()


def run(method: str, data_dir: Path) -> float:
    tasks = [dataset(*task, task_labels=0) for task in read(data_dir, "data_batch_*")]
    strategy = learner(method)
    tests = read(data_dir, "test_batch.bin")
    for number, task in enumerate(benchmark_from_datasets(train=tasks).train_stream):
        # GDumb only stores what passes, and is trained where it is tested.
        strategy.train(task if method == "gdumb" else split_online_stream([task], BATCH), pin_memory=False)
        final = accuracy(strategy.model, tests[: number + 1])
    return final


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    method, seed, data_dir = sys.argv[1:]
    torch.manual_seed(int(seed))
    print(run(method, Path(data_dir)))
