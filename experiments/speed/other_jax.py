"""cl_jax's side of a comparison, for an environment with another version of JAX. It answers as `peers.py` does.

other_jax resnet SIZE DATA_DIR
other_jax features NAME
"""

import sys

from cl_jax.runtime.process import tune_process
from experiments.speed.backbones import our_features
from experiments.speed.steps import RESNETS, Stepper
from experiments.speed.timing import answer

if __name__ == "__main__":
    tune_process()
    kind, name, *data_dir = sys.argv[1:]
    if kind == "resnet":
        measure = Stepper.on_cifar("sgd", *data_dir, *RESNETS[name]).step_seconds
    else:
        measure = our_features(name)
    answer(measure)
