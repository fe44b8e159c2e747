"""The settings of a language model's run."""

from typing import Any

from cl_jax.config.schema import SEED, Precision
from cl_jax.config.setting import AT_LEAST_ZERO, COUNT, POSITIVE, Section, declared_settings, setting, settings_by_key


class LanguageConfig(Section):
    """Everything but the method and the sources that decides a run's results."""

    name = ""

    backbone: str = setting("", "a causal language model: a Hugging Face id, or a folder")
    precision: Precision = setting("float32", "of its weights; bfloat16 halves their memory", key="backbone.precision")
    rank: int = setting(16, "the rank of the adapters", "[1, 256]", key="backbone.rank")
    layers: tuple[str, ...] = setting(
        (), "linear layers that get adapters, such as q_proj; by default all in the blocks", key="backbone.layers"
    )
    size: int = setting(
        512, "the most tokens of an example, within the model's own limit", "[4, 1e6]", key="backbone.size"
    )
    seeds: tuple[int, ...] = setting((0,), "the one seed", SEED)
    epochs: int = setting(0, "passes over a task; with 0, enough for 80 steps, but from 1 to 10", "[0, 1e4]")
    learning_rate: float = setting(2e-3, "AdamW's highest rate", POSITIVE, key="train.learning_rate")
    weight_decay: float = setting(0.0, "AdamW's weight decay", AT_LEAST_ZERO, key="train.weight_decay")
    batch_size: int = setting(8, "examples that pass through the model at once", "[1, 65536]", key="train.batch_size")
    accumulate: int = setting(1, "batches whose gradients make one step", COUNT, key="train.accumulate")
    rematerialise: bool = setting(False, "compute each block again for its gradient, to save memory", key="train.remat")
    train_per_task: int = setting(
        0, "train on a sample of this size; 0 takes all", "[0, 1e9]", key="data.train_per_task"
    )
    test_share: float = setting(
        0.1, "share of a source that is held out for testing", "[0, 0.5]", key="data.test_share"
    )
    test_per_task: int = setting(200, "the most examples that are held out", COUNT, key="data.test_per_task")
    general_tokens: int = setting(
        4096, "the most tokens of --general that are scored", COUNT, key="data.general_tokens"
    )

    def flat(self) -> dict[str, Any]:
        return {own.key: getattr(self, name) for name, own in declared_settings(type(self)).items()}


class Generation(Section):
    name = "generate"

    tokens: int = setting(128, "the most tokens of a completion", "[1, 1e5]")
    temperature: float = setting(0.0, "of the sampling; 0 always takes the likeliest token", AT_LEAST_ZERO)
    batch_size: int = setting(16, "prompts that are continued at once", "[1, 65536]")


LANGUAGE = settings_by_key(LanguageConfig)
