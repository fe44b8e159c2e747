"""The merge of adapters, O-LoRA and ROUGE-L, each against a dense or an exhaustive calculation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm

import cl_jax
from cl_jax.language.answers import rouge_l
from cl_jax.methods.language import OLoRA, adapter_regmean

INPUTS = 9


def random_moments(random):
    return adapter_regmean.Moments(random.randn(1, 3, INPUTS), random.rand(1, INPUTS))


def random_candidate(random):
    adapter = {"down": random.randn(1, INPUTS, 2), "up": random.randn(1, 2, 7)}
    return adapter_regmean.Candidate({"layer": adapter}, {"layer": random_moments(random)})


def dense(moments):
    return moments.factor[0].T @ moments.factor[0] + np.diag(moments.diagonal[0])


def product(adapters):
    return (adapters["layer"]["down"] @ adapters["layer"]["up"])[0]


@pytest.mark.parametrize("rank", [0, 3])
def test_the_merge_solves_the_normal_equations_and_a_lower_rank_is_the_nearest_under_the_moments(rank):
    random = np.random.RandomState(0)
    candidates = [random_candidate(random) for _ in range(3)]
    general = random_moments(random)
    matrices = [dense(candidate.moments["layer"]) for candidate in candidates]
    total = sum(matrices) + dense(general)
    total += 0.01 * np.median(np.diag(total)) * np.eye(INPUTS)
    targets = [matrix @ product(candidate.adapters) for matrix, candidate in zip(matrices, candidates, strict=True)]
    expected = np.linalg.solve(total, sum(targets))
    if rank:
        left, values, right = np.linalg.svd(sqrtm(total) @ expected)
        expected = np.linalg.solve(sqrtm(total), left[:, :rank] * values[:rank] @ right[:rank])
    merged = adapter_regmean.merge(candidates, {"layer": general}, rank)
    assert merged["layer"]["up"].shape[1] == (rank or 6)
    assert_allclose(product(merged), expected, atol=1e-5)


def test_the_moments_are_those_of_the_real_tokens_at_unit_length():
    class Embedding:
        table = np.random.RandomState(0).randn(20, INPUTS).astype("f4") * np.arange(1, 21)[:, None]

        def measure_inputs(self, adapters, base, batch, measure):
            return {"layer": jax.tree.map(lambda array: array[None], measure(jnp.array(self.table)[batch.ids.ravel()]))}

    ids = np.array([[0, 1, 2, 3, 4, 5], [19, 7, 7, -1, -1, -1]])
    batches = [adapter_regmean.Tokens(row[None], row[None]) for row in ids]
    rows = Embedding.table[ids[ids >= 0]]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    moments = adapter_regmean.measure_moments(Embedding(), {}, {}, batches)["layer"]
    assert_allclose(dense(moments), rows.T @ rows / len(rows), atol=1e-4)


def test_olora_adds_the_adapters_and_penalises_their_overlap():
    random = np.random.RandomState(0)
    first, second = (jax.tree.map(jnp.array, random_candidate(random).adapters) for _ in range(2))
    problem = cl_jax.Problem("domain", 2, 0, (), 1)
    ctx = cl_jax.Context(problem, jnp.int32(1), *[None] * 6, initial=lambda index: cl_jax.Learner({"body": second}))
    method = OLoRA(strength=3)
    learner = method.add_adapter(method.init(cl_jax.Learner({"body": first}), ctx), ctx)
    assert_allclose(product(method.deploy(learner, ctx).shared["body"]), product(first) + product(second), atol=1e-5)
    overlap = first["layer"]["down"][0].T @ second["layer"]["down"][0]
    assert_allclose(method.penalty(learner, ctx), 3 * np.abs(overlap).sum(), rtol=1e-5)


WORDS = st.lists(st.sampled_from(["a", "b", "ça", "7"]), min_size=1, max_size=7)


@given(WORDS, WORDS)
def test_rouge_l_counts_the_longest_common_subsequence_of_words(answer, right):
    def subsequences(words):
        return {chosen for length in range(len(words) + 1) for chosen in itertools.combinations(words, length)}

    longest = max(map(len, subsequences(answer) & subsequences(right)))
    assert rouge_l(", ".join(answer).upper(), " ".join(right)) == 2 * longest / (len(answer) + len(right))
