"""Short runs, and a plain network against which to check them."""

import jax

from tests.internals import Trained, make_job

ONE_STEP = {"train__batch_size": 512, "epochs": 1, "train__schedule": "fixed"}


def train(method, data=None, **settings):
    return Trained(make_job(method, data, **({} if data else {"tasks": 3}) | settings))


def examples(job, task):
    rows, labels = job.tasks[task].train
    return job.data.normalise(job.feed.resident.inputs[rows], task), labels


def plain_logits(body, head, x):
    for layer in body.values():
        x = jax.nn.relu(x.reshape(len(x), -1) @ layer["kernel"] + layer["bias"])
    return x @ head["kernel"] + head["bias"]


def head_of(learner, task, classes):
    return {"kernel": learner.heads["kernel"][task, :, :classes], "bias": learner.heads["bias"][task, :classes]}
