"""The report in a real browser: with hostile text, three classes, 2,000 bags, and on a phone."""

import re
import shutil

import numpy as np
import pytest
from test_report import GRID, HOSTILE, cohort, hostile  # noqa: F401

from stablemil import Bags, StableMIL
from stablemil.evaluation import cross_val_explain, write_report

QUICK = {"n_starts": 4, "n_landmarks": 50, "random_state": 0}


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with api.sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in quiet]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a report, which must raise no error and fetch nothing."""
    page = browser.new_page()
    surprises, requests = [], []
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: surprises.append(what))
    page.route(
        re.compile("^(?!data:)"),
        lambda route: (requests.append(route.request.url), route.continue_()),
    )

    def open_page(path):
        page.set_viewport_size({"width": 1200, "height": 800})
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not surprises
    assert len({url.partition("#")[0] for url in requests}) <= 1  # the page itself


@pytest.fixture(scope="module")
def three_classes(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("browser") / "three.html"
    method = StableMIL(pos_label=["tumour", "cyst"], **QUICK)
    cross_val_explain(method, *cohort(["tumour", "normal", "cyst"] * 2), n_folds=2).write_report(
        path
    )
    return path


@pytest.fixture(scope="module")
def many_bags(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("browser") / "many.html"
    bags, y = cohort(["tumour", "normal"])
    model = StableMIL(pos_label="tumour", **QUICK).fit(bags, y)
    x = np.tile(bags.matrix, (50, 1)).reshape(2000, 24, 3) + 0.01
    labels = np.tile(y, 50)
    labels[[0, 500]] = "normal"
    coords = np.tile(GRID, (2000, 1)).astype(float)
    coords[200 * 24 :] = np.nan  # a driven browser takes seconds for each thousand pictures
    write_report(model, Bags(x, coords=coords), path, y=labels)
    return path


def test_searching_sorting_and_enlarging_work_with_hostile_text(visit, hostile):  # noqa: F811
    page = visit(hostile)
    assert page.title() == HOSTILE
    rows = page.locator("summary b:visible")
    page.select_option("#order", "name")
    assert rows.all_inner_texts() == [f"{HOSTILE}{i}" for i in range(40)]
    page.select_option("#show", "differs")
    assert rows.all_inner_texts() == [f"{HOSTILE}3"]
    page.fill("#search", "no such bag")
    assert page.inner_text("#count") == "0 of 40"
    page.locator("a[href^='#instance-']").last.click()
    picture = page.locator(".panel:has(:target) img").first
    width = picture.bounding_box()["width"]
    picture.click()
    assert picture.bounding_box()["width"] > 2 * width > 0
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") == 6


def check_that_each_cards_example_opens_on_that_very_instance(page):
    cards = page.locator(".group").all()
    assert any("Background" in card.inner_text() for card in cards)
    for card in cards:
        example = card.locator("div:has(> a)").last
        place = example.inner_text().partition(" at ")[2]
        example.locator("a").click()
        row = page.locator("tr:target")
        assert 0 <= row.bounding_box()["y"] < 800
        assert place in row.inner_text()
        role = {"Li": "cause", "Ba": "background", "As": "associated"}[card.inner_text()[:2]]
        assert role in row.inner_text() and "% → " in row.inner_text()
    assert page.evaluate(
        "Promise.all([...document.querySelectorAll('.plot')].map(i => i.decode()))"
    )


def check_that_on_a_phone_the_role_is_on_the_screen(page):
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for cell in page.locator("details[open] tr").nth(1).locator("td:visible").all():
        box = cell.bounding_box()
        assert box["x"] + box["width"] <= 360
    assert page.locator("td.role").first.is_visible()


def check_that_after_back_the_list_agrees_with_the_filters(page):
    def agrees(count):
        page.wait_for_timeout(300)
        assert page.input_value("#show") == "c0"
        assert page.locator("#list > :not([hidden])").count() == count
        assert page.inner_text("#count").startswith(f"{count:,} of")

    page.select_option("#show", "c0")
    count = page.locator("#list > [data-tags~=c0]").count()
    page.goto("about:blank")
    page.go_back()
    agrees(count)
    page.locator("a[href^='#instance-']").first.click()
    page.go_back()
    page.wait_for_timeout(300)
    wanted = page.locator(f"#list > [data-tags~={page.input_value('#show')}]").count()
    assert page.locator("#list > :not([hidden])").count() == wanted


@pytest.mark.parametrize("report", ["three_classes", "many_bags"])
def test_a_reader_can_find_their_way(visit, report, request):
    page = visit(request.getfixturevalue(report))  # once, as 2,000 bags take a while to open
    check_that_each_cards_example_opens_on_that_very_instance(page)
    check_that_on_a_phone_the_role_is_on_the_screen(page)
    check_that_after_back_the_list_agrees_with_the_filters(page)


def test_ring_numbers_are_dark_on_white(visit, three_classes):
    number = visit(three_classes).locator(".map b span").first
    style = "n => [getComputedStyle(n).color, getComputedStyle(n).backgroundColor]"
    assert number.evaluate(style) == ["rgb(28, 36, 48)", "rgb(255, 255, 255)"]
