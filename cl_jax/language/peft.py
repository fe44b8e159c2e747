"""Writing a run's adapters as a folder that `peft.PeftModel.from_pretrained` loads."""

import json
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np

from cl_jax.config.schema import section_of
from cl_jax.errors import InputError, RunError
from cl_jax.language.config import LanguageConfig
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.pretrained import Pretrained
from cl_jax.pretrained.language_model_files import HEAD
from cl_jax.pretrained.lora import SCALE, new_adapter
from cl_jax.pretrained.tokenizer import TEMPLATE_FILES
from cl_jax.runtime.devices import Devices
from cl_jax.storage.files import replacing

# A name that ends like this asks for one file in another format.
FILE_SUFFIXES = (
    ".bin .ckpt .ggml .gguf .gz .h5 .json .keras .npz .onnx .pkl .pt .pth .safetensors .tar .tflite .tgz .zip"
)


def export_adapter(run: Path, target: Path) -> None:
    if target.is_file() or target.suffix.lower() in FILE_SUFFIXES.split():
        raise InputError(f"a language model is exported as a folder for PEFT, which {target} cannot be")
    folder = LanguageFolder(run)
    checkpoint = folder.finished()
    adapters = serving_adapters(checkpoint)
    config = section_of(LanguageConfig, folder.facts["settings"])
    pretrained = Pretrained(config, Devices(), folder.facts["backbone"])
    architecture = pretrained.model.architecture

    tensors = {}
    has_tied_head = HEAD in adapters and architecture.tie_word_embeddings
    if has_tied_head:
        # Merging an adapter into a tied output layer would change the embedding too, so that layer is stored whole.
        head = adapters.pop(HEAD)
        if not adapters:  # PEFT wants at least one adapted layer, and this one changes nothing.
            name, (inputs, outputs) = next(iter(architecture.linear_layers.items()))
            adapters[name] = new_adapter(jax.random.key(0), architecture.num_layers, inputs, 1, outputs)
        embedding = np.asarray(pretrained.weights()[architecture.embedding], np.float32)
        tensors[f"base_model.model.{HEAD}.weight"] = embedding + SCALE * (head["down"][0] @ head["up"][0]).T
    for name, adapter in adapters.items():
        for layer, (down, up) in enumerate(zip(adapter["down"], adapter["up"], strict=True)):
            path = f"base_model.model.{architecture.path(layer, name)}"
            tensors[f"{path}.lora_A.weight"] = down.T
            tensors[f"{path}.lora_B.weight"] = up.T
    rank = len(up)
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.backbone,
        "revision": pretrained.identity.revision or None,
        "r": rank,
        "lora_alpha": round(SCALE * rank),
        "target_modules": list(adapters),
        "modules_to_save": [HEAD] if has_tied_head else None,
        "fan_in_fan_out": architecture.model_type == "gpt2" and list(adapters) != [HEAD],
        "inference_mode": True,
    }
    from safetensors.numpy import save

    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    files = {
        "adapter_model.safetensors": save(contiguous, {"format": "pt"}),
        "adapter_config.json": json.dumps(options, indent=2).encode() + b"\n",
    }
    has_learned_chat = any(task["chat"] for task in checkpoint.record["record"]["tasks"])
    if has_learned_chat and not pretrained.tokenizer.has_template:
        files[TEMPLATE_FILES["default"]] = pretrained.tokenizer.template.templates["default"].encode()
    try:
        with ExitStack() as stack:
            for name, content in files.items():
                stack.enter_context(replacing(target / name)).write(content)
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror}") from error
