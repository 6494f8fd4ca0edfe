"""From a notebook's cells to a page, without running any of them.

`pyproject.toml` names `PageMaker` to nbdev, and CONTRIBUTING.md says what it does.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from fastcore.nbio import mk_cell
from page_outputs import inline_html, is_picture, preview, size_figure

PACKAGE = Path(__file__).parents[1] / "stablemil"
NBS = PACKAGE.with_name("nbs")
EXPORTS = {"export", "exports", "exporti"}
UNSEEN = {"export", "exporti", "hide"}  # cells whose imports would not be on the page
FASTCORE = "The checks use fastcore, which a plain install lacks: `pip install fastcore`."


_Definition = ast.FunctionDef | ast.ClassDef


@cache
def sidebar() -> dict[Path, list[str]]:
    """Each notebook in reading order, with the sections of the sidebar that it lies in."""

    def walk(entries: list[Any], above: list[str]) -> Iterator[tuple[Path, list[str]]]:
        for entry in entries:
            if isinstance(entry, str):
                yield (NBS / entry).resolve(), above
            else:
                yield from walk(entry["contents"], [*above, entry["section"]])

    settings = yaml.safe_load((NBS / "sidebar.yml").read_text(encoding="utf-8"))
    return dict(walk(settings["website"]["sidebar"]["contents"], []))


def _parameter(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Annotated":
        annotation = getattr(annotation.slice, "elts", [None])[0]  # the rest is meant for Typer
    text = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"{text} = {ast.unparse(default)}" if default else text


@cache
def _classes() -> dict[str, ast.ClassDef]:
    """The package's classes by name, for what others inherit from them."""
    modules = (path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py")))
    nodes = (node for source in modules for node in ast.parse(source).body)
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}


def _lineage(node: ast.ClassDef) -> list[ast.ClassDef]:
    names = map(ast.unparse, getattr(node, "declared_bases", node.bases))
    bases = [_classes()[name] for name in names if name in _classes()]
    return [node, *(ancestor for base in bases for ancestor in _lineage(base))]


def _fields(lineage: list[ast.ClassDef]) -> list[str]:
    records = [c for c in lineage if c.decorator_list or "NamedTuple" in map(ast.unparse, c.bases)]
    texts = {}
    for member in (member for record in reversed(records) for member in record.body):
        if isinstance(member, ast.AnnAssign) and (name := ast.unparse(member.target))[0] != "_":
            text = _parameter(name, member.annotation, member.value)
            texts[name] = re.sub(
                r"field\(default_factory=(?:lambda: (.*)|(\w+))\)",
                lambda m: m[1] or f"{m[2]}()",
                text,
            )
    by_keyword = any("kw_only" in ast.unparse(d) for c in records for d in c.decorator_list)
    return ["*", *texts.values()] if by_keyword else list(texts.values())


def _parameters(node: _Definition) -> list[str]:
    if isinstance(node, ast.ClassDef):
        for member in (member for kind in _lineage(node) for member in kind.body):
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                return _parameters(member)
        return _fields(_lineage(node))
    args = node.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    pairs = [(a.arg, a.annotation, d) for a, d in zip(positional, defaults, strict=True)]
    if args.vararg:
        pairs.append((f"*{args.vararg.arg}", args.vararg.annotation, None))
    elif args.kwonlyargs:
        pairs.append(("*", None, None))
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    pairs += [(a.arg, a.annotation, d) for a, d in keywords]
    if args.kwarg:
        pairs.append((f"**{args.kwarg.arg}", args.kwarg.annotation, None))
    return [_parameter(*pair) for pair in pairs if pair[0] not in ("self", "cls")]


def _signature(node: _Definition) -> str:
    parameters = _parameters(node)
    if isinstance(node, ast.ClassDef):
        start, bases = f"class {node.name}", ", ".join(map(ast.unparse, node.bases))
        end = f"  # extends {bases}" if bases else ""
        is_called = bool(parameters)
    else:
        start, end = node.name, f" -> {ast.unparse(node.returns)}" if node.returns else ""
        is_called = not any(ast.unparse(d).endswith("property") for d in node.decorator_list)
    if not is_called:
        return start + end
    line = f"{start}({', '.join(parameters)}){end}"
    if len(line) <= 88 or not parameters:
        return line
    return "\n".join([f"{start}(", *(f"    {text}," for text in parameters), f"){end}"])


def _public(nodes: list[ast.stmt]) -> list[_Definition]:
    return [node for node in nodes if isinstance(node, _Definition) and node.name[0] != "_"]


def _absorb(node: ast.ClassDef, private: dict[str, ast.ClassDef]) -> None:
    """Give a class the members and bases of its private bases, which have no entry of their own."""
    vars(node).setdefault("declared_bases", node.bases)
    while base := next((base for base in node.bases if ast.unparse(base) in private), None):
        parent, own = private[ast.unparse(base)], {member.name for member in _public(node.body)}
        node.bases = [other for other in node.bases if other is not base] + parent.bases
        node.body += [member for member in _public(parent.body) if member.name not in own]


def _documentation(node: _Definition) -> str:
    """The docstring, with a label above its list if that is one of parameters."""
    text = ast.get_docstring(node) or ""
    names = {parameter.partition(":")[0].strip("*") for parameter in _parameters(node)}
    if (first := re.search(r"^- `(\w+)`", text, re.MULTILINE)) and first[1] in names:
        return f"{text[: first.start()]}**Parameters**\n\n{text[first.start() :]}"
    return text


def _entry(node: _Definition) -> str:
    parts = [f"```python\n{_signature(node)}\n```", _documentation(node)]
    if isinstance(node, ast.ClassDef):
        parts += [_entry(member) for member in _public(node.body) if ast.get_docstring(member)]
    return "::: {.definition}\n\n" + "\n\n".join(parts) + "\n\n:::"


def _fenced(source: str) -> str:
    return f"````python\n{source.strip()}\n````"


def _folded(names: str, source: str) -> str:
    summary = f"<summary>Source of {names}</summary>"
    return f'<details class="source">{summary}\n\n{_fenced(source)}\n\n</details>'


def _without_directives(source: str) -> str:
    return re.sub(r"\A(#\|.*\n)+", "", source)


def _imports(source: str) -> str:
    """The imports of a cell that holds nothing else."""
    code = re.sub(r"^[%#].*\n?", "", source, flags=re.MULTILINE).strip()
    is_import = (isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(code).body)
    return code if code.startswith(("import ", "from ")) and all(is_import) else ""


def _exported(source: str, is_shown: bool, private: dict[str, ast.ClassDef]) -> str:
    """The Markdown of an exported cell. `private` gathers the notebook's private classes."""
    source = _without_directives(source)
    names = []
    body = ast.parse(source).body
    for node in body:
        if isinstance(node, ast.ClassDef):
            _absorb(node, private)
            if node.name[0] == "_":
                private[node.name] = node
        if isinstance(node, _Definition):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names.append(
                ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            )
    if is_shown:
        anchors = [f"::: {{#api-{node.name}}}\n:::" for node in _public(body)]
        return "\n\n".join([*anchors, _fenced(source)])
    if not names or names[0] in ("_all_", "__version__"):
        return ""
    entries = [f"### `{n.name}` {{#api-{n.name}}}\n\n{_entry(n)}" for n in _public(body)]
    folded = _folded(", ".join(f"<code>{name.strip('()')}</code>" for name in names), source)
    return "\n\n".join([*entries, folded])


def _pasted(path: Path) -> str:
    def moved(link: re.Match[str]) -> str:
        _, is_notebook, page = link[2].partition("nbs/")
        return f"[{link[1]}](/{page})" if is_notebook else link[1]

    text = path.read_text(encoding="utf-8").partition("\n")[2]
    return re.sub(r"\[([^\]]+)\]\((?!https?:|#)([^)\s]+)\)", moved, text)


def _merged(first: str, second: str) -> str | None:
    """Both as one, if the first ends with folded source and the second is only that."""
    fold = _folded("(.*?)", "(.*)")
    before, after = re.search(fold + r"\Z", first, re.DOTALL), re.fullmatch(fold, second, re.DOTALL)
    if not (before and after):
        return None
    return first[: before.start()] + _folded(
        f"{before[1]}, {after[1]}", f"{before[2]}\n\n\n{after[2]}"
    )


class PageMaker:
    """An nbdev processor that turns exported cells, and links to Markdown files, into prose."""

    def __init__(self, nb: Any) -> None:
        self.nb = nb
        self.path = Path(nb.path_).resolve()
        unseen = [c for c in nb.cells if c.cell_type == "code" and UNSEEN & set(c.directives_)]
        self.imports = "\n\n".join(filter(None, (_imports(cell.source) for cell in unseen)))
        self.first_code: Any = None
        self.private: dict[str, ast.ClassDef] = {}
        self.previous: Any = None

    def end(self) -> None:
        """Put the first picture above the imports that a page shows, and its hidden ones last."""
        cells = self.nb.cells
        shown = [cell for cell in cells if cell.source]
        opening = next((c for c in shown if c.cell_type == "code" and _imports(c.source)), None)
        picture = next(filter(is_picture, shown), None)
        if opening and picture and opening.idx_ < picture.idx_ and picture.cell_type == "code":
            if "echo" in picture.directives_:  # no code stays behind that needs it
                cells.insert(1, cells.pop(picture.idx_))
            else:
                cells.insert(1, preview(picture))
        if self.imports and self.first_code and self.path != NBS.resolve() / "index.ipynb":
            pointer = "::: {.running}\nTo run this code, start with [the imports](#imports).\n:::"
            place = next(n for n, cell in enumerate(cells) if cell is self.first_code)
            cells.insert(place, mk_cell(pointer, "markdown"))
            note = FASTCORE if "fastcore" in self.imports else ""
            cells.append(mk_cell(f"## Imports\n\n{note}\n\n{_fenced(self.imports)}", "markdown"))

    def __call__(self, cell: Any) -> None:
        is_unseen = {"echo", "default_exp", *UNSEEN} & set(cell.directives_)
        if cell.cell_type == "code" and not is_unseen:
            self.first_code = self.first_code or cell
        if cell.cell_type == "markdown":
            if link := re.fullmatch(r"\[[^\]]+\]\(([^):]+\.md)\)", cell.source.strip()):
                cell.source = _pasted(self.path.parent / link[1])
        elif "default_exp" in cell.directives_:
            cell.source = None
        elif EXPORTS & set(cell.directives_):
            is_shown = "exports" in cell.directives_
            cell.source = _exported(cell.source, is_shown, self.private) or None
            cell.cell_type = "markdown"
            for key in ("outputs", "execution_count"):
                cell.pop(key, None)
            if self.previous and (both := _merged(self.previous.source or "", cell.source or "")):
                self.previous.source, cell.source = both, None
        self.previous = cell if cell.source else self.previous
        for output in cell.get("outputs", []):
            inline_html(output)
            size_figure(output)
