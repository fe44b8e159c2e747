"""The mathematics of every method, as pure functions on arrays and pytrees.

They work under `jit`, `grad`, `vmap` and `pmap`, and need no other part of the package.
Equation numbers are those of Dinu (2019).
"""

from cl_jax.ops.closed_form import compensated_add, fecam_whitening, lda_weights, ridge_weights, unit_length
from cl_jax.ops.fisher import fisher_diagonal
from cl_jax.ops.gating import (
    context_scores,
    layer_norm,
    least_used,
    shifted_relu,
    sparse_xda,
    xda,
    xda_penalty,
    xdg_gate,
)
from cl_jax.ops.imm import drop_transfer, imm_mean, imm_mode, imm_variance, regmean
from cl_jax.ops.isolation import (
    hat_compensation,
    hat_plasticity,
    hat_slope,
    hat_sparsity,
    mutate_path,
    prune_smallest,
)
from cl_jax.ops.metrics import (
    average_accuracy,
    backward_transfer,
    forgetting,
    forgetting_ratio,
    forward_transfer,
    pooled_accuracy,
    random_accuracy,
)
from cl_jax.ops.plasticity import dormant_share, effective_rank, online_accuracy, weight_size
from cl_jax.ops.projection import gpm_basis, gpm_extend, gpm_project
from cl_jax.ops.regularization import (
    distillation_loss,
    ewc_merge,
    ewc_penalty,
    feature_distance,
    implicit_step,
    logit_distance,
    mas_importance,
    si_accumulate,
    si_importance,
    si_penalty,
)
from cl_jax.ops.rehearsal import agem_project, balanced_slots, herding_ranks, reservoir_slots

__all__ = [
    "agem_project",
    "average_accuracy",
    "backward_transfer",
    "balanced_slots",
    "compensated_add",
    "context_scores",
    "distillation_loss",
    "dormant_share",
    "drop_transfer",
    "effective_rank",
    "ewc_merge",
    "ewc_penalty",
    "feature_distance",
    "fecam_whitening",
    "fisher_diagonal",
    "forgetting",
    "forgetting_ratio",
    "forward_transfer",
    "gpm_basis",
    "gpm_extend",
    "gpm_project",
    "hat_compensation",
    "hat_plasticity",
    "hat_slope",
    "hat_sparsity",
    "herding_ranks",
    "imm_mean",
    "imm_mode",
    "imm_variance",
    "implicit_step",
    "layer_norm",
    "lda_weights",
    "least_used",
    "logit_distance",
    "mas_importance",
    "mutate_path",
    "online_accuracy",
    "pooled_accuracy",
    "prune_smallest",
    "random_accuracy",
    "regmean",
    "reservoir_slots",
    "ridge_weights",
    "shifted_relu",
    "si_accumulate",
    "si_importance",
    "si_penalty",
    "sparse_xda",
    "unit_length",
    "weight_size",
    "xda",
    "xda_penalty",
    "xdg_gate",
]
