"""Single steps by which what an earlier release stored is read."""

from pathlib import Path

import numpy as np
import pytest

import cl_jax
from cl_jax.pretrained.backbone import load_backbone
from cl_jax.storage.files import read_json, write_json
from tests.tiny_backbones import edit, first_checksum, safetensors, write_bert, write_resnet, write_vit

TEXT_FILES = ("tokenizer.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json")


@pytest.mark.parametrize(
    ("name", "files"), [("bert", TEXT_FILES), ("tiny", ["preprocessor_config.json"]), ("resnet", [])]
)
def test_a_checksum_of_the_first_version_is_accepted_until_a_file_changes(name, files):
    write_bert()
    write_vit()
    write_resnet(of_timm=True)
    edit("bert/tokenizer_config.json", do_lower_case=True)
    safetensors.save_file({"head": np.ones(2)}, f"{name}/head.safetensors")
    stored = ("", first_checksum(name, files))
    assert load_backbone(name, False, stored).checksum == stored[1]
    edit(f"{name}/config.json", note="changed")
    with pytest.raises(cl_jax.InputError, match="differ from those that the run began with"):
        load_backbone(name, False, stored)


def test_each_migration_runs_in_turn_from_the_files_own_format():
    steps = [lambda content, path, number=number: content | {"steps": [*content["steps"], number]} for number in (2, 3)]
    for written, expected in enumerate([[2, 3], [3], []]):
        write_json(Path("file.json"), {"steps": []}, steps[:written])
        assert read_json(Path("file.json"), steps)["steps"] == expected
