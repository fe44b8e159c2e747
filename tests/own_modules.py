"""Modules as users write them, with batch norm and dropout."""

from flax import linen as nn


class LinenNet(nn.Module):
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(x))
