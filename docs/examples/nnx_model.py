"""Your own NNX module. Training starts from its weights, and leaves the module itself untouched."""

import optax
from flax import nnx

import cl_jax


class Features(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 8, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, images):
        return self.dropout(nnx.relu(self.norm(self.conv(images))))


options = {"model": Features(nnx.Rngs(0)), "optimizer": optax.adam(3e-3)}
results = cl_jax.run("ewc", **options, benchmark="split_digits", tasks=3, epochs=5, reference="none", out="runs/nnx")
print("accuracy", results["runs"][0]["average_accuracy"])
