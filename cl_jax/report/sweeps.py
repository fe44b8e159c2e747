"""What a sweep has chosen, and whether its grid was wide enough."""

from typing import Any, NamedTuple

from cl_jax.report.series import as_text
from cl_jax.storage.files import Content


class SweptChoice(NamedTuple):
    """One swept setting of a method.

    Attributes:
        key: the setting.
        chosen: the value that won.
        values: all that were tried.
        accuracies: each value's validation accuracy while the other settings have their chosen values, or None where
            training diverged.
    """

    key: str
    chosen: Any
    values: list[Any]
    accuracies: list[float | None]

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @property
    def edge(self) -> str:
        """Whether the chosen value is the "largest" or the "smallest", or else nothing. None is smaller than 0."""
        if not self.is_numeric or self.chosen == 0:
            return ""
        return {min(self.values): "smallest", max(self.values): "largest"}.get(self.chosen, "")

    def advice(self) -> str:
        beyond = "larger" if self.edge == "largest" else "smaller"
        return (
            f"the winner {self.key}={as_text(self.chosen)} lies at the end of its grid, so a {beyond} value may do "
            "better. Add one to the same command, which then trains only that"
        )


def swept_choices(results: Content) -> list[SweptChoice]:
    """Return an entry for each setting that a method's results have swept."""
    sweep = results["sweep"]
    chosen: Content = next((candidate["settings"] for candidate in sweep if candidate["chosen"]), {})
    choices = []
    for key, value in chosen.items():
        along_key = [candidate for candidate in sweep if candidate["settings"] | {key: value} == chosen]
        values = [candidate["settings"][key] for candidate in along_key]
        accuracies = [candidate["validation_accuracy"] for candidate in along_key]
        choices.append(SweptChoice(key, value, values, accuracies))
    return choices
