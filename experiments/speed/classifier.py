"""The classifier beside scikit-learn's boosting on tables, and beside sentence-transformers on texts."""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier

from cl_jax import Classifier
from cl_jax.data.preprocessing.factory import TEXT_BACKBONE
from experiments.speed.timing import COMMAND, alternate, compare_commands, timed, worker

PEER = Path(__file__).with_name("classifier_peer.py")
TEXT = "I was charged twice for the same payment"
MONTH = 5000


def table(rows: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return 14 columns of numbers and 4 of categories. With only two classes, boosting is at its fastest."""
    x, y = make_classification(rows, n_features=18, n_informative=10, random_state=0)
    frame = pd.DataFrame(x.round(4)).add_prefix("x")
    for name in frame.columns[:4]:
        frame[name] = pd.qcut(frame[name], 8, labels=list("abcdefgh"))
    return frame, pd.Series(y, name="y")


def compare_fit(name: str, rows: int, rounds: int) -> dict[str, Any]:
    x, y = table(rows)
    ours = timed(lambda: Classifier().fit(x, y))
    return alternate(rounds, ours=ours, peer=timed(lambda: HistGradientBoostingClassifier().fit(x, y)))


def compare_month(name: str, rounds: int) -> dict[str, Any]:
    """The classifier learns the twelfth month, and boosting is fitted again on all twelve."""
    x, y = table(12 * MONTH)
    earlier = Classifier().fit(x[:-MONTH], y[:-MONTH])

    def ours() -> float:
        model = copy.deepcopy(earlier)
        return timed(lambda: model.partial_fit(x[-MONTH:], y[-MONTH:]))()

    return alternate(rounds, ours=ours, peer=timed(lambda: HistGradientBoostingClassifier().fit(x, y)))


def compare_predict(name: str, rows: int, rounds: int) -> dict[str, Any]:
    x, y = table(50_000)
    asked = x[:rows]
    times = 100 if rows == 1 else 3
    ours = Classifier().fit(x, y)
    peer = HistGradientBoostingClassifier().fit(x, y)
    return alternate(
        rounds, ours=timed(lambda: ours.predict(asked), times), peer=timed(lambda: peer.predict(asked), times)
    )


def compare_table_command(name: str, verb: str, rows: int, rounds: int) -> dict[str, Any]:
    x, y = table(rows)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = scratch / "table.csv"
        x.assign(y=y).to_csv(source, index=False)

        def our_learn(out: Path) -> list[Any]:
            return [*COMMAND, "learn", out, source, "--label", "y"]

        def peer_learn(out: Path) -> list[Any]:
            return [sys.executable, PEER, "learn_table", source, out]

        if verb == "learn":
            return compare_commands(rounds, scratch, our_learn, peer_learn)
        subprocess.run(our_learn(scratch / "ours"), check=True, capture_output=True)
        subprocess.run(peer_learn(scratch / "peer"), check=True, capture_output=True)
        ours = [*COMMAND, "predict", scratch / "ours", source]
        peer = [sys.executable, PEER, "predict_table", source, scratch / "peer"]
        return compare_commands(rounds, scratch, lambda _: ours, lambda _: peer)


def requests(files: Path) -> pd.DataFrame:
    return pd.read_csv(files / "text" / "clinc150_train.csv").sample(2500, random_state=0)


def compare_learn_texts(name: str, options: Any, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "texts.csv")
        requests(options.files).to_csv(source, index=False)
        return compare_commands(
            rounds,
            Path(folder),
            ours=lambda out: [*COMMAND, "learn", out, source, "--text", "text", "--label", "category"],
            peer=lambda out: [options.peer_python, PEER, "learn_texts", TEXT_BACKBONE, source, out],
        )


def compare_one_text(name: str, options: Any, rounds: int) -> dict[str, Any]:
    """The peer only encodes the text."""
    frame = requests(options.files)
    model = Classifier(TEXT_BACKBONE).fit(frame.text, frame.category)
    with worker(options.peer_python, PEER, "encode", TEXT_BACKBONE, TEXT) as peer:
        return alternate(rounds, ours=timed(lambda: model.predict([TEXT]), 50), peer=peer)


def one_text_at_a_time(name: str, files: Path) -> dict[str, list[float]]:
    """Return the seconds and the memory after 100 and after 1,000 calls of `partial_fit` and `predict`."""
    frame = requests(files)
    model = Classifier(TEXT_BACKBONE).fit(frame.text[1000:], frame.category[1000:])
    later = frame[:1000].itertuples()

    def learn_and_predict() -> None:
        row = next(later)
        model.partial_fit([row.text], [row.category]).predict([TEXT])

    hundreds = [(timed(learn_and_predict, 100)(), psutil.Process().memory_info().rss) for _ in range(10)]
    seconds, memory = np.transpose([hundreds[0], hundreds[-1]]).tolist()
    return {"seconds": seconds, "bytes": memory}
