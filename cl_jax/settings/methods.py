"""The methods: the parts that they are made of, and each part's settings."""

import re
from dataclasses import dataclass, field

from cl_jax.errors import unknown
from cl_jax.settings.setting import AT_LEAST_ZERO, POSITIVE, SHARE, Setting, Settings, normal_name


@dataclass(frozen=True)
class Part:
    summary: str
    strategy: str  # module.Class under cl_jax.strategies
    sections: tuple[str, ...] = ()  # whose settings become the strategy's fields
    fixed: Settings = field(default_factory=dict)


# Parts run in this order, however they are typed.
PARTS = {
    "sgd_f": Part("only the head learns after the first task", "sgd_f.FrozenBody"),
    "joint": Part("retrains on all tasks so far", "joint.Joint"),
    "er": Part("experience replay", "er.ER", ("er",)),
    "derpp": Part("replay of labels and logits", "derpp.DERPP", ("derpp",)),
    "agem": Part("projects gradients that oppose stored examples", "agem.AGEM", ("agem",)),
    "ewc": Part("Elastic Weight Consolidation", "ewc.EWC", ("ewc",)),
    "si": Part("Synaptic Intelligence", "si.SI", ("si",)),
    "imm_mean": Part("averages the tasks' weights", "imm.IMM", ("imm",)),
    "imm_mode": Part("averages them by Fisher information", "imm.IMM", ("imm",), {"mode": True}),
    "xdg": Part("a random gate per task", "xdg.XdG", ("xdg",)),
    "hat": Part("Hard Attention to the Task", "hat.HAT", ("hat",)),
    "ln": Part("layer norm before ReLU, the control for XdA", "ln.LN"),
    "xda": Part("Context-Dependent Activations", "xda.XdA", ("xda",)),
    "1xda": Part("XdA with one context for all tasks", "xda.XdA", ("xda",), {"single": True}),
    "axda": Part("XdA that infers the task, by absolute difference", "axda.AXdA", ("xda", "axda"), {"metric": "abs"}),
    "cos_axda": Part("the same by cosine similarity", "axda.AXdA", ("xda", "axda"), {"metric": "cos"}),
    "mse_axda": Part("the same by squared error", "axda.AXdA", ("xda", "axda"), {"metric": "mse"}),
    "lfl": Part("Less-Forgetting Learning", "lfl.LFL", ("lfl",)),
    "lwf": Part("Learning without Forgetting", "lwf.LwF", ("lwf",)),
    "packnet": Part("prunes and freezes weights", "packnet.PackNet", ("packnet",)),
    "pnn": Part("a new column per task", "pnn.PNN", ("pnn",)),
    "pathnet": Part("evolves and freezes a path of modules", "pathnet.PathNet", ("pathnet",)),
}
SUFFIXES = ("xda", "1xda", "axda", "cos_axda", "mse_axda", "xdg", "ln")
METHODS: dict[str, tuple[str, ...]] = {
    "sgd": (),
    **{name: (name,) for name in PARTS},
    **{f"{base}_{suffix}": (base, suffix) for base in ("ewc", "si") for suffix in SUFFIXES},
}

_LABELS = Setting("sampled", "whose likelihood the Fisher takes", ("exact", "sampled", "empirical"))
_BATCHES = Setting(0, "batches that the Fisher is estimated on; 0: all", "[0, 1e9]")
_CAPACITY = Setting(1100, "examples stored", "[1, 1e7]")

METHOD_SETTINGS = {
    "ewc.strength": Setting(100.0, "weight of the penalty", AT_LEAST_ZERO),
    "ewc.labels": _LABELS,
    "ewc.batches": _BATCHES,
    "ewc.online": Setting(False, "decay the Fisher, and anchor at the latest weights"),
    "ewc.decay": Setting(0.9, "online EWC's factor on the old Fisher", "[0, 1]"),
    "si.strength": Setting(0.1, "weight of the penalty", AT_LEAST_ZERO),
    "si.damping": Setting(1e-3, "xi, added to the squared displacement", POSITIVE),
    "xda.strength": Setting(10.0, "lambda2, the weight of the penalty that trains the thresholds", AT_LEAST_ZERO),
    "xda.gamma": Setting(1000.0, "the distance at which that penalty halves", POSITIVE),
    "xda.momentum": Setting(0.99, "of the running mean mu", "[0, 1]"),
    "xda.scales": Setting((1.0,), "weight of each layer's distance; the last repeats", AT_LEAST_ZERO, float),
    "xda.layer_norm": Setting(True, "normalise before the gate"),
    "xda.shifted": Setting(False, "use max(h - phi, 0) as the gate"),
    "xda.pooled": Setting(False, "one reciprocal of the summed distances, as in the author's code"),
    "axda.compare": Setting(False, "also evaluate the other two metrics, and with the task given"),
    "xdg.share": Setting(0.8, "share of each layer that a task silences", SHARE),
    "hat.strength": Setting(0.75, "weight of the sparsity penalty", AT_LEAST_ZERO),
    "hat.max_slope": Setting(400.0, "the sigmoid's slope at an epoch's end and at test time", "[1, 1e4]"),
    "hat.slope_clip": Setting(50.0, "bound on slope times embedding in the compensation", "(0, 60]"),
    "hat.embedding_clip": Setting(6.0, "bound on the embeddings", "(0, 60]"),
    "hat.exhaust": Setting(0.0, "stress test: share of units marked as used after the first task", SHARE),
    "hat.protect_last": Setting(0, "stress test: protect only so many latest tasks; 0: all", "[0, 1e9]"),
    "packnet.prune": Setting(0.75, "share of a task's weights handed on to the next", "(0, 1)"),
    "packnet.retrain": Setting(0.5, "share of the epochs for retraining", "(0, 1]"),
    "pnn.width": Setting(0.5, "a column's width, as a share of the model's", "(0, 16]"),
    "pathnet.width": Setting(0.258, "a module's width, as a share of the model's", "(0, 16]"),
    "pathnet.modules": Setting(16, "modules in each layer", "[1, 1024]"),
    "pathnet.active": Setting(3, "modules of each layer on a path", "[1, 1024]"),
    "pathnet.generations": Setting(20, "the most tournaments that a task gets", "[1, 1e4]"),
    "pathnet.within_epochs": Setting(True, "hold no more tournaments than half of the epochs allow", before=False),
    "lfl.strength": Setting(0.05, "weight of the feature distance", AT_LEAST_ZERO),
    "lwf.strength": Setting(1.0, "weight of the distillation", AT_LEAST_ZERO),
    "lwf.temperature": Setting(2.0, "softens both predictions", POSITIVE),
    "lwf.weight_decay": Setting(5e-4, "on the body", AT_LEAST_ZERO),
    "lwf.warm_up": Setting(0.25, "share of the epochs for the new head alone", "[0, 1]"),
    "lwf.as_replay": Setting(False, "in a shared head, count it once per old task, with a target of 0 for new classes"),
    "imm.alphas": Setting((), "each task's mixing ratio; equal if empty", AT_LEAST_ZERO, float),
    "imm.keep_tasks": Setting(True, "keep each task's moments, so that the ratios can change afterwards"),
    "imm.weight_transfer": Setting(True, "start each task from the previous one's weights"),
    "imm.l2_transfer": Setting(False, "penalise the distance from the previous task's weights"),
    "imm.l2_strength": Setting(1e-4, "weight of that penalty", AT_LEAST_ZERO),
    "imm.drop_transfer": Setting(False, "drop units to the previous task's weights"),
    "imm.drop_rate": Setting(0.5, "share of units dropped", SHARE),
    "imm.labels": _LABELS,
    "imm.batches": _BATCHES,
    "imm.eps": Setting(1e-8, "added to the Fisher", POSITIVE),
    "er.capacity": _CAPACITY,
    "er.strength": Setting(1.0, "weight of the replayed batch", AT_LEAST_ZERO),
    "derpp.capacity": _CAPACITY,
    "derpp.alpha": Setting(0.1, "weight of the stored logits", AT_LEAST_ZERO),
    "derpp.beta": Setting(0.5, "weight of the stored labels", AT_LEAST_ZERO),
    "agem.capacity": _CAPACITY,
}


def method_name(typed: str) -> str:
    return re.sub(r"\s", "", normal_name(typed))


def parts_of(method: str) -> tuple[str, ...]:
    """`ewc_xda`, `ewc+xda` and `xda+ewc` all give `("ewc", "xda")`."""
    names = method.split("+")
    for name in names:
        if name not in METHODS:
            raise unknown("method", name, METHODS)
    return tuple(sorted((part for name in names for part in METHODS[name]), key=list(PARTS).index))


def keys_of(*parts: str) -> list[str]:
    """The settings that these parts read."""
    sections = {section for part in parts for section in PARTS[part].sections}
    return [key for key in METHOD_SETTINGS if key.partition(".")[0] in sections]
