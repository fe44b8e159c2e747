"""The supported architectures, and the reading of config.json with the defaults of transformers and timm."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from cl_jax.errors import InputError
from cl_jax.pretrained import bert, patches, resnet, transformer
from cl_jax.pretrained.hub import CONFIG, ModelFolder, check_options, unsupported, with_defaults
from cl_jax.pretrained.layers import Layers

Forward = Callable[[Mapping[str, Any], Layers, jax.Array], jax.Array]


class Architecture(NamedTuple):
    forward: Forward
    defaults: Mapping[str, Any]


TRANSFORMER = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}
TEXT = TRANSFORMER | {"max_position_embeddings": 512}
ARCHITECTURES = {
    "vit": Architecture(transformer.class_token, TRANSFORMER),
    "dinov2": Architecture(transformer.class_token, TRANSFORMER | {"layer_norm_eps": 1e-6, "layerscale_value": 1.0}),
    "resnet": Architecture(resnet.pooled, {"hidden_act": "relu", "depths": [3, 4, 6, 3]}),
    "bert": Architecture(bert.sentence, TEXT),
    "mpnet": Architecture(bert.sentence, TEXT),
    "roberta": Architecture(bert.sentence, TEXT | {"pad_token_id": 1}),
    "xlm-roberta": Architecture(bert.sentence, TEXT | {"pad_token_id": 1}),
}
FAMILIES = "DINOv2, ViT, ResNet, BERT, MPNet, RoBERTa and XLM-RoBERTa"
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "auto_map": (),  # It names the model's own code.
    "pruned_heads": (),
    "is_decoder": (False,),
    "is_causal": (False,),
    "add_cross_attention": (False,),
    "position_embedding_type": ("absolute",),
    "use_swiglu_ffn": (False,),
    "num_channels": (3,),
    "global_pool": ("avg",),
}

TIMM_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
# These arguments of timm's ResNet either show in the weights' shapes, or act only on the head or in training.
TIMM_FREE_ARGUMENTS = {"layers", "channels", "base_width", "block_reduce_first", "num_classes", "zero_init_last"}
TIMM_FREE_ARGUMENTS |= {"drop_rate", "drop_path_rate", "drop_block_rate"}
TIMM_DEFAULT_ARGUMENTS = {
    "in_chans": 3,
    "output_stride": 32,
    "global_pool": "avg",
    "cardinality": 1,
    "stem_width": 64,
    "stem_type": "",
    "replace_stem_pool": False,
    "down_kernel_size": 1,
    "avg_down": False,
    "act_layer": "relu",
}


def read_config(model: ModelFolder) -> dict[str, Any]:
    """Return config.json with its defaults filled in, or refuse a model that the forward passes would get wrong."""
    published = model.read(CONFIG)
    kind = published.get("model_type") or published.get("architecture")
    if kind in TIMM_DEPTHS:
        published = published | {"model_type": "resnet", "depths": _timm_depths(published)}
    elif kind not in ARCHITECTURES:
        raise InputError(f"the backbone's architecture is '{kind}', and cl_jax has the usual {FAMILIES}")
    defaults = ARCHITECTURES[published["model_type"]].defaults
    check_options(CONFIG, published, SUPPORTED | {"hidden_act": (defaults["hidden_act"],)})
    for option in ("image_size", "patch_size"):
        if isinstance(sides := published.get(option), list) and len(set(sides)) > 1:
            raise unsupported(CONFIG, option, sides)
    if model.lists("adapter_config.json"):
        raise InputError("the backbone has an adapter_config.json: merge that PEFT adapter into its weights first")
    return with_defaults(published, defaults)


def forward_pass(config: Mapping[str, Any]) -> Forward:
    kind = config["model_type"]
    return patches.pooled_responses if kind == "patches" else ARCHITECTURES[kind].forward


def _timm_depths(config: Mapping[str, Any]) -> list[int]:
    arguments = config.get("model_args") or {}
    for name, value in arguments.items():
        if name not in TIMM_FREE_ARGUMENTS and value not in (None, TIMM_DEFAULT_ARGUMENTS.get(name)):
            raise unsupported(CONFIG, f"model_args.{name}", value)
    return arguments.get("layers") or TIMM_DEPTHS[config["architecture"]]
