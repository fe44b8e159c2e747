import pandas as pd
import pytest

pytest.importorskip("tokenizers")


@pytest.fixture
def files():
    """A tiny Llama, a task that repeats a prompt's first letter, and one that repeats its second digit."""
    from tests.language.tiny import TEMPLATE, write_model

    letters = [f"{a}{b}{c}=" for a in "abcd" for b in "efghi" for c in "jklm"]
    digits = [f"{a}{b}{c}?" for a in "1234" for b in "56789" for c in "1290"]
    for name, prompts, place in (("letters", letters, 0), ("digits", digits, 1)):
        frame = pd.DataFrame({"prompt": prompts, "completion": [prompt[place] for prompt in prompts]})
        frame.to_csv(f"{name}.csv", index=False)
    return write_model("llama", template=TEMPLATE)
