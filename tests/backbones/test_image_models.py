"""Image models are read as transformers and timm read them."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.signal import correlate

import cl_jax
from tests.tiny_backbones import (
    WIDTH,
    backbone_of,
    edit,
    features_of,
    fit_classifier,
    safetensors,
    write_resnet,
    write_vit,
)

IMAGE = np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype=np.uint8)
PROCESSOR = "tiny/preprocessor_config.json"
CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073])
CLIP_STD = np.array([0.26862954, 0.26130258, 0.27577711])


def resized(height, width, filter="BILINEAR"):
    return np.asarray(Image.fromarray(IMAGE).resize((width, height), Image.Resampling[filter]), float)


def pixels_of(name, crop=True):
    preprocessing = backbone_of(name, crop).preprocessing
    return preprocessing.standardised(preprocessing.fitted(IMAGE))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, resized(224, 224) / 127.5 - 1),
        ({"size": [16, 24], "do_rescale": False}, resized(16, 24) * 2 - 1),
        ({"size": {"height": 16, "width": 24}, "rescale_factor": 0.01, "do_normalize": False}, resized(16, 24) / 100),
        ({"size": 16, "image_mean": 0.25, "image_std": 2}, (resized(16, 16) / 255 - 0.25) / 2),
        (
            {"image_processor_type": "BitImageProcessorFast", "size": 20, "crop_size": 16},
            (resized(20, 30, "BICUBIC")[2:18, 7:23] / 255 - CLIP_MEAN) / CLIP_STD,
        ),
        (
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16},
            resized(18, 27, "BICUBIC")[1:17, 5:21] / 127.5 - 1,
        ),
        ({"size": 16, "crop_pct": 0.5}, resized(16, 16) / 127.5 - 1),
    ],
)
def test_pixels_follow_the_processor_and_the_defaults_of_its_class(options, expected):
    write_vit()
    Path(PROCESSOR).unlink()
    edit(PROCESSOR, **options)
    assert_allclose(pixels_of("tiny"), expected, atol=1e-4)


def test_a_combined_processor_file_wins():
    write_vit()
    edit("tiny/processor_config.json", image_processor={"size": 24})
    assert_allclose(pixels_of("tiny"), resized(24, 24) / 127.5 - 1, atol=1e-5)


def test_timm_has_defaults_of_its_own():
    write_resnet(of_timm=True)
    expected = (resized(18, 27, "BICUBIC")[1:17, 6:22] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_allclose(pixels_of("resnet"), expected, atol=1e-5)


@pytest.mark.parametrize("of_timm", [True, False])
def test_the_resnet_matches_numpy(of_timm):
    weights = iter(np.array([*write_resnet(of_timm).values()], object).reshape(6, 6))
    stem, shortcut, *units = weights

    def unit(own, x, stride=1):
        kernels, gain, bias, mean, variance, _ = own
        padded = np.pad(x, [(kernels.shape[2] // 2,) * 2] * 2 + [(0, 0)])
        z = np.dstack([correlate(padded, kernel.transpose(1, 2, 0), "valid") for kernel in kernels])
        return (z[::stride, ::stride] - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = np.pad(unit(stem, np.asarray(pixels_of("resnet"), float), 2).clip(0), [(1, 1), (1, 1), (0, 0)])
    x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))[::2, ::2].max((3, 4))
    x = (x + unit(units[1], unit(units[0], x).clip(0))).clip(0)
    x = (unit(shortcut, x, 2) + unit(units[3], unit(units[2], x, 2).clip(0))).clip(0)
    assert_allclose(features_of("resnet", IMAGE), x.mean((0, 1)), atol=1e-4)


def test_a_resnet_that_lacks_a_block_is_refused():
    write_resnet(of_timm=False)
    edit("resnet/config.json", depths=[1, 2])
    with pytest.raises(cl_jax.InputError, match=r"incomplete.*stages\.1\.layers\.1"):
        fit_classifier("resnet")


def test_qkv_bias_decides_whether_stored_biases_count():
    weights = write_vit()
    expected = features_of("tiny", IMAGE)
    weights["encoder.layer.0.attention.attention.value.bias"] = np.ones(WIDTH)
    safetensors.save_file(weights, "tiny/model.safetensors")
    assert np.abs(features_of("tiny", IMAGE) - expected).max() > 0.1
    edit("tiny/config.json", qkv_bias=False)
    assert_allclose(features_of("tiny", IMAGE), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "options", "named"),
    [
        ("tiny/config.json", {"model_type": "dinov2_with_registers"}, "dinov2_with_registers"),
        ("tiny/config.json", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("tiny/config.json", {"num_channels": 1}, "num_channels"),
        ("tiny/config.json", {"image_size": [8, 32]}, "image_size"),
        ("tiny/adapter_config.json", {}, "adapter_config.json"),
        (PROCESSOR, {"do_resize": False}, "do_resize"),
        (PROCESSOR, {"do_pad": True}, "do_pad"),
        (PROCESSOR, {"resample": 1}, "resample"),
        (PROCESSOR, {"size": {"shortest_edge": 16, "longest_edge": 20}}, "longest_edge"),
        (PROCESSOR, {"image_processor_type": "BeitImageProcessor"}, "image_processor_type"),
        ("resnet/config.json", {"model_args": {"output_stride": 8}}, "model_args.output_stride"),
        ("resnet/config.json", {"model_args": {"act_layer": "gelu"}}, "model_args.act_layer"),
        ("resnet/config.json", {"model_args": {"global_pool": "max"}}, "model_args.global_pool"),
        ("resnet/config.json", {"pretrained_cfg": {"interpolation": "lanczos"}}, "interpolation"),
    ],
)
def test_an_option_that_is_not_supported_is_refused_by_name(file, options, named):
    write_vit()
    write_resnet(of_timm=True)
    edit(file, **options)
    with pytest.raises(cl_jax.InputError, match=re.escape(named)):
        fit_classifier(Path(file).parent.name)


@pytest.mark.parametrize(
    ("file", "options", "named"),
    [
        (PROCESSOR, {"size": 20, "do_center_crop": True, "crop_size": 16}, "crop_size"),
        (PROCESSOR, {"size": {"shortest_edge": 8}, "do_center_crop": True, "crop_size": 16}, "crop_size"),
        (PROCESSOR, {"size": {"shortest_edge": 16}}, "do_center_crop"),
        ("resnet/config.json", {"pretrained_cfg": {"input_size": [3, 16, 16], "crop_mode": "squash"}}, "crop_mode"),
    ],
)
def test_an_unsupported_crop_is_refused_only_when_cropping(file, options, named):
    write_vit()
    write_resnet(of_timm=True)
    edit(file, **options)
    assert pixels_of(Path(file).parent.name, crop=False).shape == (16, 16, 3)
    with pytest.raises(cl_jax.InputError, match=named):
        fit_classifier(Path(file).parent.name, **{"backbone.crop": True})
