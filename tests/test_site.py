"""What can be known of the docs site without Quarto, and the checker of the built one."""

import ast
import inspect
import json
import re
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import yaml
from fastcore.nbio import read_nb
from markdown_it import MarkdownIt
from nbdev.config import nbpath2html
from nbdev.processors import FilterDefaults
from page_maker import _exported, _merged, _signature, sidebar
from page_outputs import _grouped, is_picture
from search_index import search_index
from site_checker import find_faults

from stablemil import StableMIL, baselines, deep

ROOT = Path(__file__).parents[1]
NBS = ROOT / "nbs"
NOTEBOOKS = [p for p in sorted(NBS.rglob("*.ipynb")) if ".ipynb_checkpoints" not in p.parts]


def sources(notebook, kind):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]


def relative_links(markdown):
    tokens = [child for token in MarkdownIt().parse(markdown) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens]
    return [target.partition("#")[0] for target in targets if target and ":" not in target]


def test_sidebar_names_each_notebook_once():
    listed = re.findall(r"\S+\.ipynb", (NBS / "sidebar.yml").read_text(encoding="utf-8"))
    assert Counter(listed) == Counter(path.relative_to(NBS).as_posix() for path in NOTEBOOKS)


def test_the_site_stays_short():
    assert len(NOTEBOOKS) <= 120


def test_no_two_notebooks_make_the_same_page():
    pages = Counter(nbpath2html(path) for path in NOTEBOOKS)  # drops the number in front
    assert [page for page, count in pages.items() if count > 1] == []


def test_no_two_pages_share_a_title():
    titles = Counter(sources(path, "markdown")[0].partition("\n")[0] for path in NOTEBOOKS)
    assert [title for title, count in titles.items() if count > 1] == []


def test_relative_links_lead_somewhere():
    texts = [(path, text) for path in NOTEBOOKS for text in sources(path, "markdown")]
    for path in [*ROOT.glob("*.md"), *ROOT.glob("benchmarks/*.md")]:
        texts.append((path, path.read_text(encoding="utf-8")))
    links = [(path, link) for path, text in texts for link in relative_links(text)]
    assert len(links) > len(NOTEBOOKS)
    dead = [f"{p.relative_to(ROOT)}: {link}" for p, link in links if not (p.parent / link).exists()]
    assert dead == []


def test_notebooks_that_need_data_say_where_it_goes():
    for path in NOTEBOOKS:
        if any("#| realdata" in source for source in sources(path, "code")):
            prose = "\n".join(sources(path, "markdown"))
            assert re.search(r"03_folder\.ipynb|\.\./data/\w+\.ipynb|STABLEMIL_DATA", prose), path


def test_every_figure_has_alt_text():
    bare = []
    for path in NOTEBOOKS:
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
            source = "".join(cell["source"])
            kinds = [kind for output in cell.get("outputs", []) for kind in output.get("data", {})]
            is_figure = any(kind.startswith("image/") for kind in kinds)
            if "![](" in source or (is_figure and not re.search(r"#\| (fig-alt: \w|hide)", source)):
                bare.append(f"{path.relative_to(NBS)}: {source[:60]}")
    assert bare == [], "start the cell with `#| fig-alt: What the figure shows`"


def test_quarto_can_read_every_cells_options():
    for source in (source for path in NOTEBOOKS for source in sources(path, "code")):
        for name, text in re.findall(r"(?m)^#\| (fig-\w+|code-summary): (.*)", source):
            assert yaml.safe_load(f"{name}: {text}") == {name: text}


@pytest.fixture(scope="module")
def pages():
    """Each notebook as Quarto gets it."""
    notebooks = {path.resolve(): read_nb(path) for path in NOTEBOOKS}
    with chdir(ROOT):
        for notebook in notebooks.values():
            FilterDefaults()(notebook)
    return notebooks


def text_of(page):
    return "\n".join(cell.source for cell in page.cells)


def test_every_notebook_becomes_a_page(pages):
    for path, page in pages.items():
        assert {"title", "description"} <= set(page.frontmatter_), path
        assert not re.search(r"^#\| *(export|hide|default_exp)", text_of(page), re.MULTILINE), path


def test_the_picture_comes_before_the_imports(pages):
    late = []
    for path, page in pages.items():
        first = next((n for n, cell in enumerate(page.cells) if is_picture(cell)), 0)
        above = [cell for cell in page.cells[:first] if "#| echo: false" not in cell.source]
        code = [c.source for c in above if c.cell_type == "code" or "````python" in c.source]
        if any(re.search(r"^(import \w|from [\w.]+ import )", text, re.M) for text in code):
            late.append(path.name)
    assert late == []


def test_a_page_that_imports_fastcore_says_how_to_get_it(pages):
    texts = [text for text in map(text_of, pages.values()) if "from fastcore" in text]
    assert texts and all("`pip install fastcore`" in text for text in texts)


def test_outer_row_names_become_headings():
    names = pd.MultiIndex.from_tuples([("lung", "a"), ("lung", "b"), ("skin", "a")])
    table = _grouped(pd.DataFrame({"auc": [1, 2, 3]}, names).to_html())
    rows = [re.sub("<.*?>", " ", row).split() for row in table.split("</tr>")[:-1]]
    assert rows == [["auc"], ["lung"], ["a", "1"], ["b", "2"], ["skin"], ["a", "3"]]
    assert table.partition("</thead>")[0].count("<th>") == 2
    plain = pd.DataFrame({"auc": [1, 2]}).to_html()
    assert _grouped(plain) == plain


def test_each_link_of_the_api_page_leads_to_an_entry():
    links = re.findall(r"\| \[`\w+`\]\(([^)]+)\)", (NBS / "api.ipynb").read_text(encoding="utf-8"))
    entries = {entry["href"] for entry in search_index()}
    targets = [link.partition("#") for link in links]
    assert len(links) > 80
    assert {f"{nbpath2html(Path(page)).as_posix()}#{name}" for page, _, name in targets} <= entries
    assert all(name.startswith("api-") for _, _, name in targets)


def test_the_theory_shows_its_imports(pages):
    theory = [path for path, sections in sidebar().items() if sections == ["Theory"]]
    assert len(theory) >= 4
    for path in theory:
        above, _, shown = text_of(pages[path]).partition("## Imports")
        assert "(#imports)" in above and "import numpy as np" in shown, path


@pytest.mark.parametrize(
    "kind", [StableMIL, baselines.MICS, baselines.MIKI, deep.CausalMIL, deep.KernelAttentionMIL]
)
def test_a_page_shows_the_true_parameters_of_a_class(kind, pages):
    source = Path(inspect.getfile(kind)).read_text(encoding="utf-8")
    page = text_of(pages[(NBS / re.search(r"nbs/(.*\.ipynb)", source)[1]).resolve()])
    shown = re.search(rf"class {kind.__name__}\(\n    \*,\n(.*?)\n\)", page, re.DOTALL)[1]
    defaults = dict(re.findall(r"(\w+): .* = (.*),", shown))
    assert defaults == {name: repr(value) for name, value in kind().get_params().items()}


def test_a_signature_is_shown_as_it_was_written():
    signature = "effects(model, bags: BagsLike, *, m: int = 100) -> Array"
    assert _signature(ast.parse(f"def {signature}: ...").body[0]) == signature


def test_a_class_shows_the_parameters_that_it_inherits():
    shown = _signature(ast.parse("class Net(DeepEstimator, BagClassifier): ...").body[0])
    assert shown.startswith("class Net(\n    *,\n    encoder:")


CLASSES = """
class _Fitting(Base):
    def fit(self, bags: BagsLike) -> Self:
        "Learn from bags."

class Model(_Fitting):
    "Finds causes."

    def __init__(self, n_starts: int = 24): ...

    def _grow(self): ...
"""


def exported(source):
    return _exported(source, is_shown=False, private={})


def test_an_exported_cell_shows_its_public_names_and_folds_the_rest():
    page = exported(CLASSES).partition("<details")[0]
    assert "class Model(n_starts: int = 24)  # extends Base" in page
    assert "fit(bags: BagsLike) -> Self" in page
    assert "_grow" not in page
    assert exported("import torch") == ""
    assert _merged(exported("_a = 1"), exported("_b = 2")) == exported("_a = 1\n\n\n_b = 2")


GOOD = r"""<h2 id="limits">It costs $5 or $6</h2><a href="#limits">x</a><a href="./">x</a>
<a href="https://example.org">x</a><img src="dot.png" alt="A dot"><code>\alpha [a](b)</code>
<math><annotation>\alpha</annotation></math>"""


@pytest.mark.parametrize(
    ("html", "fault"),
    [
        ("", None),
        ('<a href="gone.html">x</a>', "leads nowhere"),
        ('<a href="/index.html">x</a>', "leads nowhere"),  # the site may lie under any path
        ('<a href="index.html#gone">x</a>', "no such anchor"),
        ('<img src="gone.png" alt="x">', "leads nowhere"),
        ('<img src="dot.png">', "no alt text"),
        ('<script src="https://example.org/a.js"></script>', "loads from another host"),
        ('<link href="//example.org/a.css">', "loads from another host"),
        (r'<span class="math">\frac{a}{b}</span>', "raw LaTeX"),
        ("<p>where $x$ is</p>", "raw LaTeX"),
        ("<p>| a | b | |---|---|</p>", "raw Markdown"),
        ("<pre><code><span>#| export</span></code></pre>", "leaked directive"),
        ('<div class="cell-output cell-output-error"></div>', "stored traceback"),
    ],
)
def test_checker_finds_each_kind_of_fault(tmp_path, html, fault):
    (tmp_path / "dot.png").touch()
    (tmp_path / "index.html").write_text(GOOD + html)
    found = [line.split(": ")[1] for line in find_faults(tmp_path)]
    assert found == ([fault] if fault else [])


def test_checker_follows_the_search_index(tmp_path):
    (tmp_path / "index.html").write_text('<h2 id="limits">Limits</h2>')
    targets = ["index.html", "index.html#limits", "index.html#gone", "gone.html"]
    (tmp_path / "search.json").write_text(json.dumps([{"href": href} for href in targets]))
    assert [line.split(": ")[2] for line in find_faults(tmp_path)] == targets[2:]


def test_a_partial_site_may_lack_pages_but_not_pictures(tmp_path):
    assert find_faults(tmp_path, is_partial=True) == [f"{tmp_path.resolve()}: no pages"]
    (tmp_path / "index.html").write_text('<a href="gone.html">x</a><img src="gone.png" alt="x">')
    assert find_faults(tmp_path, is_partial=True) == ["index.html: leads nowhere: gone.png"]
