"""The built-in methods. Pass one, or a list of them, to `cl_jax.trainer` or `cl_jax.run`.

This list is the registry: each line offers a method to the command too. The parts of a combination run in this order,
however they are given, and your own come last.
"""

# isort: off
from cl_jax.methods.baselines.sgd_f import FrozenBody as FrozenBody
from cl_jax.methods.baselines.joint import Joint as Joint
from cl_jax.methods.replay.er import ER as ER
from cl_jax.methods.replay.derpp import DERPP as DERPP
from cl_jax.methods.replay.agem import AGEM as AGEM
from cl_jax.methods.plasticity.l2_init import L2Init as L2Init
from cl_jax.methods.plasticity.shrink_perturb import ShrinkPerturb as ShrinkPerturb
from cl_jax.methods.plasticity.redo import ReDo as ReDo
from cl_jax.methods.plasticity.cbp import CBP as CBP
from cl_jax.methods.regularization.gpm import GPM as GPM
from cl_jax.methods.regularization.ewc import EWC as EWC
from cl_jax.methods.regularization.si import SI as SI
from cl_jax.methods.regularization.imm import IMM as IMM
from cl_jax.methods.regularization.regmean import RegMean as RegMean
from cl_jax.methods.gating.xdg import XdG as XdG
from cl_jax.methods.isolation.hat import HAT as HAT
from cl_jax.methods.gating.ln import LN as LN
from cl_jax.methods.gating.xda import XdA as XdA
from cl_jax.methods.gating.axda import AXdA as AXdA
from cl_jax.methods.regularization.lfl import LFL as LFL
from cl_jax.methods.regularization.lwf import LwF as LwF
from cl_jax.methods.isolation.packnet import PackNet as PackNet
from cl_jax.methods.isolation.pnn import PNN as PNN
from cl_jax.methods.isolation.pathnet import PathNet as PathNet
from cl_jax.methods.closed_form.ncm import NCM as NCM
from cl_jax.methods.closed_form.slda import SLDA as SLDA
from cl_jax.methods.closed_form.fecam import FeCAM as FeCAM
from cl_jax.methods.closed_form.ranpac import RanPAC as RanPAC
from cl_jax.methods.closed_form.ridge import Ridge as Ridge
from cl_jax.methods.regularization.mas import MAS as MAS
from cl_jax.methods.replay.er_ace import ERACE as ERACE
from cl_jax.methods.replay.icarl import ICaRL as ICaRL
from cl_jax.methods.replay.gdumb import GDumb as GDumb
from cl_jax.methods.gating.sxda import SXdA as SXdA
