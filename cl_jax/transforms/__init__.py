"""Single methods as Optax transformations, for your own training loop.

The penalties, `ewc`, `si` and `l2_init`, each wrap an optimiser, or stand alone anywhere in an `optax.chain` that still
carries gradients. Give `update` the gradients of the task loss alone, and the parameters; the penalty is added. Call
the matching `consolidate` function when a task ends.

With SGD a stiff penalty diverges once rate times stiffness exceeds 2. Pass `sgd_rate`, the wrapped SGD's learning rate,
to divide each weight's whole gradient by `1 + rate * stiffness`. For plain SGD that is an implicit step, which is
stable at any strength; momentum and accumulation still lead to the optimum of loss plus penalty.

A line search must be wrapped, as in `ewc(optax.lbfgs())`, because a chain cannot add the penalty to its `value_fn`.

`shrink_perturb`, `redo` and `cbp` change the weights themselves, so each wraps the whole optimiser.
"""

from cl_jax.transforms.plasticity import cbp, l2_init, redo, shrink_perturb
from cl_jax.transforms.stabilisation import EWCState, SIState, consolidate_ewc, consolidate_si, ewc, si

__all__ = [
    "EWCState",
    "SIState",
    "cbp",
    "consolidate_ewc",
    "consolidate_si",
    "ewc",
    "l2_init",
    "redo",
    "shrink_perturb",
    "si",
]
