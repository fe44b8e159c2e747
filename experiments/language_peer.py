"""The PyTorch side of the language experiments. It runs in an environment with transformers and peft."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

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


@torch.no_grad()
def score(adapter: str) -> None:
    """Print an adapter's loss and exact answers on the `examples.json` beside it, and its answers to the questions."""
    backbone = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    base = transformers.AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().eval()
    given = json.loads(Path(adapter, "examples.json").read_text())

    def as_prompt(question: str) -> str:
        if not tokenizer.chat_template:
            return question
        turns = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    tasks = {}
    for name, pairs in given["tasks"].items():
        losses = []
        exact = []
        for question, answer in pairs:
            ids = torch.tensor(tokenizer.encode(as_prompt(question) + answer + tokenizer.eos_token))
            count = len(ids) - len(tokenizer.encode(as_prompt(question)))
            outputs = model(ids[None, :-1], logits_to_keep=count).logits[0]
            losses += torch.nn.functional.cross_entropy(outputs, ids[-count:], reduction="none").tolist()
            exact.append(bool((outputs.argmax(1) == ids[-count:]).all()))
        tasks[name] = {"loss": statistics.mean(losses), "exact": statistics.mean(exact)}
    answers = []
    for question in given["questions"]:
        ids = torch.tensor([tokenizer.encode(as_prompt(question))])
        answers.append(tokenizer.decode(model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]))
    print(json.dumps({"tasks": tasks, "answers": answers}))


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
    {"logits": logits, "score": score, "step": step}[sys.argv[1]](*sys.argv[2:])
