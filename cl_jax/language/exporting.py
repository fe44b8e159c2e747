"""Writing a folder's adapters for other programs: as a folder for PEFT, or added to the weights for transformers."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np

from cl_jax.errors import InputError, RunError
from cl_jax.language.merging import Merger
from cl_jax.language.pretrained import Pretrained
from cl_jax.ops.trees import Params
from cl_jax.pretrained.hub import CONFIG, WEIGHTS, WEIGHTS_INDEX
from cl_jax.pretrained.language_model_files import BODY_PREFIX, HEAD
from cl_jax.pretrained.lora import SCALE, new_adapter
from cl_jax.pretrained.tokenizer import SPECIAL_TOKENS_FILE, TEMPLATE_FILES
from cl_jax.pretrained.tokenizer_classes import TOKENIZER, TOKENIZER_CONFIG
from cl_jax.storage.files import Content, replacing

ADAPTER_CONFIG = "adapter_config.json"
COPIED_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS_FILE, "generation_config.json", *TEMPLATE_FILES.values())
# A name that ends like this asks for one file in another format.
FILE_SUFFIXES = (
    ".bin .ckpt .ggml .gguf .gz .h5 .json .keras .npz .onnx .pkl .pt .pth .safetensors .tar .tflite .tgz .zip"
)

Files = Iterator[tuple[str, bytes]]


def export_model(merger: Merger, target: Path, task: str | None, rank: int, refit: int, is_whole: bool) -> list[str]:
    """Write one adapter, or a whole model that has it added. Return lines that say how it does."""
    pretrained = merger.model.pretrained
    _check_target(target, pretrained, is_whole)
    adapters = merger.adapters(task, rank, refit)
    files = _whole_model(pretrained, adapters) if is_whole else _peft_adapter(pretrained, dict(adapters))
    has_learned_chat = any(entry["chat"] for entry in merger.record["tasks"])
    try:
        with ExitStack() as stack:
            for name, content in files:
                stack.enter_context(replacing(target / name)).write(content)
            if has_learned_chat and not pretrained.tokenizer.has_template:
                template = pretrained.tokenizer.template.templates["default"]
                stack.enter_context(replacing(target / TEMPLATE_FILES["default"])).write(template.encode())
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror}") from error
    return merger.assess(adapters, task)


def _check_target(target: Path, pretrained: Pretrained, is_whole: bool) -> None:
    if target.is_file() or target.suffix.lower() in FILE_SUFFIXES.split():
        raise InputError(f"a language model is exported as a folder for PEFT, which {target} cannot be")
    if target.resolve() == pretrained.files.folder.resolve():
        raise InputError(f"{target} holds the base model, which the folder still needs: give another folder")
    # transformers would load an adapter on top of any model that lies beside it.
    if (target / (ADAPTER_CONFIG if is_whole else CONFIG)).exists():
        raise InputError(f"{target} holds {'an adapter' if is_whole else 'a whole model'}: give another folder")
    if is_whole and (target / (WEIGHTS if len(pretrained.weight_files) > 1 else WEIGHTS_INDEX)).exists():
        raise InputError(f"{target} holds another model: give another folder")


def _peft_adapter(pretrained: Pretrained, adapters: Params) -> Files:
    architecture = pretrained.model.architecture
    tensors = {}
    has_tied_head = HEAD in adapters and architecture.tie_word_embeddings
    if has_tied_head:
        # Merging an adapter into a tied output layer would change the embedding too, so that layer is stored whole.
        tensors[f"base_model.model.{HEAD}.weight"] = _tied_head(pretrained, adapters.pop(HEAD))
        if not adapters:  # PEFT wants at least one adapted layer, and this one changes nothing.
            name, (inputs, outputs) = next(iter(architecture.linear_layers.items()))
            adapters[name] = new_adapter(jax.random.key(0), architecture.num_layers, inputs, 1, outputs)
    rank = max(adapter["up"].shape[1] for adapter in adapters.values())
    for name, adapter in adapters.items():
        # A layer that is narrower than the rank needs less of it, but PEFT takes one rank for all.
        padding = ((0, rank - adapter["up"].shape[1]), (0, 0))
        for layer, (down, up) in enumerate(zip(adapter["down"], adapter["up"], strict=True)):
            path = f"base_model.model.{architecture.path(layer, name)}"
            tensors[f"{path}.lora_A.weight"] = np.pad(down.T, padding)
            tensors[f"{path}.lora_B.weight"] = np.pad(up, padding).T
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": pretrained.config.backbone,
        "revision": pretrained.identity.revision or None,
        "r": rank,
        "lora_alpha": round(SCALE * rank),
        "target_modules": list(adapters),
        "modules_to_save": [HEAD] if has_tied_head else None,
        "fan_in_fan_out": architecture.is_gpt2 and list(adapters) != [HEAD],
        "inference_mode": True,
    }
    yield "adapter_model.safetensors", _as_safetensors(tensors)
    yield ADAPTER_CONFIG, _as_json(options)


def _whole_model(pretrained: Pretrained, adapters: Params) -> Files:
    """Yield the published files, one at a time, with each adapter added to its weight in that weight's own type."""
    from safetensors.numpy import load_file

    architecture = pretrained.model.architecture
    config = pretrained.files.read(CONFIG).copy()
    config.pop("transformers_weights", None)
    places = {}
    for name, adapter in adapters.items():
        for layer in range(len(adapter["up"])):
            places[re.sub(BODY_PREFIX, "", architecture.path(layer, name)) + ".weight"] = (name, layer)
    has_tied_head = HEAD in adapters and architecture.tie_word_embeddings

    paths = pretrained.weight_files
    file_of_tensor: dict[str, str] = {}
    for number, path in enumerate(paths, start=1):
        tensors = load_file(path)
        for key, weight in tensors.items():
            if place := places.get(re.sub(BODY_PREFIX, "", key)):
                name, layer = place
                change = SCALE * adapters[name]["down"][layer] @ adapters[name]["up"][layer]
                is_transposed = name == HEAD or not architecture.is_gpt2
                tensors[key] = (weight + (change.T if is_transposed else change)).astype(weight.dtype)
        if has_tied_head:
            config["tie_word_embeddings"] = False
            tensors.pop(f"{HEAD}.weight", None)
            if number == 1:
                tensors[f"{HEAD}.weight"] = _tied_head(pretrained, adapters[HEAD]).astype(pretrained.embedding().dtype)
        file = WEIGHTS if len(paths) == 1 else f"model-{number:05}-of-{len(paths):05}.safetensors"
        file_of_tensor |= dict.fromkeys(tensors, file)
        yield file, _as_safetensors(tensors)
    if len(paths) > 1:
        yield WEIGHTS_INDEX, _as_json({"metadata": {}, "weight_map": file_of_tensor})
    yield CONFIG, _as_json(config)
    for name in filter(pretrained.files.has, COPIED_FILES):
        yield name, pretrained.files.path(name).read_bytes()


def _tied_head(pretrained: Pretrained, adapter: Params) -> np.ndarray:
    return pretrained.embedding().astype(np.float32) + SCALE * (adapter["down"][0] @ adapter["up"][0]).T


def _as_safetensors(tensors: dict[str, np.ndarray]) -> bytes:
    from safetensors.numpy import save

    return save({name: np.require(tensor, requirements="C") for name, tensor in tensors.items()}, {"format": "pt"})


def _as_json(content: Content) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
