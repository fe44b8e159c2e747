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
LLAMA = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "max_position_embeddings": 64,
}
WINDOW = 5
# These have what sets each family apart from a Llama, in the spelling of the published files.
FAMILIES = {
    "mistral": LLAMA | {"sliding_window": WINDOW},
    "qwen2": LLAMA | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": LLAMA | {"head_dim": 8, "use_sliding_window": False, "sliding_window": WINDOW},
    "gemma3_text": LLAMA
    | {"head_dim": 8, "sliding_window": WINDOW, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
    | {"rope_local_base_freq": 10.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
}
CONFIGS = {"llama": LLAMA, "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 64}, **FAMILIES}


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
    if kind in ("qwen3", "gemma3_text"):
        layers |= {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
    if kind == "gemma3_text":
        layers |= {"pre_feedforward_layernorm": (32,), "post_feedforward_layernorm": (32,)}
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in (0, 1) for name, shape in layers.items()}
    if kind == "qwen2":
        biased = [f"self_attn.{part}_proj" for part in "qkv"]
        shapes |= {f"model.layers.{n}.{name}.bias": layers[name][:1] for n in (0, 1) for name in biased}
    shapes |= {"model.norm.weight": (32,), "model.embed_tokens.weight": (48, 32)}
    return shapes if kind == "gemma3_text" else shapes | {"lm_head.weight": (48, 32)}


def numpy_logits(weights, ids, kind="llama"):
    """Run one text through the published weights in float64, one head at a time."""
    weights = {name: weight.astype(float) for name, weight in weights.items()}
    return _gpt2(weights, ids) if "transformer.wte.weight" in weights else _llama(weights, ids, kind)


def _attend(queries, keys, values, window=np.inf, scale=8**-0.5):
    distances = np.subtract.outer(*[np.arange(len(queries[0]))] * 2)
    hidden = np.where((distances < 0) | (distances >= window), -np.inf, 0)
    heads = zip(queries, keys, values, strict=True)
    return np.hstack([softmax(scale * q @ k.T + hidden, axis=1) @ v for q, k, v in heads])


def _llama(w, ids, kind):
    is_gemma = kind == "gemma3_text"

    def norm(x, name):
        if f"{name}.weight" not in w:
            return x
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-5) * (w[f"{name}.weight"] + is_gemma)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def turned(head, frequencies):
        z = (head[:, :4] + 1j * head[:, 4:]) * np.exp(1j * np.outer(range(len(ids)), frequencies))
        return np.hstack([z.real, z.imag])

    x = w["model.embed_tokens.weight"][ids] * (WIDTH**0.5 if is_gemma else 1)
    for number in (0, 1):
        layer = f"model.layers.{number}"
        slides = kind == "mistral" or (kind, number) in (("qwen2", 1), ("gemma3_text", 0))
        frequencies = 100.0 ** -(np.arange(4) / 4)
        if is_gemma:
            frequencies = 10.0 ** -(np.arange(4) / 4) if slides else frequencies / 4

        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (np.hsplit(linear(h, f"{layer}.self_attn.{part}_proj"), 4 if part == "q" else 2) for part in "qkv")
        queries = [turned(norm(head, f"{layer}.self_attn.q_norm"), frequencies) for head in q]
        keys = [turned(norm(k[head // 2], f"{layer}.self_attn.k_norm"), frequencies) for head in range(4)]
        values = [v[head // 2] for head in range(4)]
        heads = _attend(queries, keys, values, WINDOW if slides else np.inf, (20 if is_gemma else 8) ** -0.5)
        attended = linear(heads, f"{layer}.self_attn.o_proj")
        if is_gemma:
            x = x + norm(attended, f"{layer}.post_attention_layernorm")
            h = norm(x, f"{layer}.pre_feedforward_layernorm")
        else:
            x = x + attended
            h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        gated = (_gelu(gate) if is_gemma else gate * expit(gate)) * linear(h, f"{layer}.mlp.up_proj")
        x = x + norm(linear(gated, f"{layer}.mlp.down_proj"), f"{layer}.post_feedforward_layernorm")
    return norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T


def _gelu(x):
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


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
        x = x + linear(_gelu(h), f"{at}.mlp.c_proj")
    return norm(x, "transformer.ln_f") @ w.get("lm_head.weight", w["transformer.wte.weight"]).T
