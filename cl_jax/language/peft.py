"""Writing a run's adapters as a folder that `peft.PeftModel.from_pretrained` loads."""

import json
from pathlib import Path

import numpy as np

from cl_jax.config.schema import section_of
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.job.devices import Devices
from cl_jax.files import replacing
from cl_jax.language.config import LanguageConfig
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.pretrained import Pretrained
from cl_jax.models.language.adapters import SCALE
from cl_jax.models.language.architecture import HEAD


def export_adapter(run: Path, target: Path) -> None:
    if target.is_file() or target.suffix.lower() == ".onnx":
        raise InputError(f"a language model is exported as a folder for PEFT, which {target} cannot be")
    folder = LanguageFolder(run)
    adapters, config = serving_adapters(folder.finished()), section_of(LanguageConfig, folder.manifest["settings"])
    sizes, tensors = Pretrained(config, Devices(), folder.manifest["backbone"]).model.sizes, dict[str, np.ndarray]()
    for name, adapter in adapters.items():
        for layer, (down, up) in enumerate(zip(adapter["down"], adapter["up"], strict=True)):
            path = f"base_model.model.{sizes.path(layer, name)}"
            tensors |= {
                f"{path}.lora_A.weight": np.ascontiguousarray(down.T),
                f"{path}.lora_B.weight": np.ascontiguousarray(up.T),
            }
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.backbone,
        "revision": folder.manifest["backbone"][0] or None,
        "r": len(up),
        "lora_alpha": round(SCALE * len(up)),
        "target_modules": list(adapters),
        "fan_in_fan_out": sizes.kind == "gpt2" and list(adapters) != [HEAD],
        "inference_mode": True,
    }
    from safetensors.numpy import save

    try:
        with (
            replacing(target / "adapter_config.json") as text,
            replacing(target / "adapter_model.safetensors") as weights,
        ):
            weights.write(save(tensors, {"format": "pt"}))
            text.write(json.dumps(options, indent=2).encode() + b"\n")
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror}") from error
