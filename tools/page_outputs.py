"""How a page shows the tables and pictures that its notebook stores."""

import base64
import copy
import io
import re
from typing import Any

from fastcore.nbio import mk_cell
from PIL import Image

PIXELS_PER_INCH = 110  # at which a figure's text is as large as the page's
_ROW, _NAME = re.compile(r"<tr.*?</tr>", re.DOTALL), re.compile(r"<th\b[^>]*>(.*?)</th>", re.DOTALL)


def _grouped(table: str) -> str:
    """A data frame's outer row names as headings, which leaves one column to keep in view."""
    head, _, body = table.partition("<tbody>")
    first = _ROW.search(body)
    levels = len(_NAME.findall(first[0])) if first else 0
    if not first or levels < 2:
        return table
    width = first[0].count("<td") + 1

    def with_headings(row: re.Match[str]) -> str:
        *outer, _ = _NAME.findall(row[0])
        if not outer:
            return row[0]
        names = (f'<th colspan="{width}"><span>{name}</span></th>' for name in outer)
        headings = "".join(f'<tr class="group">{name}</tr>' for name in names)
        return headings + _NAME.sub("", row[0], len(outer))

    head = _ROW.sub(lambda row: _NAME.sub("", row[0], levels - 1), head)
    return f"{head}<tbody>{_ROW.sub(with_headings, body)}"


def _breakable(table: str) -> str:
    """Column names such as SummaryForest may wrap between their words, where room is short."""
    head, mark, body = table.partition("<tbody>")
    return re.sub("(?<=[a-z]{3})(?=[A-Z])", "<wbr>", head) + mark + body


def inline_html(output: Any) -> None:
    """Quarto takes any HTML output for a widget, and would load scripts for it from the web."""
    if html := "".join(output.get("data", {}).pop("text/html", "")):
        html = re.sub(r"<style scoped>.*?</style>", "", html, flags=re.DOTALL)
        html = re.sub(r"(?s)<table.*?</table>", lambda table: _breakable(_grouped(table[0])), html)
        output["data"]["text/markdown"] = f"```{{=html}}\n{html}\n```"


def size_figure(output: Any) -> None:
    """Give a figure the width that its inches call for, whatever its resolution."""
    if png := "".join(output.get("data", {}).get("image/png", "")):
        image = Image.open(io.BytesIO(base64.b64decode(png)))
        dpi = image.info.get("dpi", (PIXELS_PER_INCH,))[0]
        output["metadata"] = {"image/png": {"width": round(image.width * PIXELS_PER_INCH / dpi)}}


def _figures(cell: Any) -> list[Any]:
    return [output for output in cell.get("outputs", []) if "image/png" in output.get("data", {})]


def is_picture(cell: Any) -> bool:
    """Whether the cell draws a figure, or is prose that shows one from a file."""
    return bool(_figures(cell)) or (cell.cell_type == "markdown" and "![" in cell.source)


def preview(cell: Any) -> Any:
    """A cell that shows only this one's first figure, over its description."""
    (text,) = re.findall(r"^#\| fig-alt: (.*)", cell.source, re.MULTILINE)
    shown = mk_cell(
        f"#| echo: false\n#| fig-alt: {text}\n#| fig-cap: {text}. The code below draws it."
    )
    shown.outputs = copy.deepcopy(_figures(cell)[:1])
    return shown
