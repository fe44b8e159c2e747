"""Choosing the examples that a buffer keeps."""

import jax
import numpy as np

from cl_jax import ops


def test_a_balanced_buffer_keeps_each_classs_lowest_lots():
    random = np.random.default_rng(0)
    slots = jax.jit(ops.balanced_slots)
    labels = random.permutation([0] * 200 + [1] * 37 + [2] * 3)
    lots = random.random(240).astype(np.float32)
    kept = np.zeros(21, int)
    kept_lots = np.full(21, 2, np.float32)
    for start in range(0, 240, 8):
        new = np.append(labels[start : start + 8], 0)
        new_lots = np.append(lots[start : start + 8], np.float32(2))
        places = np.asarray(slots(kept, kept_lots, new, new_lots))
        kept[places[places < 21]] = new[places < 21]
        kept_lots[places[places < 21]] = new_lots[places < 21]
        assert np.all(kept_lots[: start + 8] <= 1) and places[-1] == 21
    for label, count in enumerate([9, 9, 3]):
        assert sorted(kept_lots[kept == label]) == sorted(lots[labels == label])[:count]


def test_herding_matches_the_papers_loop():
    random = np.random.default_rng(0)
    features = random.normal(size=(40, 5)).astype(np.float32)
    labels = random.permutation([0] * 20 + [2] * 3 + [3] * 17)
    expected = np.full(40, 6)
    for label in (0, 2):
        rows = list(np.flatnonzero(labels == label))
        chosen = []
        while len(chosen) < min(6, len(rows)):
            gaps = {
                r: np.linalg.norm(features[rows].mean(0) - features[[*chosen, r]].mean(0))
                for r in rows
                if r not in chosen
            }
            chosen.append(min(gaps, key=gaps.get))
        expected[chosen] = range(len(chosen))
    assert ops.herding_ranks(features, labels, 3, 6).tolist() == expected.tolist()
