"""Teaching a closed-form head a task on the host, where its sums are float64.

The head is taken out of the learner, learns as it does in a classifier, and is put back. The learner has a slot for
every class that may come, and the head only the classes that it has met.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.core.values import Learner
from cl_jax.data.tasks.corpus import equal_groups
from cl_jax.experiment.job import Job
from cl_jax.heads import Head
from cl_jax.heads.base import Parameters
from cl_jax.heads.sums import Sums
from cl_jax.heads.tuned import MOST_EVIDENCE
from cl_jax.methods.closed_form.base import ClosedForm, FeatureExtractor
from cl_jax.training.device_data import LABEL, WEIGHT, DeviceData, Pool
from cl_jax.training.state import TrainerState

BATCH_SIZE = 512  # Under a model, so many would cost memory and padding, and the run's batch size is taken.
CHUNK_SIZE = 2048  # Each chunk of examples costs a pass over a Gram matrix.


class FeatureRows(NamedTuple):
    features: np.ndarray
    slots: np.ndarray  # Each example's class, as a place in the flat `[heads, outputs]`.


def learn_head(job: Job, state: TrainerState, task: int, between_chunks: Callable[[], None]) -> TrainerState:
    """Return the state in which a closed-form head has learned the task. Any other method's state stays as it is.

    The head learns the validation examples too. `between_chunks` is called while `state` is still the one to save.
    """
    methods = job.method.of_kind(ClosedForm)
    if not methods:
        return state
    learner = state.learner
    (method,) = methods
    host = HostHead(method, learner, job.problem.blank_batch().inputs)

    sample: list[FeatureRows] = []
    for split in ("train", "valid"):
        for rows in _feature_rows(job, method, learner, task, split):
            host.add(rows)
            if sum(len(part.slots) for part in sample) < MOST_EVIDENCE:
                sample.append(rows)
            between_chunks()
    host.tune(_joined(sample), within_head=job.problem.scenario == "task")
    body = host.body()
    method_state = host.state()

    # The threshold for unknown inputs is taken after the last task, from examples that must be new to the head.
    if task + 1 == len(job.tasks) and job.has_validation:
        for earlier in range(task + 1):
            for rows in _feature_rows(job, method, learner, earlier, "valid"):
                host.add(rows, sign=-1)
                between_chunks()
        method_state["spread"] = host.spread()

    learner = learner.replace(shared=learner.shared | {"body": body}, state={method.name: method_state})
    return state._replace(learner=job.devices.put(learner))


class HostHead:
    """The head that a learner holds, with the slot of each of its classes."""

    def __init__(self, method: ClosedForm, learner: Learner, example: Any) -> None:
        self._body = learner.shared["body"]
        self._state = learner.state[method.name]
        self._shape = self._state["sums"]["counts"].shape
        self.slots = np.flatnonzero(np.asarray(self._state["sums"]["counts"]))

        width = self._body["below"].width(learner.stats, example)
        self.head: Head = method.new_head(width)
        self.head.set_inputs([str(feature) for feature in range(width)])
        self.head.sums = self._stored_sums()
        self.head.resume(self._body | self._state)

    def add(self, rows: FeatureRows, sign: int = 1) -> None:
        """Learn the examples, or with a `sign` of -1 remove them."""
        self._keep_classes(np.union1d(self.slots, rows.slots))
        self.head.add(rows.features, sign * self._members(rows))
        self._keep_classes(self.slots[self.head.sums.counts > 0.5])

    def tune(self, learned: FeatureRows, within_head: bool) -> None:
        """Let the head cross-validate on examples that it has learned, each held out together with its copies."""
        rows = FeatureRows(learned.features[:MOST_EVIDENCE], learned.slots[:MOST_EVIDENCE])
        groups = equal_groups(rows.features)
        if groups is None:
            groups = np.arange(len(rows.slots))
        _, firsts = np.unique(groups, return_index=True)
        members = np.zeros((len(firsts), len(self.slots)))
        np.add.at(members, groups, self._members(rows))
        outputs = self._shape[1]
        among = self.slots // outputs == rows.slots[0] // outputs if within_head else None
        self.head.held_out(rows.features[firsts], members, among)

    def body(self) -> Parameters:
        """Return the learner's body, with the parameters of the present sums."""
        parameters = {key: value for key, value in self.head.solved().items() if key != "spread"}
        return self._body | self._for_device(parameters)

    def spread(self) -> Parameters:
        """Return the parameters that measure novelty, for the present sums."""
        parameters = self.head.solved()
        spread = parameters["spread"] if "spread" in parameters else self.head.spread()
        return self._for_device({"solution": parameters["solution"]} | spread)

    def state(self) -> dict[str, Any]:
        """Return the method's state, with the present sums and tuning."""
        sums = self.head.sums
        by_class = {"counts": sums.counts, "sums": sums.totals}
        if sums.kind == "per class":
            by_class["grams"] = sums.grams
        rounded: dict[str, np.ndarray] = {}
        lost: dict[str, np.ndarray] = {}
        for key, rows in by_class.items():
            rounded[key], lost[key] = map(self._in_slots, _split_precision(rows))
        if sums.kind == "shared":
            rounded["gram"], lost["gram"] = _split_precision(sums.grams[0])
        tuning = {key: value.astype(self._state[key].dtype) for key, value in self.head.tuning().items()}
        return self._state | {"sums": rounded, "lost": lost} | tuning

    def _stored_sums(self) -> Sums:
        def exact(key: str, rows: Any = ...) -> np.ndarray:
            rounded, lost = (np.asarray(self._state[part][key])[rows] for part in ("sums", "lost"))
            return rounded.astype(float) + lost

        kind = self.head.sums.kind
        rows = np.unravel_index(self.slots, self._shape)
        grams = self.head.sums.grams
        if kind == "shared":
            grams = np.triu(exact("gram"))[None]
        if kind == "per class":
            grams = np.triu(exact("grams", rows))
        return Sums(kind, exact("counts", rows).round(), exact("sums", rows), grams)

    def _keep_classes(self, slots: np.ndarray) -> None:
        """Give the head a class for each of these sorted slots, and no other."""
        if not np.array_equal(slots, self.slots):
            places = np.where(np.isin(self.slots, slots), np.searchsorted(slots, self.slots), -1)
            self.head.regroup(places, len(slots))
            self.slots = slots

    def _members(self, rows: FeatureRows) -> np.ndarray:
        return (rows.slots[:, None] == self.slots).astype(float)

    def _for_device(self, parameters: Parameters) -> Parameters:
        shared = {key: np.asarray(value, np.float32) for key, value in parameters.items() if key != "solution"}
        return shared | {"solution": {key: self._in_slots(rows) for key, rows in parameters["solution"].items()}}

    def _in_slots(self, rows: np.ndarray) -> np.ndarray:
        """Put each class's row into its slot of a float32 array."""
        slotted = np.zeros((*self._shape, *rows.shape[1:]), np.float32)
        slotted[np.unravel_index(self.slots, self._shape)] = rows
        return slotted


def _split_precision(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two float32 arrays whose sum has 48 of the 53 bits of the float64 values."""
    rounded = values.astype(np.float32)
    return rounded, (values - rounded).astype(np.float32)


def _feature_rows(job: Job, method: ClosedForm, learner: Learner, task: int, split: str) -> Iterator[FeatureRows]:
    """Yield the features of one split of a task, in chunks."""
    if not len(getattr(job.tasks[task], split).rows):
        return
    problem = job.problem
    batch_size = method.batch_size or (problem.batch_size if problem.own_model else BATCH_SIZE)
    first_slot = task * problem.outputs if problem.scenario == "task" else 0
    below = learner.shared["body"]["below"]

    parts: list[FeatureRows] = []
    for pool, (index,), _ in job.feed.parts(job.batches([task], split, size=batch_size), 1):
        is_real = index[:, WEIGHT] > 0
        features = np.asarray(_features(below, learner.stats, job.data, pool, index), float)
        parts.append(FeatureRows(features[is_real], first_slot + index[is_real, LABEL]))
        if len(parts) * batch_size >= CHUNK_SIZE:
            yield _joined(parts)
            parts = []
    if parts:
        yield _joined(parts)


@jax.jit
def _features(below: FeatureExtractor, stats: Any, data: DeviceData, pool: Pool, index: jax.Array) -> jax.Array:
    batch = data.batch(pool, data.devices.shard(index), mixed=False)
    features, _ = below.features(stats, batch.inputs, batch.weight, jax.random.key(0), False)
    return data.devices.replicate(features)


def _joined(parts: list[FeatureRows]) -> FeatureRows:
    features = np.concatenate([part.features for part in parts])
    return FeatureRows(features, np.concatenate([part.slots for part in parts]))
