"""Tiny language models with random weights, in the files that Hugging Face publishes, and NumPy forms of them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import expit, softmax

SYMBOLS = "abcdefghijklmnopqrstuvwxyz0123456789 .,:=?#"
SPECIALS = ["<s>", "</s>", "<turn>"]
END = 1
VOCABULARY = 48
WIDTH = 32
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}{{ eos_token }}.{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
CONFIGS = {
    "llama": {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 100.0, "max_position_embeddings": 64},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 64},
}


def encode(text):
    return [len(SPECIALS) + SYMBOLS.index(symbol) for symbol in text]


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def write_sentencepiece_model(folder, template=None):
    """Write a Llama with a tokenizer in the form of Llama 2's. Its only longer tokens are ` y` and `=#`."""
    weights = write_model(folder, template=template)
    tokens = [*SPECIALS, *SYMBOLS.replace(" ", "▁"), "▁y", "=#"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    no_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    edit_json(
        Path(folder, "tokenizer.json"),
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        pre_tokenizer=None,
        post_processor={
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        decoder={"type": "Sequence", "decoders": [no_space, {"type": "Fuse"}, strip]},
        model={"type": "BPE", "merges": ["▁ y", "= #"], "vocab": {token: n for n, token in enumerate(tokens)}},
    )
    edit_json(Path(folder, "tokenizer_config.json"), tokenizer_class="LlamaTokenizer")
    return weights


def write_byte_model(folder, template=None):
    """Write a Llama with a token for each byte and room for long examples, so that it can show any text."""
    alphabet = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    write_model(folder, template=template, max_position_embeddings=512, vocab_size=259)
    vocabulary = {token: number for number, token in enumerate([*SPECIALS, *alphabet])}
    edit_json(Path(folder, "tokenizer.json"), model={"type": "BPE", "merges": [], "vocab": vocabulary})
    weights = load_file(Path(folder, "model.safetensors"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = 0.3 * np.random.RandomState(len(name)).randn(259, WIDTH).astype("f4")
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def write_model(folder, kind="llama", template=None, **changes):
    """Write a model whose tokens are single characters, and return its weights."""
    random = np.random.RandomState(0)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: _draw_weight(random, name, shape) for name, shape in _shapes(kind).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": kind, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": END}
    config |= CONFIGS[kind] | changes
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token} | flags for number, token in enumerate(SPECIALS)],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
        "model": {
            "type": "BPE",
            "merges": [],
            "vocab": {t: n for n, t in enumerate([*SPECIALS, *SYMBOLS.replace(" ", "Ġ"), "_", "-"])},
        },
    }
    options = {"eos_token": "</s>", "chat_template": template}
    for name, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": options}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return weights


def _draw_weight(random, name, shape):
    if len(shape) == 1:  # A norm's gain lies near 1, and a bias near 0.
        return (0.1 * random.randn(*shape) + (1 if "weight" in name else 0)).astype("f4")
    matrix = (0.3 * random.randn(*shape)).astype("f4")
    is_in_block = name.startswith(("model.layers.", "transformer.h."))
    return matrix / 3 if is_in_block else matrix


def _shapes(kind):
    if kind == "gpt2":
        layers = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
        layers |= {"ln_1": (32,), "ln_2": (32,)}
        modules = {f"h.{n}.{name}": shape for n in (0, 1) for name, shape in layers.items()}
        modules["ln_f"] = (32,)
        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        shapes |= {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
        shapes |= {"wte.weight": (48, 32), "wpe.weight": (64, 32)}
        return {f"transformer.{name}": shape for name, shape in shapes.items()}
    layers = {f"self_attn.{part}_proj": (16 if part in "kv" else 32, 32) for part in "qkvo"}
    layers |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layers |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in (0, 1) for name, shape in layers.items()}
    return shapes | {"model.norm.weight": (32,), "model.embed_tokens.weight": (48, 32), "lm_head.weight": (48, 32)}


def numpy_logits(weights, ids):
    """Run one text through the published weights in float64, one head at a time."""
    return (_gpt2 if "transformer.wte.weight" in weights else _llama)(
        {k: w.astype(float) for k, w in weights.items()}, ids
    )


def _attend(queries, keys, values):
    later = np.triu(np.full((len(queries[0]),) * 2, -np.inf), 1)
    return np.hstack(
        [softmax(q @ k.T / 8**0.5 + later, axis=1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    )


def _llama(w, ids):
    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def turned(head):
        z = (head[:, :4] + 1j * head[:, 4:]) * np.exp(1j * np.outer(range(len(ids)), 100.0 ** -(np.arange(4) / 4)))
        return np.hstack([z.real, z.imag])

    x = w["model.embed_tokens.weight"][ids]
    for at in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (np.hsplit(h @ w[f"{at}.self_attn.{part}_proj.weight"].T, 4 if part == "q" else 2) for part in "qkv")
        heads = _attend(
            [*map(turned, q)], [turned(k[head // 2]) for head in range(4)], [v[head // 2] for head in range(4)]
        )
        x = x + heads @ w[f"{at}.self_attn.o_proj.weight"].T
        gate, up = (
            norm(x, f"{at}.post_attention_layernorm") @ w[f"{at}.mlp.{part}_proj.weight"].T for part in ("gate", "up")
        )
        x = x + (gate * expit(gate) * up) @ w[f"{at}.mlp.down_proj.weight"].T
    return norm(x, "model.norm") @ w["lm_head.weight"].T


def _gpt2(w, ids):
    def norm(x, name):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w[f"{name}.weight"] + w[
            f"{name}.bias"
        ]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["transformer.wte.weight"][ids] + w["transformer.wpe.weight"][: len(ids)]
    for at in ("transformer.h.0", "transformer.h.1"):
        heads = np.hsplit(linear(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn"), 12)
        x = x + linear(_attend(heads[:4], heads[4:8], heads[8:]), f"{at}.attn.c_proj")
        h = linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
        x = x + linear(h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2, f"{at}.mlp.c_proj")
    return norm(x, "transformer.ln_f") @ w.get("lm_head.weight", w["transformer.wte.weight"]).T
