"""The steps from each released format of a classifier's version to the next."""

import hashlib
import json
from collections.abc import Callable, Sequence

import numpy as np

from cl_jax.storage.digests import combined, digest_of, ranks_among_equals
from cl_jax.storage.files import Content

Arrays = dict[str, np.ndarray]


def _note_how_rows_were_learned(facts: Content, arrays: Arrays) -> tuple[Content, Arrays]:
    """Format 2 gives each example an id and a reading, and knows a table's categories by digests.

    In format 1 all rows were read alike, and every category had a feature until its column was full.
    """
    kind, inputs = facts["inputs"]
    digests = arrays["ledger/digests"]
    ids = digests
    if kind == "table" or (kind == "arrays" and inputs["kind"] != "images"):
        keys = combined(digests, arrays["ledger/sources"])
        ids = combined(keys, ranks_among_equals(keys))
    zeros = np.zeros(len(digests), np.uint64)
    arrays = arrays | {"ledger/ids": ids, "ledger/others": zeros, "ledger/readings": zeros}
    if kind == "arrays":
        arrays["inputs/sizes"] = np.zeros(0, int)
    if kind != "table":
        return facts, arrays

    head_name, head = facts["head"]
    features = []
    names = []
    for (column, part), name in zip(inputs["features"], head["names"], strict=True):
        column_key, share, _ = json.loads(name)
        value = combined(np.array([digest_of(part.encode())], np.uint64), digest_of(column_key.encode()))
        seed = hashlib.sha256(name.encode()).hexdigest()
        features.append([column, share, int(value[0]), seed, not len(digests)])
        names.append(json.dumps([column_key, share, seed]))
    readings = [[0, [inputs["schema"], inputs["columns"]]]]
    inputs = inputs | {"features": features, "readings": readings}
    # A model with no example is a shard, or has forgotten all. It keeps its decisions, as it did.
    inputs["is_settled"] = not len(digests)
    arrays |= {f"inputs/rare/{key}": zeros[:0] for key in ("ids", "columns", "values", "spellings")}
    return facts | {"inputs": [kind, inputs], "head": [head_name, head | {"names": names}]}, arrays


# Each step takes a version's facts and arrays, and returns them in the next format.
STEPS: Sequence[Callable[[Content, Arrays], tuple[Content, Arrays]]] = (_note_how_rows_were_learned,)
