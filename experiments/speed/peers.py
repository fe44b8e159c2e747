"""The PyTorch side of the speed benchmark. It runs in its own environment, and never imports cl_jax.

peers.py KIND METHOD DATA.npz      answers each line of input with the seconds that one training step took;
                                   KIND is avalanche, eager or compiled
peers.py resnet FORMAT WIDTH BATCH STEPS    the same for ResNet-18, in one of PyTorch's memory formats
peers.py features NAME             the same for one image or text through a backbone
peers.py onnx NAME                 the same in ONNX Runtime
peers.py split_mnist DATA_DIR      one whole run of Avalanche's EWC
"""

import gzip
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH = 64
RATE = 0.05
SCALES = (1, 1 / 2, 1 / 4, 1 / 32, 1 / 32)


class XdA(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.phi = nn.Parameter(torch.zeros(shape))
        self.register_buffer("mu", torch.zeros(shape))

    def forward(self, z: Tensor) -> Tensor:
        h = functional.layer_norm(z, self.mu.shape)
        self.mu.lerp_(h.detach().mean(0), 0.01)
        return h * (h >= self.phi)


def alexnet(activation: Callable[..., nn.Module]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, width, kernel, side, rate in ((3, 64, 4, 29, 0.2), (64, 128, 3, 12, 0.2), (128, 256, 2, 5, 0.5)):
        layers += [nn.Conv2d(inputs, width, kernel), activation(width, side, side), nn.Dropout(rate), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for inputs in (1024, 2048):
        layers += [nn.Linear(inputs, 2048), activation(2048), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(2048, 20))


def plain_steps(kind: str, method: str, x: Tensor, y: Tensor) -> Callable[[], float]:
    """The same mathematics as cl_jax, in place wherever PyTorch allows, and with channels last where that is faster."""
    model = alexnet(XdA if method == "si_xda" else lambda *shape: nn.ReLU(inplace=True))
    if method != "si_xda":
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    gates = [layer for layer in model if isinstance(layer, XdA)]
    weights = [weight for name, weight in model.named_parameters() if not name.endswith("phi")]
    # The implicit step's factor is constant within a task.
    memory = [(torch.zeros_like(w), w.detach().clone(), torch.full_like(w, 1e-3)) for w in weights]

    def loss(inputs: Tensor, labels: Tensor) -> Tensor:
        entropy = functional.cross_entropy(model(inputs), labels)
        distances = (scale * (gate.phi - gate.mu).abs().sum() for scale, gate in zip(SCALES, gates, strict=False))
        return entropy + 10 * sum(1000 / (distance + 1000) for distance in distances)

    @torch.no_grad()
    def descend(grads: list[Tensor]) -> None:
        for weight, grad, (omega, anchor, pull) in zip(weights, grads, memory, strict=True):
            if method == "ewc":
                weight.add_(grad, alpha=-RATE).lerp_(anchor, pull)
            else:
                update = weight.add(grad, alpha=-RATE).lerp_(anchor, pull).sub_(weight)
                weight.add_(update)
                omega.addcmul_(grad, update, value=-1)

    if kind != "eager":
        loss = torch.compile(loss)
        descend = torch.compile(descend)
    batches = list(zip(x.split(BATCH), y.split(BATCH), strict=True))

    def measure() -> float:
        started = time.perf_counter()
        for inputs, labels in batches:
            model.zero_grad()
            loss(inputs, labels).backward()
            descend([weight.grad for weight in weights])
            for gate in gates:
                gate.phi.data.sub_(gate.phi.grad, alpha=RATE)
        return (time.perf_counter() - started) / len(batches)

    return measure


def resnet_steps(layout: str, width: int, batch: int, steps: int) -> Callable[[], float]:
    from avalanche.models import SlimResNet18

    model = SlimResNet18(20, width).to(memory_format=getattr(torch, layout))
    x = torch.randn(batch, 3, 32, 32).contiguous(memory_format=getattr(torch, layout))
    y = torch.randint(20, [batch])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def measure() -> float:
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return (time.perf_counter() - started) / steps

    return measure


def features(name: str, in_onnx: bool) -> Callable[[], float]:
    import timm
    import transformers

    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
    else:
        model = transformers.AutoModel.from_pretrained(name)
    layout = {"memory_format": torch.channels_last if "resnet" in name else torch.contiguous_format}
    inputs = torch.ones(32, 32, dtype=torch.long) if "MiniLM" in name else torch.zeros(8, 3, 224, 224).to(**layout)
    run = onnx_runtime(model.eval(), inputs) if in_onnx else model.eval().to(**layout)

    @torch.inference_mode()
    def measure() -> float:
        started = time.perf_counter()
        run(inputs)
        return (time.perf_counter() - started) / len(inputs)

    return measure


def onnx_runtime(model: nn.Module, inputs: Tensor) -> Callable[[Tensor], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or its threads would slow the next side.
    exported = torch.onnx.export(model, (inputs,), verbose=False).model_proto
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x.numpy()})


def avalanche_strategy(method: str, model: nn.Module, optimizer: torch.optim.Optimizer, **options: Any) -> Any:
    from avalanche.training import EWC, SynapticIntelligence
    from avalanche.training.plugins import EvaluationPlugin

    kind, strength = (EWC, {"ewc_lambda": 100}) if method == "ewc" else (SynapticIntelligence, {"si_lambda": 0.1})
    silent = EvaluationPlugin(loggers=[])
    return kind(
        model=model, optimizer=optimizer, criterion=nn.CrossEntropyLoss(), evaluator=silent, **strength, **options
    )


def experiences(tasks: list[tuple[Tensor, Tensor]]) -> Any:
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import AvalancheDataset

    return benchmark_from_datasets(
        train=[AvalancheDataset(torch.utils.data.TensorDataset(*task)) for task in tasks]
    ).train_stream


def avalanche_steps(method: str, x: Tensor, y: Tensor) -> Callable[[], float]:
    """Steps of the second task, so that one penalty is active. Avalanche's data loading is not counted."""
    from avalanche.core import SupervisedPlugin

    class Stopwatch(SupervisedPlugin):
        def before_training_iteration(self, strategy: Any, **_: Any) -> None:
            self.started = time.perf_counter()

        def after_training_iteration(self, strategy: Any, **_: Any) -> None:
            seconds.append(time.perf_counter() - self.started)

    seconds: list[float] = []
    model = alexnet(lambda *shape: nn.ReLU())
    strategy = avalanche_strategy(method, model, torch.optim.SGD(model.parameters(), 1e-3), train_mb_size=BATCH)
    first, second = experiences([(x[:BATCH], y[:BATCH]), (x, y)])
    strategy.train(first)
    strategy.plugins.append(Stopwatch())
    strategy._after_training_exp = lambda **_: None  # stay in the second task, with no further consolidation

    def measure() -> float:
        seconds.clear()
        strategy.train(second)
        return float(np.mean(seconds))

    return measure


def split_mnist(data_dir: Path) -> None:
    """Hsu et al.'s protocol in the domain scenario, on 90% of the training images, tested after each task."""

    def read(prefix: str) -> list[tuple[Tensor, Tensor]]:
        def idx(kind: str, header: int) -> Tensor:
            content = gzip.decompress((data_dir / f"{prefix}-{kind}-ubyte.gz").read_bytes())
            return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

        images = idx("images-idx3", 16).reshape(-1, 28, 28)
        labels = idx("labels-idx1", 8).long()
        keep = len(labels) * 9 // 10 if prefix == "train" else None
        images = (functional.pad(images[:keep], (2, 2, 2, 2)).flatten(1) / 255 - 0.1) / 0.2752
        labels = labels[:keep]
        return [(images[labels // 2 == task], labels[labels // 2 == task] % 2) for task in range(5)]

    model = nn.Sequential(nn.Linear(1024, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 2))
    options = {"train_mb_size": 128, "eval_mb_size": 128, "train_epochs": 4}
    strategy = avalanche_strategy("ewc", model, torch.optim.Adam(model.parameters()), **options)
    tests = experiences(read("t10k"))
    for number, experience in enumerate(experiences(read("train"))):
        strategy.train(experience)
        strategy.eval(tests[: number + 1])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kind, name, *data = sys.argv[1:]
    if kind == "split_mnist":
        sys.exit(split_mnist(Path(name)))
    if kind in ("features", "onnx"):
        measure = features(name, kind == "onnx")
    elif kind == "resnet":
        measure = resnet_steps(name, *map(int, data))
    else:
        arrays = np.load(data[0])
        x = torch.tensor(arrays["x"]).permute(0, 3, 1, 2).contiguous()
        y = torch.tensor(arrays["y"]).long()
        measure = avalanche_steps(name, x, y) if kind == "avalanche" else plain_steps(kind, name, x, y)
    for _ in sys.stdin:
        print(measure(), flush=True)
