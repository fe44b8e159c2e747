"""Products that an accelerator must not round to TF32 or bfloat16 ask for full precision."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

from cl_jax import ops
from cl_jax.models import patches
from cl_jax.ops.calibration import platt_fit
from cl_jax.training.predicting import predict_context
from tests.helpers import CLOSED_FORMS, digit_arrays
from tests.internals import first_batch, first_state, make_job


def precisions(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        for inner in jaxprs_in_params(equation.params):
            yield from precisions(inner)


def assert_full_precision(function, *arguments):
    assert set(precisions(jax.make_jaxpr(function)(*arguments).jaxpr)) == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (patches.pooled_responses, [(2, 16, 16, 3), (256, 108), (256,)]),
        (patches.whitened_filters, [(300, 108)]),
        (lambda means: platt_fit(means, 10), [(5, 2)]),
        (lambda h, mus: ops.context_scores(h, mus, "mse"), [(2, 4), (3, 4)]),
    ],
)
def test_features_and_scores(function, shapes):
    assert_full_precision(function, *map(jnp.ones, shapes))


@pytest.mark.parametrize("method", CLOSED_FORMS)
def test_a_closed_form_heads_scores_up_to_the_logits(method):
    job = make_job(method, [digit_arrays([0, 1], 40)], **({"ranpac__width": 8} if method == "ranpac" else {}))
    state = first_state(job)

    def logits(learner):
        return (
            predict_context(job.network, job.method, state._replace(learner=learner))
            .forward(first_batch(job, 0))
            .logits
        )

    assert_full_precision(logits, state.learner)
