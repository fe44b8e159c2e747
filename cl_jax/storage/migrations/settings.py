"""What earlier releases did where today's has a setting."""

import re

from cl_jax.storage.files import Content

GENERAL: Content = {
    "model": "",
    "backbone": "",
    "label": "",
    "text": "",
    "encoding": "",
    "task_sizes": [],
    "augment": [],
    "objective": "classification",
    "stream": "none",
    "model.init": "xavier",
    "data.ignore": [],
    "data.categorical": [],
    "data.numeric": [],
    "data.test_every": 1,
    "data.kind": "auto",
    "data.pixel_range": 0,
    "data.decimal": "auto",
    "data.merge_names": False,
    "data.show_examples": True,
    "data.calibrate": False,
    "data.resident_gb": 1.0,
    "backbone.crop": False,
    "backbone.size": 0,
    "backbone.rank": 0,
    "backbone.precision": "float32",
    "stream.visits": 1,
    "stream.disjoint": 0.5,
    "stream.blur": 0.1,
    "stream.spread": 0.5,
    "stream.evaluations": 20,
    "stream.test_examples": 1000,
    "train.keep_statistics": False,
    "train.balance_tail": False,
    "train.join_batches": False,
    "train.milestones": [],
    "train.first_milestones": [],
    "train.first_epochs": 0,
    "train.first_learning_rate": 0.0,
}
OF_METHODS: Content = dict.fromkeys(
    ("si.averaged", "si.over_integral", "pathnet.within_epochs", "er.balanced", "derpp.balanced", "agem.balanced"),
    False,
)
# Up to format 3, gates saw a sequence as a whole, and `cbp` changed neither the next bias nor Adam's count of steps.
SINCE_FORMAT_4: Content = dict.fromkeys(
    ("xda.per_step", "sxda.per_step", "ln.per_step", "cbp.keep_mean", "cbp.restart_adam"), False
)
# Up to format 2, a sweep numbered its candidates with the methods' settings in this order.
SWEEP_ORDER = "ewc si xda axda xdg hat packnet pnn pathnet lfl lwf imm er derpp agem"


def current_config(stored: Content) -> Content:
    """Return one method's stored settings, together with those that did not exist when they were stored."""
    sections = {key.partition(".")[0] for key in stored}
    if "ln" in re.split("[+_]", stored.get("method", "")):  # That method had no setting that would show it.
        sections.add("ln")
    of_methods = OF_METHODS | SINCE_FORMAT_4
    implied = GENERAL | {key: value for key, value in of_methods.items() if key.partition(".")[0] in sections}
    return stored | {key: value for key, value in implied.items() if key not in stored}
