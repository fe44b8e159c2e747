"""Modules as users write them, with batch norm and dropout."""

from flax import linen as nn
from flax import nnx


class LinenNet(nn.Module):
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(x))


class Scanned(nnx.Module):
    def __init__(self, width=64):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def block(rngs):
            return nnx.Sequential(nnx.Linear(width, width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.first = nnx.Linear(64, width, rngs=nnx.Rngs(0))
        self.blocks = block(nnx.Rngs(1))

    def __call__(self, x):
        h = self.first(x.reshape(len(x), -1))
        self.sow(nnx.Intermediate, "hidden", h)
        return nnx.scan(lambda h, block: nnx.relu(block(h)), out_axes=nnx.Carry)(h, self.blocks)
