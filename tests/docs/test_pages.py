"""The code in the README and the manual runs as it is written. A block of the language `text` only shows something."""

import re
import shlex
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.docs.helpers import SETUP, blocks
from tests.helpers import ROOT

RUNNABLE = ("experiment-tutorial", "loop-tutorial", "loop", "own-models", "api", "language", "plasticity")


def run_command(cli, line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "cl-jax"
    if arguments[0] == "export" and not find_spec("onnx"):
        pytest.skip("the export needs the extra `onnx`")
    status, _, errors = cli(*arguments)
    assert status == 0, f"{line}\n{errors}"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_every_block_of_a_page_runs_in_order(page, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # The command adds the working folder to it.
    run_page(page, cli, monkeypatch)


@pytest.mark.slow
def test_the_language_tutorial_learns_both_tasks_on_a_real_model_and_keeps_its_chat(cli, monkeypatch):
    pytest.importorskip("tokenizers")
    names = run_page("docs/language-tutorial.md", cli, monkeypatch)
    ticket, order, greeting = names["answers"]
    assert names["tasks"] == ["tickets", "orders", "base"]
    assert ticket in names["teams"].values() and re.fullmatch(r"We will send \d (cups|pens|hats)\.", order)
    assert [greeting] == names["bot"](names["prompts"][2:], task="base") and len(greeting.split()) > 3


def run_page(page, cli, monkeypatch):
    names = {"__name__": "__main__"}
    assert blocks(page)
    for language, file, code in blocks(page):
        if file:
            Path(file).write_text(code)
            monkeypatch.delitem(sys.modules, Path(file).stem, raising=False)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "sh" and SETUP not in code:
            for line in code.splitlines():
                run_command(cli, line)
    return names


def test_the_readme_installs_only_extras_that_exist():
    """pip only warns about an unknown extra, so CI would not fail when it runs the README's commands."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"'\.\[([\w,]+)\]'", (ROOT / "README.md").read_text())
    assert "test" in named and set(",".join(named).split(",")) <= extras.keys()


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/performance.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*(?:\.py|/))`", (ROOT / page).read_text())
    assert named and [name for name in named if not (ROOT / "cl_jax" / name).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_the_links_outside_the_manual_lead_to_files(page):
    """MkDocs checks the links inside it."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text())
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []
