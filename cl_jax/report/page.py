"""Pages of HTML, each in one file that holds its own pictures."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cl_jax.errors import RunError
from cl_jax.report.tables import TextTable
from cl_jax.storage.files import Content, replacing


class Picture(NamedTuple):
    """A figure as a page shows it."""

    caption: str
    png: bytes

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.png).decode()


def write_page(
    path: Path,
    title: str,
    headline: str,
    tables: Mapping[str, TextTable],
    pictures: Sequence[Picture] = (),
    mistakes: Sequence[Content] = (),
) -> None:
    """Write a page of tables.

    Args:
        path: the file to write.
        title: the page's heading.
        headline: a paragraph below the heading.
        tables: the tables, by their headings.
        pictures: figures to show above the tables.
        mistakes: examples to show, each with its `true` and `predicted` class, `confidence`, and `png` or `text`.
    """
    page = render(
        "tables.html.jinja", title=title, headline=headline, tables=tables, pictures=pictures, mistakes=mistakes
    )
    try:
        with replacing(path) as file:
            file.write(page)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def render(template: str, **content: Any) -> bytes:
    """Fill one of this package's templates. All content is escaped, since it holds users' names."""
    import jinja2  # The commands that write no page should not wait for it.

    templates = jinja2.Environment(loader=jinja2.PackageLoader("cl_jax.report", ""), autoescape=True)
    return templates.get_template(template).render(**content).encode()
