"""A language model's figures on each task and on general text: as `results.json`, and as a table with notes."""

from cl_jax.language.folder import LanguageFolder
from cl_jax.report.tables import Number, TextTable
from cl_jax.runtime.terminal import printable
from cl_jax.runtime.versions import versions
from cl_jax.storage.files import Content, sealed, write_json

RESULTS = "results.json"
MEASURES = ("loss", "exact", "rouge_l", "routed")
TASK_FACTS = ("name", "task", "n_train", "n_test", "held_out", "too_long", "settings")


def write_results(folder: LanguageFolder) -> Content:
    """Write the results of the folder's latest model, and return them."""
    results = results_of(folder)
    write_json(folder.path / RESULTS, results)
    return sealed(results)


def results_of(folder: LanguageFolder) -> Content:
    """Return the content of `results.json` for the folder's latest model."""
    record = folder.finished().record["record"]
    tasks = record["tasks"]
    settings = folder.facts["settings"]
    general = [record["base"], *(task["general"] for task in tasks)]
    run = {
        "seed": settings["seeds"][0],
        "general_loss": [figures["loss"] for figures in general],
        "general_same": [figures.get("same") for figures in general],
        "tasks": [{key: task[key] for key in TASK_FACTS if key in task} for task in tasks],
        "loss_before": [task["before"]["loss"] for task in tasks],
        "exact_before": [task["before"]["exact"] for task in tasks],
    }
    for measure in MEASURES:
        rows = [[figures and figures.get(measure) for figures in task["after"]] for task in tasks]
        run[measure] = [row + [None] * (len(tasks) - len(row)) for row in rows]
    samples = record.get("samples", {"texts": [], "answers": []})
    tokens = folder.facts["general"]["tokens"] or sum(sum(text["scored"]) for text in samples["texts"])
    return {
        "method": settings["method"],
        "config": settings | {"objective": "language"},
        "versions": versions(),
        "runs": [run],
        "general": {"name": folder.facts["general"]["name"], "tokens": tokens, "prompts": len(samples["answers"])},
        "cost": [{"training_seconds": sum(task["training_seconds"] for task in tasks)}],
        "is_outdated": tasks[-1].get("is_outdated", False),
    }


def results_text(results: Content) -> str:
    """Return what learning the last task gained and cost, for a terminal."""
    return "\n".join([printable(heading(results)), results_table(results).text(), *map(printable, notes(results))])


def heading(results: Content) -> str:
    last_task = results["runs"][0]["tasks"][-1]["name"]
    return f"{results['method']}: loss in nats per token before and after {last_task}, and the answers after it"


def results_table(results: Content) -> TextTable:
    """Set each loss beside that before the last task, and beside those before and after its own task."""
    (run,) = results["runs"]
    last = len(run["tasks"]) - 1
    rows: list[list[str | Number]] = []
    for number, task in enumerate(run["tasks"]):
        losses = [None, None, run["loss_before"][number]]
        if number < last:
            losses = [run["loss_before"][number], run["loss"][number][number], run["loss"][last - 1][number]]
        losses.append(run["loss"][last][number])
        shares = [run[measure][last][number] for measure in ("exact", "rouge_l", "routed")]
        examples = Number(task["n_test"], digits=0)
        rows.append([task["task"], task["name"], *map(_nats, losses), *map(percent, shares), examples])

    general = run["general_loss"]
    losses = [general[0] if last else None, None, *general[-2:]]
    rows.append(["general text", "", *map(_nats, losses), *map(percent, [None] * 4)])
    header = ["task", "source", "unlearned", "when learned", "before", "after"]
    return TextTable([*header, "exact (%)", "ROUGE-L", "routed (%)", "examples"], rows).without_empty_columns()


def notes(results: Content) -> list[str]:
    (run,) = results["runs"]
    general = results["general"]
    origin = general["name"] or "samples of the base model that no method has seen, since no --general was given"
    lines = [f"General text: {general['tokens']:,} tokens of {origin}."]
    if run["general_loss"][-1] is None:
        lines.append(f"{general['name']} is gone or has changed, so the general loss was not measured.")
    if run["general_same"][-1] is not None:
        count = round(run["general_same"][-1] * general["prompts"])
        lines.append(f"{count} of {general['prompts']} general prompts are still answered as the base model answers.")
    for number, task in enumerate(run["tasks"]):
        if run["loss"][-1][number] is None:
            lines.append(_note_on_gone_source(results, number))
        elif not task["held_out"]:
            lines.append(f"{task['name']} is too small to hold examples out, so it is tested on its own.")
    if results["is_outdated"]:
        lines.append("A task has been dropped since these figures were measured. `evaluate` measures them anew.")
    return lines


def percent(share: float | None) -> Number:
    return Number(float("nan") if share is None else 100 * share)


def _nats(loss: float | None) -> Number:
    return Number(float("nan") if loss is None else loss, digits=3)


def _note_on_gone_source(results: Content, number: int) -> str:
    """Say what is known of a source without its examples."""
    (run,) = results["runs"]
    last = max(after for after, losses in enumerate(run["loss"]) if losses[number] is not None)
    known = f"It last had a loss of {run['loss'][last][number]:.3f}, and {run['exact'][last][number]:.1%} exact"
    if run["routed"][last][number] is None:
        consequence = "but later tasks have changed the adapter"
    else:
        consequence = "and its adapter is the same, so only the routing can have changed"
    return f"{run['tasks'][number]['name']} is gone or has changed, so it was not tested. {known}, {consequence}."
