"""The PyTorch side of `experiments.speed.language`. It runs in an environment with transformers and peft."""

import json
import resource
import statistics
import sys
import time

import numpy as np
import peft
import torch
import transformers


def logits(backbone: str, adapter: str, ids: str, out: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32).eval()
    inputs = torch.tensor(json.loads(ids))
    with torch.no_grad():
        base = model(inputs).logits.numpy()
        np.save(out, [base, peft.PeftModel.from_pretrained(model, adapter).eval()(inputs).logits.numpy()])


def step(backbone: str, rows: str, length: str, scored: str) -> None:
    """As cl_jax does, it runs the output layer only where a token is scored, and has no dropout."""
    model = transformers.AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    seconds = []
    ids = torch.randint(1000, (int(rows), int(length) + 1))
    for _ in range(8):
        started = time.perf_counter()
        outputs = model(ids[:, :-1], use_cache=False, logits_to_keep=int(scored)).logits
        torch.nn.functional.cross_entropy(outputs.flatten(0, 1), ids[:, -int(scored) :].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    print(json.dumps([statistics.median(seconds[2:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]))


if __name__ == "__main__":
    {"logits": logits, "step": step}[sys.argv[1]](*sys.argv[2:])
