"""The PyTorch side of the language experiments. It runs in an environment with transformers and peft."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def lora_model(backbone: str) -> tuple[torch.nn.Module, Callable[[torch.Tensor], None]]:
    """Return a model with cl_jax's default adapters and no dropout, and a function that descends on a loss."""
    model = transformers.AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)

    def descend(loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, descend


def step(backbone: str, rows: str, length: str, scored: str) -> None:
    """Answer each line of input with the seconds of a step. As in cl_jax, only scored tokens get logits."""
    model, descend = lora_model(backbone)
    ids = torch.randint(1000, (int(rows), int(length) + 1))
    for _ in sys.stdin:
        started = time.perf_counter()
        outputs = model(ids[:, :-1], use_cache=False, logits_to_keep=int(scored)).logits
        descend(torch.nn.functional.cross_entropy(outputs.flatten(0, 1), ids[:, -int(scored) :].flatten()))
        print(time.perf_counter() - started, flush=True)


def learn(backbone: str, source: str, out: str) -> None:
    """Train for one epoch in batches of 8, score a tenth of the texts before and after, and store the adapter."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    tokenizer.pad_token = tokenizer.eos_token
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model, descend = lora_model(backbone)
    examples = [tokenizer(json.loads(line)["text"]) for line in Path(source).read_text().splitlines()]
    held_out = round(len(examples) / 10)

    def loss(batch: list[Any]) -> torch.Tensor:
        return model(**collate(batch), use_cache=False).loss

    with torch.no_grad():
        print(loss(examples[:held_out]))
    for start in range(held_out, len(examples), 8):
        descend(loss(examples[start : start + 8]))
    with torch.no_grad():
        print(loss(examples[:held_out]))
    model.save_pretrained(out)


def generate(adapter: str, prompts: str, tokens: str) -> None:
    """Answer each line of input with the seconds that the completions take, with the adapter merged."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).merge_and_unload().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    for _ in sys.stdin:
        started = time.perf_counter()
        inputs = tokenizer(json.loads(prompts), return_tensors="pt", padding=True)
        tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False))
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (logits, score, step, learn, generate)}
    parts[sys.argv[1]](*sys.argv[2:])
