"""The sizes of a causal language model, and the names and shapes of its published weights."""

import dataclasses
import math
from typing import Literal

HEAD = "lm_head"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of a causal language model, and the names and shapes of its published weights."""

    model_type: Literal["llama", "gpt2"]
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    hidden_act: str
    tie_word_embeddings: bool  # With it, the output layer is the embedding.
    rope_frequencies: tuple[float, ...] = ()  # Only a Llama has these.
    biased_layers: tuple[str, ...] = ()  # The linear layers whose names begin with one of these have a bias.

    @property
    def is_gpt2(self) -> bool:
        return self.model_type == "gpt2"

    @property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The numbers of inputs and outputs of each linear layer in a block."""
        hidden = self.hidden_size
        intermediate = self.intermediate_size
        if self.is_gpt2:
            return {
                "attn.c_attn": (hidden, 3 * hidden),
                "attn.c_proj": (hidden, hidden),
                "mlp.c_fc": (hidden, intermediate),
                "mlp.c_proj": (intermediate, hidden),
            }
        queries = self.num_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        return {
            "self_attn.q_proj": (hidden, queries),
            "self_attn.k_proj": (hidden, keys),
            "self_attn.v_proj": (hidden, keys),
            "self_attn.o_proj": (queries, hidden),
            "mlp.gate_proj": (hidden, intermediate),
            "mlp.up_proj": (hidden, intermediate),
            "mlp.down_proj": (intermediate, hidden),
        }

    @property
    def attention_norm(self) -> str:
        return "ln_1" if self.is_gpt2 else "input_layernorm"

    @property
    def mlp_norm(self) -> str:
        return "ln_2" if self.is_gpt2 else "post_attention_layernorm"

    @property
    def final_norm(self) -> str:
        return "ln_f" if self.is_gpt2 else "norm"

    @property
    def embedding(self) -> str:
        return "wte.weight" if self.is_gpt2 else "embed_tokens.weight"

    @property
    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of one block's weights. A linear layer's is `[inputs, outputs]`, whichever way it is published."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (inputs, outputs) in self.linear_layers.items():
            shapes[f"{name}.weight"] = (inputs, outputs)
            if name.startswith(self.biased_layers):
                shapes[f"{name}.bias"] = (outputs,)
        return shapes | self._norm_shapes(self.attention_norm) | self._norm_shapes(self.mlp_norm)

    @property
    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights outside the blocks."""
        shapes = {self.embedding: (self.vocab_size, self.hidden_size)} | self._norm_shapes(self.final_norm)
        if self.is_gpt2:
            shapes["wpe.weight"] = (self.max_positions, self.hidden_size)
        if not self.tie_word_embeddings:
            shapes[f"{HEAD}.weight"] = (self.vocab_size, self.hidden_size)
        return shapes

    @property
    def num_parameters(self) -> int:
        in_block = sum(math.prod(shape) for shape in self.block_shapes.values())
        outside = sum(math.prod(shape) for shape in self.outer_shapes.values())
        return self.num_layers * in_block + outside

    @property
    def cache_bytes(self) -> int:
        """What generation keeps for each token: a key and a value in every block, in float32."""
        return 2 * self.num_layers * self.num_key_value_heads * self.head_dim * 4

    def path(self, layer: int, name: str) -> str:
        """Return a module's or a weight's full name, as transformers has it."""
        if name.startswith(HEAD):
            return name
        return f"transformer.h.{layer}.{name}" if self.is_gpt2 else f"model.layers.{layer}.{name}"

    def _norm_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.is_gpt2 else ("weight",)
        return {f"{name}.{part}": (self.hidden_size,) for part in parts}
