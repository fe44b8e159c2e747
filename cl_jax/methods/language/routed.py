"""An adapter for each task, as the context that the model picks by itself (Dinu, 2019, sections 5.4 and 5.5)."""

from cl_jax.config.setting import COUNT, setting
from cl_jax.core.strategy import Role
from cl_jax.methods.language.base import AdapterMethod


class Routed(AdapterMethod):
    """Each task gets an adapter of its own, and a router sends each prompt to one of them or to the base model.

    It changes no step of training. With it, the folder gives every task to the trainer as a first one, so an adapter
    depends on its own task alone. `cl_jax.language.router` then learns which prompts belong to it.
    """

    waves: int = setting(2048, "random features of the router", "[1, 16384]")
    batches: int = setting(16, "batches on which an adapter's inputs are measured, for merging", COUNT)

    name = "routed"
    claims = (Role.OLD_WEIGHTS, Role.REPLAY)
