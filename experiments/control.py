"""Continual reinforcement learning (Dinu, 2019, section 7.2.5): PPO on five cart-poles, with public names alone.

Each task has other physics, and mixes the four sensors by a rotation of its own. The best possible return is 500.
It needs the extra `rl`. Strengths are chosen on a seed of their own.
"""

from functools import partial
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cl_jax
from experiments.harness import Experiment, parser

ENVIRONMENT, USUAL = gymnax.make("CartPole-v1")
PHYSICS = [{}, {"force_mag": 15.0}, {"gravity": 15.0}, {"length": 1.0, "polemass_length": 0.1}, {"force_mag": 6.0}]
SENSOR_RANGES = np.array([1.0, 1.0, 0.1, 1.0])
ACTORS = 32
HORIZON = 128
ITERATIONS = 32
EPOCHS = 4
MINIBATCHES = 4
DISCOUNT = 0.99
TRACE = 0.95
CLIP = 0.2
VALUE_SCALE = 20.0
SEEDS = (0, 1, 2)
TUNING_SEED = 100
STRENGTHS = {"sgd": {}, "ewc": {"ewc.strength": (10, 100, 1000)}, "si_xda": {"si.strength": (0.1, 1, 10)}}


class Task(NamedTuple):
    number: int
    physics: Any
    rotation: np.ndarray

    def sense(self, observation: jax.Array) -> jax.Array:
        return observation / SENSOR_RANGES @ self.rotation


class Experience(NamedTuple):
    seen: jax.Array
    action: jax.Array
    log_probability: jax.Array
    advantage: jax.Array
    value: jax.Array  # the target


def make_task(number: int) -> Task:
    rotation = np.linalg.qr(np.random.RandomState(number).normal(size=(4, 4)))[0]
    return Task(number, USUAL.replace(**PHYSICS[number % len(PHYSICS)]), rotation * (-1) ** number)


def log_probability(outputs: jax.Array, batch: Experience) -> jax.Array:
    """A head has the logits of the two actions, and then the value."""
    return -optax.softmax_cross_entropy_with_integer_labels(outputs[:, :2], batch.action)


def ppo_loss(outputs: jax.Array, batch: Experience) -> jax.Array:
    """Schulman et al. (2017), eq. 9."""
    ratio = jnp.exp(log_probability(outputs, batch) - batch.log_probability)
    gain = jnp.minimum(ratio * batch.advantage, ratio.clip(1 - CLIP, 1 + CLIP) * batch.advantage)
    entropy = optax.softmax_cross_entropy(outputs[:, :2], jax.nn.softmax(outputs[:, :2]))
    return -gain - 0.01 * entropy + 0.25 * (outputs[:, 2] - batch.value) ** 2


PPO = cl_jax.Objective(ppo_loss, likelihood=log_probability, inputs=lambda batch: batch.seen)


def start(task: Task, key: jax.Array, actors: int) -> Any:
    return jax.vmap(ENVIRONMENT.reset, (0, None))(jax.random.split(key, actors), task.physics)


def play(trainer: cl_jax.Trainer, state: Any, task: Task, worlds: Any, key: jax.Array, steps: int) -> Any:
    def act(worlds: Any, key: jax.Array) -> Any:
        seen = task.sense(worlds[0])
        keys = jax.random.split(key, len(worlds[0]) + 1)
        outputs = trainer.predict(state, seen, task.number)
        action = jax.random.categorical(keys[0], outputs[:, :2])
        step = jax.vmap(ENVIRONMENT.step, (0, 0, 0, None))
        observation, world, reward, fell, timed_out, _ = step(keys[1:], worlds[1], action, task.physics)
        return (observation, world), (seen, action, outputs, reward, fell, timed_out)

    return jax.lax.scan(act, worlds, jax.random.split(key, steps))


def collect(trainer: cl_jax.Trainer, state: Any, task: Task, worlds: Any, key: jax.Array) -> tuple[Any, Experience]:
    """With generalised advantage estimates. An episode that only ran out of time keeps its value."""
    worlds, (seen, action, outputs, reward, fell, timed_out) = play(trainer, state, task, worlds, key, HORIZON)
    values = outputs[..., 2]
    last = trainer.predict(state, task.sense(worlds[0]), task.number)[:, 2]
    following = jnp.where(timed_out, values, jnp.concatenate([values[1:], last[None]]))
    errors = reward / VALUE_SCALE + DISCOUNT * ~fell * following - values

    def back(later: jax.Array, step: Any) -> Any:
        return (advantage := step[0] + DISCOUNT * TRACE * ~step[1] * later), advantage

    advantages = jax.lax.scan(back, jnp.zeros(ACTORS), (errors, fell | timed_out), reverse=True)[1]
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    batch = Experience(seen, action, values, scaled, advantages + values)
    batch, outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (batch, outputs))
    return worlds, batch._replace(log_probability=log_probability(outputs, batch))


@partial(jax.jit, static_argnums=0)
def sample(trainer: cl_jax.Trainer, state: Any, task: Task, key: jax.Array) -> Experience:
    start_key, key = jax.random.split(key)
    return collect(trainer, state, task, start(task, start_key, ACTORS), key)[1]


@partial(jax.jit, static_argnums=(0, 4))
def learn(trainer: cl_jax.Trainer, state: Any, task: Task, key: jax.Array, iterations: int = ITERATIONS) -> Any:
    """A whole task, acting and learning, is one compiled program."""

    def iterate(carry: Any, keys: jax.Array) -> Any:
        worlds, batch = collect(trainer, carry[0], task, carry[1], keys[0])
        orders = jax.vmap(lambda key: jax.random.permutation(key, ACTORS * HORIZON))(keys[1:])
        minibatches = jax.tree.map(lambda x: x[orders.reshape(EPOCHS * MINIBATCHES, -1)], batch)
        return (jax.lax.scan(trainer.step, carry[0], minibatches)[0], worlds), None

    start_key, key = jax.random.split(key)
    carry = (state, start(task, start_key, ACTORS))
    return jax.lax.scan(iterate, carry, jax.random.split(key, (iterations, 1 + EPOCHS)))[0][0]


@partial(jax.jit, static_argnums=0)
def mean_return(trainer: cl_jax.Trainer, state: Any, task: Task, key: jax.Array) -> jax.Array:
    """Of 100 new episodes, with actions drawn as in training."""
    start_key, key = jax.random.split(key)
    *_, reward, fell, timed_out = play(trainer, state, task, start(task, start_key, 100), key, 500)[1]
    ends = fell | timed_out
    return (reward * (ends.cumsum(axis=0) - ends == 0)).sum(axis=0).mean()


def make_trainer(method: str, settings: dict[str, float]) -> cl_jax.Trainer:
    rate = optax.linear_schedule(3e-3, 0, ITERATIONS * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))
    model = cl_jax.models.mlp([64, 64])
    return cl_jax.trainer(method, model, optimizer, outputs=3, objective=PPO, settings=settings, tasks=len(PHYSICS))


def run_sequence(trainer: cl_jax.Trainer, seed: int, count: int = len(PHYSICS)) -> list[list[float]]:
    """`[t][u]`: the return on task u after task t."""
    tasks = [make_task(number) for number in range(count)]
    returns = []
    state = trainer.init(jax.random.key(seed), jnp.zeros((1, 4)))
    for task in tasks:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), task.number), 4)
        # The new task has no head yet, so the last one's policy gathers its first batch.
        state = trainer.begin_task(state, sample(trainer, state, task._replace(number=int(state.task)), keys[0]))
        state = learn(trainer, state, task, keys[1])
        state = trainer.end_task(state, [sample(trainer, state, task, keys[2])])
        returns.append([round(float(mean_return(trainer, state, old, keys[3])), 1) for old in tasks[: task.number + 1]])
    return returns


def measure(method: str) -> dict[str, Any]:
    options = [{key: value} for key, values in STRENGTHS[method].items() for value in values] or [{}]
    trainers = [make_trainer(method, settings) for settings in options]
    scores = [np.mean(run_sequence(trainer, TUNING_SEED)[-1]) for trainer in trainers]
    best = int(np.argmax(scores))
    returns = [run_sequence(trainers[best], seed) for seed in SEEDS]
    return {"options": options, "tuning_returns": scores, "chosen": options[best], "returns": returns}


if __name__ == "__main__":
    parser(__doc__).parse_args()
    experiment = Experiment("control")
    for method in STRENGTHS:
        cell = experiment.cell(method, measure)
        print(method, cell["chosen"])
        for after, rows in enumerate(zip(*cell["returns"], strict=True)):
            print(f"  after task {after}:", *(f"{value:5.0f}" for value in np.mean(rows, axis=0)))
        print("  final mean of each seed:", *(f"{np.mean(rows[-1]):.0f}" for rows in cell["returns"]))
