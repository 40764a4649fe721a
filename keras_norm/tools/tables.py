"""Plain-text tables for the reports that tools print."""

from collections.abc import Iterable
from typing import Any

import rich.box
import rich.console
import rich.markup
import rich.table


def table(headings: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    content = rich.table.Table(*headings, box=rich.box.MARKDOWN, show_edge=False)
    for row in rows:
        content.add_row(*(rich.markup.escape(str(cell)) for cell in row))
    # Wide enough that no name is cut short.
    console = rich.console.Console(width=1000, color_system=None, force_jupyter=False, emoji=False)
    with console.capture() as captured:
        console.print(content)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
