"""The methods for a pretrained language model with adapters. Each line offers one to `--objective language`."""

# isort: off
from cl_jax.methods.language.routed import Routed as Routed
from cl_jax.methods.language.self_distill import SelfDistill as SelfDistill
from cl_jax.methods.language.text_replay import TextReplay as TextReplay
from cl_jax.methods.language.adapter_ewc import AdapterEWC as AdapterEWC
from cl_jax.methods.regularization.si import SI as SI
from cl_jax.methods.language.adapter_imm import AdapterIMM as AdapterIMM
from cl_jax.methods.language.olora import OLoRA as OLoRA
