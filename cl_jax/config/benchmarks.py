"""The named benchmarks, and the settings that each starts from."""

from dataclasses import dataclass

from cl_jax.config.setting import Settings


@dataclass(frozen=True)
class Benchmark:
    """A named sequence of tasks."""

    summary: str
    sources: dict[str, int]  # Each data set's classes a task. With 0, a task has all classes and permuted pixels.
    defaults: Settings
    padding: int = 0
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # By default it is measured.
    rotated: bool = False  # Whether the pixels are turned in place of being shuffled.

    @property
    def permuted(self) -> bool:
        return 0 in self.sources.values()


_DIGITS: Settings = {"model.widths": (256, 256, 256), "epochs": 30, "train.batch_size": 32, "ewc.labels": "exact"}
_CIFAR: Settings = {"model.kind": "alexnet", "tasks": 10}
_CIFAR_CHANNELS = ((125.3, 123.0, 113.9), (63.0, 62.1, 66.7))
_MNIST: Settings = {"model.widths": (400, 400), "train.schedule": "fixed", "epochs": 4, "train.batch_size": 128}
_HSU: Settings = _MNIST | {
    "tasks": 5,
    "class_order": "natural",
    "train.optimizer": "adam",
    "train.balance_tail": False,  # PyTorch's loader batches in this way.
    "ewc.labels": "exact",
    "ewc.batches": 16,
    "si.damping": 0.1,
}

BENCHMARKS = {
    "permuted_digits": Benchmark("8x8 digits, pixels shuffled anew each task", {"digits": 0}, _DIGITS | {"tasks": 10}),
    "split_digits": Benchmark("8x8 digits, two classes a task", {"digits": 2}, _DIGITS | {"tasks": 5}),
    "cifar": Benchmark(
        "the thesis's five CIFAR-10 pairs and five CIFAR-100 twenties",
        {"cifar10": 2, "cifar100": 20},
        _CIFAR,
        normalisation=_CIFAR_CHANNELS,
    ),
    "split_cifar10": Benchmark(
        "CIFAR-10, two classes a task", {"cifar10": 2}, _CIFAR | {"tasks": 5}, normalisation=_CIFAR_CHANNELS
    ),
    "split_cifar100": Benchmark(
        "CIFAR-100, ten classes a task", {"cifar100": 10}, _CIFAR, normalisation=_CIFAR_CHANNELS
    ),
    "split_mnist": Benchmark("MNIST, two classes a task, as in Hsu et al. (2018)", {"mnist": 2}, _HSU, padding=2),
    "permuted_mnist": Benchmark(
        "MNIST, pixels shuffled anew each task", {"mnist": 0}, _MNIST | {"tasks": 10, "train.learning_rate": 0.1}
    ),
    "rotated_mnist": Benchmark(
        "MNIST, turned by a new angle each task",
        {"mnist": 0},
        _MNIST | {"tasks": 20, "train.learning_rate": 0.1, "scenario": "domain"},
        rotated=True,
    ),
    "split_fashion_mnist": Benchmark("Fashion-MNIST, like split_mnist", {"fashion_mnist": 2}, _HSU, padding=2),
}
