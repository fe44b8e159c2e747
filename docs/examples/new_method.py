"""A new method from outside the package: Memory Aware Synapses (Aljundi et al., 2018), on batch gradients."""

import jax
import jax.numpy as jnp

import cl_jax


class MAS(cl_jax.Strategy):
    strength: float

    def init(self, learner, ctx):
        importance = jax.tree.map(jnp.zeros_like, learner.shared)
        return learner.replace(state={"importance": importance, "anchor": learner.shared})

    def plan(self, task, problem):
        return cl_jax.Plan(after=[cl_jax.Average(self.sensitivity, self.consolidate)])

    def sensitivity(self, learner, batch, ctx):
        def size(shared):
            return batch.mean(jnp.mean(ctx.forward(batch, shared=shared).features ** 2, axis=1))

        return jax.tree.map(jnp.abs, jax.grad(size)(learner.shared))

    def consolidate(self, learner, sensitivity, ctx):
        importance = jax.tree.map(jnp.add, learner.state["importance"], sensitivity)
        return learner.replace(state={"importance": importance, "anchor": learner.shared})

    def quadratics(self, learner, ctx):
        stiffness = jax.tree.map(lambda importance: self.strength * importance, learner.state["importance"])
        return [cl_jax.Quadratic(stiffness, learner.state["anchor"])]


options = {"benchmark": "split_digits", "epochs": 5, "reference": "final", "out": "runs/mas"}
for tasks in (2, 3):  # The second call resumes the first from its checkpoint, and adds a task.
    results = cl_jax.run(MAS(strength=10.0), tasks=tasks, **options)
print("forgetting ratio", results["runs"][0]["forgetting_ratio"][-1])
print("accuracy", results["runs"][0]["average_accuracy"])
