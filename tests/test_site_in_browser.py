"""The site's search and layout in a real browser. Only the ranking is tested without `_docs`."""

import inspect
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from nbdev.config import nbpath2html
from search_index import search_index
from test_browser import browser  # noqa: F401

import stablemil
from stablemil import StableMIL, baselines, deep, evaluation

ROOT = Path(__file__).parents[1]
SITE = ROOT / "_docs"


def page_defining(value):
    source = Path(inspect.getfile(value)).read_text(encoding="utf-8")
    return nbpath2html(Path(re.search(r"nbs/(.*\.ipynb)", source)[1])).as_posix()


def entry_of(value):
    return f"{page_defining(value)}#api-{value.__name__}"


# A query, and how the address of its first result starts.
FIRST = {
    "installation": "guide/installation.html",
    "causal effect": page_defining(stablemil.instance_effects),
    "Hoeffding bound": page_defining(stablemil.negative_bags_needed),
    "identifiability": ("stable/identifiability.html", "deep/identifiability.html"),
    "StableMIL parameters": entry_of(StableMIL),
    "slide folder": "tutorials/slides_from_several_hospitals.html",
    "StableMIL": entry_of(StableMIL),
    "how do I install it": "guide/installation.html",
    "what is a witness": "guide/glossary.html#causes",
    "multiple classes": "core/several_classes.html",
    "glosary": "guide/glossary.html",
    "Hoeffdign": page_defining(stablemil.negative_bags_needed),
    "instal": "guide/installation.html",
    "torch cpu": "guide/installation.html#without-a-gpu",
    "CausalMIL arguments": entry_of(deep.CausalMIL),
    "limitations": "guide/limits.html",
    "glossary": "guide/glossary.html",
    "which method to choose": "guide/choosing.html",
    "file formats": "data/files/index.html",
    "audit a model": "tutorials/auditing.html",
    "FCS files": "tutorials/cells.html",
    "foundation model": ("images/index.html", "tutorials/images.html"),
    "svs": ("images/index.html", "tutorials/images.html"),
    "scRNA": "tutorials/cells.html",
    "scRNA-seq": "tutorials/cells.html",
    "hyperparameters": f"{page_defining(StableMIL)}#parameters",
    "hard negative": "guide/glossary.html#causes",
    "reproduce on a GPU": "experiments/reproduce.html",
}


@pytest.fixture(scope="module")
def search(browser):  # noqa: F811
    page = browser.new_page()
    page.add_script_tag(path=ROOT / "nbs/search.js")
    page.evaluate("entries => { window.index = siteSearch.prepare(entries) }", search_index())
    yield lambda query, then="map(entry => entry.href)": page.evaluate(
        f"query => siteSearch.rank(index, query).{then}", query
    )
    page.close()


@pytest.mark.parametrize("query", FIRST)
def test_a_query_finds_its_page_first(search, query):
    assert search(query)[0].startswith(FIRST[query]), search(query)[:5]


def test_each_public_name_finds_its_own_entry_first(search):
    packages = stablemil, baselines, deep, evaluation
    values = [getattr(package, name) for package in packages for name in package.__all__]
    found = {value: search(value.__name__)[0] for value in values if callable(value)}
    assert found == {value: entry_of(value) for value in found}


def test_odd_queries_find_nothing_and_snippets_are_escaped(search):
    assert [search(query) for query in ("", "the", "(*", "zzyzx")] == [[]] * 4
    marked = search("", "concat(siteSearch.snippet('<b>slides</b> & more', 'slide'))")
    assert marked == ['&lt;b><mark class="search-match">slides</mark>&lt;/b> &amp; more']


@pytest.fixture
def visit(browser):  # noqa: F811
    """Opens a page of the built site, which the browser reads from disk as if from a server."""
    if not (SITE / "search.js").exists():
        pytest.skip("needs the site: run bash .ci/site --sample")
    page = browser.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.route(
        "**/*", lambda route: route.fulfill(path=SITE / urlsplit(route.request.url).path[6:])
    )
    hosts = set()
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))

    def open_page(name, width):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(f"http://localhost/docs/{name}")  # the site may lie under any path
        return page

    yield open_page
    page.close()
    assert not errors
    assert hosts <= {"localhost", None}


def test_the_search_box_leads_to_the_entry(visit):
    page = visit("guide/choosing.html", 1280)
    page.click("#quarto-search button")
    page.fill(".aa-Input", "StableMIL parameters")
    page.click(".search-result-link >> nth=0")
    page.wait_for_url("**#api-StableMIL")
    assert "n_landmarks" in page.inner_text("#api-StableMIL")


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("anchor", ["api-StableMIL", "parameters"])
def test_a_hit_lands_just_below_the_top_bar(visit, width, anchor):
    page = visit(f"{page_defining(StableMIL)}?q=parameters#{anchor}", width)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    bar = page.locator("#quarto-header").bounding_box()["height"]  # which may have slid away
    assert bar <= page.locator(f"#{anchor} > :is(h2, h3)").bounding_box()["y"] < bar + 100


def test_a_click_enlarges_a_figure(visit):
    page = visit(page_defining(stablemil.negative_bags_needed), 1280)
    figure = page.locator("main img").first
    width = figure.bounding_box()["width"]
    figure.click()
    page.wait_for_function(
        "width => document.querySelector('.gslide.current img')?.clientWidth > 1.3 * width",
        arg=width,
    )


def test_a_laptop_shows_the_last_column_of_every_table(visit):
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.rows[0].innerText)"
    paths = [path for path in SITE.rglob("*.html") if "<table" in path.read_text(encoding="utf-8")]
    names = [path.relative_to(SITE).as_posix() for path in paths]
    found = {name: visit(name, 1280).eval_on_selector_all("main table", cut) for name in names}
    assert found and not any(found.values()), {name: rows for name, rows in found.items() if rows}


def test_on_a_phone_a_wide_table_keeps_its_row_names(visit):
    page = visit(page_defining(StableMIL), 390)
    table = page.locator("main table.dataframe").first
    name, last = (table.locator(f"tbody tr > :{end}-child").first for end in ("first", "last"))
    start = name.bounding_box()["x"]
    assert last.bounding_box()["x"] > 390
    table.evaluate("e => e.scrollLeft = e.scrollWidth")
    assert last.bounding_box()["x"] < 390
    assert name.bounding_box()["x"] == pytest.approx(start, abs=1)


def test_a_laptop_shows_the_contents_beside_whole_lines_of_code(visit):
    page = visit(page_defining(stablemil.negative_bags_needed), 1280)
    contents, text = (page.locator(part).bounding_box() for part in ("#TOC", "main"))
    assert text["x"] + text["width"] <= contents["x"] <= 1280 - contents["width"]
    assert page.locator("#TOC a").first.is_visible()
    assert page.eval_on_selector_all(
        "main pre", "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )


def test_on_a_phone_wide_maths_scrolls_by_itself_and_shows_it(visit):
    page = visit(page_defining(stablemil.negative_bags_needed), 360)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    formulas = page.locator("math[display=block]").all()
    wide = next(
        each for each in formulas if each.evaluate("e => e.scrollWidth > e.clientWidth + 40")
    )
    shaded = wide.screenshot()
    wide.evaluate("e => e.style.background = 'none'")
    assert wide.screenshot() != shaded
