"""The pages in a real browser: at a desk, on a phone, from the keyboard, and printed on A4."""

import re
import shutil

import numpy as np
import pytest
from scipy.special import expit
from test_report import GRID, HOSTILE, cohort, hostile  # noqa: F401

import stablemil
from stablemil import Bags, StableMIL, WeakSignalWarning, read_bags
from stablemil.evaluation import audit_model, cross_val_explain, write_report

QUICK = {"n_starts": 4, "n_landmarks": 50, "random_state": 0}
TILE, MPP, PINK, PURPLE, GREEN = 160, 0.5, (225, 150, 190), (70, 20, 120), (40, 150, 60)
LONG_ID = "TCGA-{:02}-4102-01Z-00-DX1.8f2c9a7e-5d41-4b7a"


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
    page = browser.new_page(has_touch=True)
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
    picture = page.locator(".panel:has(:target) .map img").first
    width = picture.bounding_box()["width"]
    picture.click()
    assert picture.bounding_box()["width"] > 2 * width > 0
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") == 6


def check_that_each_cards_example_opens_on_that_very_instance(page):
    cards = page.locator(".group").all()
    assert any("Background" in card.inner_text() for card in cards)
    for card in cards:
        example = card.locator(".example").last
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
    for cell in page.locator("details[open] tbody tr").first.locator("td:visible").all():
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
    number = visit(three_classes).locator(".ring .number").first
    style = "n => [getComputedStyle(n).color, getComputedStyle(n).backgroundColor]"
    assert number.evaluate(style) == ["rgb(28, 36, 48)", "rgb(255, 255, 255)"]


@pytest.fixture(scope="module")
def slides(browser, tmp_path_factory):
    """Pink slides of 4 by 3 tiles. Tumours have a purple tile, and most of them a row of ink."""
    for package in ("timm", "openslide"):
        pytest.importorskip(package, reason='needs pip install "stablemil[images]"')
    import tifffile

    from stablemil.images import embed
    from stablemil.images.encoders import write_toy_encoder

    home, rng = tmp_path_factory.mktemp("slides"), np.random.default_rng(0)
    y = np.array(["tumour", "normal"]).repeat(2)[np.arange(48) % 4]
    is_inked = (y == "tumour") ^ (np.arange(48) // 2 % 5 == 0)
    (home / "images").mkdir()
    for number, label in enumerate(y):
        tiles = rng.normal(PINK, 1, (3, 4, 3))
        tiles[0, 2] += (label == "tumour") * np.subtract(PURPLE, PINK)
        tiles[2] += is_inked[number] * np.subtract(GREEN, PINK)
        pixels = tiles.astype(np.uint8).repeat(TILE, 0).repeat(TILE, 1)
        scale = {
            "resolution": (1e4 / MPP,) * 2,
            "resolutionunit": "centimeter",
            "tile": (TILE,) * 2,
        }
        tifffile.imwrite(home / "images" / f"{LONG_ID.format(number)}.tif", pixels, **scale)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        toy = write_toy_encoder(home / "toy")
        embed(home / "images", home / "features", toy, tile=TILE, mpp=MPP, progress=False)
    bags, _ = read_bags(home / "features")
    bags.patients, bags.sites = np.r_[0, 0, 1, 1, 2:46], np.repeat(["Leeds", "Lyon"], 24)
    return home, bags, y


@pytest.fixture(scope="module")
def study(slides):
    home, bags, y = slides
    found = cross_val_explain(StableMIL(**QUICK), bags, y, n_folds=2, random_state=7)
    found.write_report(home / "study.html", target="diagnosis")
    return found, home / "study.html"


def colour_of(picture):
    return picture.evaluate(
        """async image => {
            await image.decode();
            const canvas = new OffscreenCanvas(1, 1).getContext("2d");
            canvas.drawImage(image, 0, 0, 1, 1);
            return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
        }"""
    )


@pytest.mark.parametrize("opening", ["click", "tap", "Enter"])
def test_a_positive_slides_top_tile_opens_whole_beside_its_place(visit, study, opening):
    page = visit(study[1])
    panel, viewer = page.locator(".panel").first, page.locator("#viewer")
    assert panel.locator(".ring:visible").count() == 5
    numbers = ", ".join(panel.locator(".ring .number").all_inner_texts())
    assert sorted(numbers.split(", ")) == list("12345")
    tile = panel.locator(".tile").first
    tile.press(opening) if opening == "Enter" else getattr(tile, opening)()

    picture = page.locator("#views > img")
    assert colour_of(picture) == pytest.approx(PURPLE, abs=8)
    assert (
        picture.evaluate("image => image.naturalWidth") == TILE <= picture.bounding_box()["width"]
    )
    whole, ring, bar = (
        viewer.locator(part).bounding_box() for part in (".map", ".ring:visible", ".scale i")
    )
    x, y = (
        (ring[a] + ring[b] / 2 - whole[a]) / whole[b] for a, b in (("x", "width"), ("y", "height"))
    )
    assert (x, y) == pytest.approx((2.5 / 4, 0.5 / 3), abs=0.01)
    assert viewer.locator(".scale").inner_text() == "100 µm"
    assert bar["width"] / whole["width"] == pytest.approx(100 / (4 * TILE * MPP), abs=0.01)

    page.keyboard.press("ArrowRight")
    assert "number 2" in page.inner_text("#viewed")
    assert viewer.locator(".ring:visible").bounding_box() != ring
    page.keyboard.press("Escape")
    assert not viewer.is_visible()


def test_a_tile_of_a_gallery_leads_to_its_row(visit, study):
    page = visit(study[1])
    page.locator(".gallery .tile").last.click()
    place = re.search(r"at \d+, \d+", page.inner_text("#viewed"))[0]
    assert page.locator("#viewer .ring:visible").count() == 1
    page.click("#visit")
    assert place in page.inner_text("tr:target") and not page.is_visible("#viewer")


def test_a_study_says_what_it_predicts_how_well_and_how_it_was_run(visit, study):
    found, path = study
    page, auc = visit(path), found.metrics.loc["auc"]
    assert page.inner_text(".headline b").startswith(
        "Predicting diagnosis (tumour against normal): "
        f"AUC {auc['value']:.2f} ({auc['low']:.2f} to {auc['high']:.2f}) within sites, p "
    )
    pairs = list(zip(found.predictions["label"], found.predictions["call"], strict=True))
    cells = [pairs.count((a, b)) for a in ("normal", "tumour") for b in ("normal", "tumour")]
    assert list(map(int, page.locator(".confusion td").all_inner_texts())) == cells
    assert f"{cells[3]} of 24 labelled tumour" in page.inner_text(".headline")
    methods = page.inner_text("#methods + .card")
    facts = [f"stablemil {stablemil.__version__}", "46 patients, at 2 sites", "seed 7", "2-fold"]
    facts += [
        "n_landmarks=50",
        "tiles of 160 pixels",
        "0.5 µm per pixel",
        "one-sided rank correlation test",
    ]
    assert [fact for fact in facts if fact not in methods] == []
    assert re.search(r"run on \d{4}-\d\d-\d\d", methods)
    assert "never saw its patient" in page.inner_text("dl")


def check_that_a_phone_cuts_nothing_off(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    cut = """[...document.querySelectorAll("summary > *, td, .card, .headline")]
        .filter(each => each.scrollWidth > each.clientWidth + 1
            || each.getBoundingClientRect().right > 390)
        .map(each => each.textContent)"""
    assert page.evaluate(cut) == []


def test_a_phone_shows_whole_ids_and_labels(visit, study):
    page = visit(study[1])
    check_that_a_phone_cuts_nothing_off(page)
    row = page.locator("summary").first
    assert re.fullmatch(LONG_ID.replace("{:02}", r"\d\d"), row.locator("b").inner_text())
    assert row.locator("[data-name=Label]:visible").inner_text() == "tumour"
    page.locator(".strip .tile").first.tap()
    assert page.evaluate("viewer.scrollWidth <= viewer.clientWidth")


def printed(page):
    """The text of each sheet."""
    sheets = pytest.importorskip("pypdfium2").PdfDocument(page.pdf(prefer_css_page_size=True))
    assert sheets[0].get_size() == pytest.approx((595, 842), abs=2)  # A4, in points
    return [" ".join(sheet.get_textpage().get_text_range().split()) for sheet in sheets]


def test_on_a4_every_sheet_of_the_list_has_the_header_and_tells_of_a_filter(visit, study):
    page = visit(study[1])
    row, header = (
        r"(Leeds|Lyon) (tumour|normal) (tumour|normal) [<>\d]",
        "Slide Site Label Predicted",
    )
    sheets = [text for text in printed(page) if re.search(row, text)]
    assert sum(len(re.findall(row, text)) for text in sheets) == 48
    assert len(sheets) > 1 and all(header in text and "Filtered" not in text for text in sheets)
    page.select_option("#show", label="Predicted tumour")
    page.fill("#search", "Leeds")
    table = study[0].predictions
    count = ((table["call"] == "tumour") & (table["site"] == "Leeds")).sum()
    sheets = [text for text in printed(page) if re.search(row, text)]
    assert sum(len(re.findall(row, text)) for text in sheets) == count
    assert all(
        f"Filtered list, {count} of 48: Predicted tumour, matching" in text for text in sheets
    )


def test_where_nothing_was_found_no_cause_is_shown_and_no_patient_invented(visit, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 6, 3)), np.arange(40) % 2
    with pytest.warns(WeakSignalWarning):
        found = cross_val_explain(StableMIL(**QUICK), x, y, n_folds=2)
    found.write_report(tmp_path / "nothing.html")
    page = visit(tmp_path / "nothing.html")
    assert page.inner_text(".headline.doubt b").startswith(
        "Nothing was found that predicts class 1"
    )
    assert page.locator(".group, .listing table").count() == 0
    text = page.inner_text("main")
    assert "never saw it." in text and "No patients were given" in text
    assert not re.search("its patient|count patients|patient's|within (a )?site", text)
    check_that_a_phone_cuts_nothing_off(page)


def test_an_audit_shows_the_shortcuts_tiles_and_defines_its_words(visit, slides):
    home, bags, y = slides
    pink, ink = bags[4][0], bags[4][-1]

    def fooled(some):
        gaps = [np.linalg.norm(x - ink, axis=1).min() / np.linalg.norm(pink - ink) for x in some]
        return expit(5 - 20 * np.array(gaps))

    audit = audit_model(fooled, bags, y, pos_label="tumour")
    audit.write_report(home / "audit.html")
    page = visit(home / "audit.html")
    page.locator(".group .tile").first.click()  # of the concept with the most at stake
    assert colour_of(page.locator("#views > img")) == pytest.approx(GREEN, abs=8)
    assert not page.is_visible("#visit")
    page.click("#close")
    terms = {term.lower() for term in page.locator("dt").all_inner_texts()}
    assert {"harmless", "missed", "changed sides", *audit.concepts["role"]} <= terms
    for site in ("Leeds", "Lyon"):
        assert (
            page.locator(".card", has_text=f"At random from {site}").locator(".tile").count() == 8
        )
    check_that_a_phone_cuts_nothing_off(page)
