"""Running a job's loop."""

from cl_jax.experiment.sequence import SequenceLoop


def learn_sequence(loop: SequenceLoop) -> None:
    loop.learn()


def learn_only(loop: SequenceLoop, last: int) -> None:
    loop.record["accuracy"] = loop.learn_only(last)
