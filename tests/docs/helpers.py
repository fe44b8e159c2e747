"""Reading the code blocks of a Markdown page."""

import re
import shlex

from tests.helpers import ROOT

# The README's blocks that begin like this make an environment and install the package before their last command.
SETUP = "python3 -m venv"


def blocks(page):
    """Return each block's language, its file if it has one, and its code."""
    return re.findall(r'^```(\w*)(?: title="(.+)")?\n((?s:.*?))^```$', (ROOT / page).read_text(), re.MULTILINE)


def setup_commands():
    """Return the commands of the README's first experiment, and those of its tests."""
    return [[shlex.split(part) for part in code.split("&&")] for *_, code in blocks("README.md") if SETUP in code]
