"""What a scikit-learn user would run in place of the classifier's commands. It never imports cl_jax."""

import pickle
import sys
import timeit
from pathlib import Path

import pandas as pd


def read_table(path: str) -> pd.DataFrame:
    frame = pd.read_csv(path)
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


def learn_table(table: str, out: str) -> None:
    from sklearn.ensemble import HistGradientBoostingClassifier

    frame = read_table(table)
    Path(out).write_bytes(pickle.dumps(HistGradientBoostingClassifier().fit(frame.drop(columns="y"), frame.y)))


def predict_table(table: str, model: str) -> None:
    predictions = pickle.loads(Path(model).read_bytes()).predict(read_table(table).drop(columns="y"))
    print(pd.Series(predictions).to_csv())


def learn_texts(backbone: str, table: str, out: str) -> None:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    frame = pd.read_csv(table)
    features = SentenceTransformer(backbone).encode(frame.text.tolist())
    Path(out).write_bytes(pickle.dumps(LogisticRegression(C=30, max_iter=1000).fit(features, frame.category)))


def encode(backbone: str, text: str) -> None:
    """Answer each line of input with the seconds that one text's features take."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(backbone)
    for _ in sys.stdin:
        print(pd.Series(timeit.repeat(lambda: model.encode([text]), number=1, repeat=50)).median(), flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (learn_table, predict_table, learn_texts, encode)}
    parts[sys.argv[1]](*sys.argv[2:])
