"""The sizes of a causal language model, and the names and shapes of its published weights."""

import dataclasses
import math
from typing import Literal

HEAD = "lm_head"


@dataclasses.dataclass(frozen=True)
class Architecture:
    kind: Literal["llama", "gpt2"]
    depth: int
    width: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    context: int
    epsilon: float
    activation: str
    is_tied: bool  # Whether the output layer is the embedding.
    frequencies: tuple[float, ...] = ()  # These turn a Llama's queries and keys.
    biased: tuple[str, ...] = ()  # The linear layers whose names begin with one of these have a bias.

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each linear layer in a block."""
        width, inner = self.width, self.inner
        if self.kind == "gpt2":
            attention = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
            return attention | {"mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        return {
            "self_attn.q_proj": (width, queries),
            "self_attn.k_proj": (width, keys),
            "self_attn.v_proj": (width, keys),
            "self_attn.o_proj": (queries, width),
            "mlp.gate_proj": (width, inner),
            "mlp.up_proj": (width, inner),
            "mlp.down_proj": (inner, width),
        }

    @property
    def norms(self) -> tuple[str, str, str]:
        """The two norms of a block, and the one after the last block."""
        return (
            ("ln_1", "ln_2", "ln_f") if self.kind == "gpt2" else ("input_layernorm", "post_attention_layernorm", "norm")
        )

    @property
    def embedding(self) -> str:
        return "wte.weight" if self.kind == "gpt2" else "embed_tokens.weight"

    @property
    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """A linear layer's weight is `[inputs, outputs]` here, whichever way it is published."""
        layers = self.linear_layers
        biases = {f"{name}.bias": shape[1:] for name, shape in layers.items() if name.startswith(self.biased)}
        return {f"{name}.weight": shape for name, shape in layers.items()} | biases | self._norm_shapes(self.norms[:2])

    @property
    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {self.embedding: (self.vocabulary, self.width)} | self._norm_shapes(self.norms[2:])
        shapes |= {"wpe.weight": (self.context, self.width)} if self.kind == "gpt2" else {}
        return shapes | ({} if self.is_tied else {f"{HEAD}.weight": (self.vocabulary, self.width)})

    @property
    def parameters(self) -> int:
        return self.depth * sum(map(math.prod, self.block_shapes.values())) + sum(
            map(math.prod, self.outer_shapes.values())
        )

    @property
    def cache_bytes(self) -> int:
        """What generation keeps for each token: a key and a value in every block, in float32."""
        return 2 * self.depth * self.key_heads * self.head_size * 4

    def path(self, layer: int, name: str) -> str:
        """Return a module's or a weight's full name, as transformers has it."""
        if name.startswith(HEAD):
            return name
        return f"transformer.h.{layer}.{name}" if self.kind == "gpt2" else f"model.layers.{layer}.{name}"

    def _norm_shapes(self, names: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.kind == "gpt2" else ("weight",)
        return {f"{name}.{part}": (self.width,) for name in names for part in parts}
