"""After `warm`, no request compiles."""

import jax
import pytest

import cl_jax
from tests.tiny_backbones import pictures, write_bert, write_texts, write_vit

pytest.importorskip("tokenizers")


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def fitted_with_requests(kind):
    if kind == "images":
        write_vit()
        data = pictures([0, 1])
        return cl_jax.Classifier("tiny").fit(data["x_train"], data["y_train"]), [data["x_test"][:1], data["x_test"]]
    write_bert()
    texts, labels = zip(*write_texts("texts.csv", ["fruit", "tool"], 10), strict=True)
    requests = [[texts[0] * repeats] * count for repeats in (0, 1, 3, 6, 200) for count in (1, 3)]
    return cl_jax.Classifier("bert").fit(list(texts), list(labels)), requests


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["texts", "images"])
def test_no_request_compiles_after_warming(kind, compilations):
    model, requests = fitted_with_requests(kind)
    model.save("model")
    jax.clear_caches()
    compilations.clear()
    loaded = cl_jax.Classifier.load("model").warm()
    assert compilations
    compilations.clear()
    for request in requests:
        loaded.predict(request)
        loaded.novelty(request)
    assert not compilations
