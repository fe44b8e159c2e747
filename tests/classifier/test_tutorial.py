"""The classifier's tutorial runs as it is written, on a real text model."""

import re
import shlex

import pandas as pd
import pytest

from tests.classifier.helpers import done, saved
from tests.helpers import ROOT

TICKETS = {
    "card_arrival": ["The card is not here yet", "When will you send my card?", "My card got lost in the post"],
    "fx_rate": ["How many yen do I get?", "Your exchange rate seems wrong", "Which rate do you use for pounds?"],
    "pin": ["My PIN is blocked", "Can I change my PIN?", "The machine refuses my PIN"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_commands(cli, block):
    tickets = pd.DataFrame(
        [(text, name) for name, own in TICKETS.items() for text in own], columns=["text", "category"]
    )
    files = {"jan": tickets[:6], "feb": tickets[6:], "labelled": tickets, "customer": tickets[:1]}
    for name, frame in (files | {"new": tickets[["text"]].assign(ticket_id=range(9))}).items():
        saved(frame, f"{name}.csv")
    return [done(cli, *shlex.split(line, comments=True)[1:]) for line in block.splitlines()]


@pytest.mark.slow
def test_the_tutorial(cli):
    pytest.importorskip("tokenizers")
    exec("".join(blocks("docs/classifier-tutorial.md", "python")), {})
    (commands,) = blocks("docs/classifier-tutorial.md", "sh")
    assert "Took back change 2, learn" in run_commands(cli, commands)[-1]
