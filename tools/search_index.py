"""The site's search index, which Quarto calls for after it has rendered the pages.

Quarto's own index has no entry for a function or class, and is mostly folded source code. This one
has each section's prose and each definition's documentation. `nbs/search.js` ranks the entries.
"""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from nbdev.config import nbpath2html
from page_maker import NBS, _entry, _pasted, _public, _without_directives, sidebar

# How much a match counts in each section of the sidebar. A reader wants the manual first.
WEIGHTS = {
    "Start": 1.4,
    "Tutorials": 1.4,
    "Guide": 1.4,
    "Theory": 1.2,
    "Results": 1.1,
    "Source": 0.7,
}
# Definitions count less, as search.js lifts one that a query names.
PUBLIC_NAME, OTHER_NAME = 0.7, 0.35
_MARKDOWN = MarkdownIt().enable("table")


def _plain(markdown: str) -> str:
    """The words of some Markdown, without its markup and formulas."""
    markdown = re.sub(r"\$\$.*?\$\$|\$[^$\n]+\$|:::.*?$", " ", markdown, flags=re.S | re.M)
    words = []
    for block in _MARKDOWN.parse(markdown):
        parts = [
            " " if part.type == "softbreak" else part.content for part in block.children or [block]
        ]
        words += "".join(parts).split()
    return " ".join(words)


def _anchor(heading: str, seen: Counter[str]) -> str:
    """The id that Pandoc gives a heading."""
    if named := re.search(r"\{#([\w-]+)", heading):
        return named[1]
    words = re.sub(r"[^\w\s.-]", "", _plain(f"## {heading.replace('$', '')}").lower()).split()
    anchor = re.sub(r"^[\W\d_]+", "", "-".join(words))
    seen[anchor] += 1
    return anchor if seen[anchor] == 1 else f"{anchor}-{seen[anchor] - 1}"


def _shown(cell: dict[str, Any], path: Path) -> str:
    """The Markdown of a cell of prose, or of one that shows only its output."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        link = re.fullmatch(r"\[[^\]]+\]\(([^):]+\.md)\)", source.strip())
        return _pasted(path.parent / link[1]) if link else source
    outputs = cell.get("outputs", []) if "#| echo: false" in source else []
    texts = [out.get("text") or out.get("data", {}).get("text/markdown", "") for out in outputs]
    return "\n\n".join(map("".join, texts))


def _sections(markdown: str) -> Iterator[tuple[str, str]]:
    """Each heading with the text under it."""
    lines = markdown.split("\n")
    tokens = _MARKDOWN.parse(markdown)
    starts = [t.map[0] for t in tokens if t.type == "heading_open" and t.map and "#" in t.markup]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        yield lines[start].lstrip("# "), "\n".join(lines[start + 1 : end])


def _entries(path: Path, crumbs: list[str], api: str) -> Iterator[dict[str, Any]]:
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    page = nbpath2html(path.relative_to(NBS.resolve())).as_posix()
    (heading, opening), *sections = _sections("\n\n".join(_shown(cell, path) for cell in cells))
    title = _plain(heading)
    weight = WEIGHTS.get(crumbs[0], 1)

    def entry(anchor: str, section: str, text: str, weight: float) -> dict[str, Any]:
        where = {"href": f"{page}#{anchor}".rstrip("#"), "crumbs": [*crumbs, title]}
        return where | {"title": title, "section": section, "text": _plain(text), "weight": weight}

    yield entry("", "", opening, weight) | {"about": _plain(opening.strip().partition("\n")[0])}
    seen: Counter[str] = Counter()
    for heading, text in sections:
        name = _plain("## " + re.sub(r"\{.*\}$", "", heading))
        anchor = _anchor(heading, seen)
        terms = re.findall(r"^\| (\*\*.*?) \| (.*) \|$", text, re.M) if title == "Glossary" else []
        for term, meaning in terms or [(name, text)]:
            yield entry(anchor, _plain(term) if terms else name, meaning, weight)
    for source in ("".join(cell["source"]) for cell in cells):
        if re.match(r"#\| *export", source) and not re.search(r"(?m)^#\| *hide", source):
            for node in _public(ast.parse(_without_directives(source)).body):
                is_listed = f"{path.name}#api-{node.name})" in api
                own = PUBLIC_NAME if is_listed else OTHER_NAME
                yield entry(f"api-{node.name}", node.name, _entry(node), own) | {"api": is_listed}


@cache
def search_index() -> list[dict[str, Any]]:
    """An entry for each page, section and definition, in the form of Quarto's `search.json`."""
    api = (NBS / "api.ipynb").read_text(encoding="utf-8")
    return [entry for path, crumbs in sidebar().items() for entry in _entries(path, crumbs, api)]


if __name__ == "__main__" and ".html" in os.environ["QUARTO_PROJECT_OUTPUT_FILES"]:
    target = Path(os.environ["QUARTO_PROJECT_OUTPUT_DIR"]) / "search.json"
    target.write_text(json.dumps(search_index()), encoding="utf-8")
