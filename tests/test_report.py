"""The report says what the model found, stays small, and keeps every id as text."""

import base64
import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import make_pipeline

from stablemil import Bags, StableMIL, WeakSignalWarning
from stablemil.baselines import MILES, MiFV
from stablemil.data.slides import SlideBags
from stablemil.evaluation import cross_val_explain, findings, plot_heatmap, write_report
from stablemil.evaluation.findings import Grid
from stablemil.stable.model import UNDECIDED
from stablemil.stable.scorers import Kernel

HOSTILE = "\"'><img src=x onerror=alert(1)></script>{{ 7 * 7 }}"
NAMES = ["size", "stain", "shape"]
GRID = np.argwhere(np.ones((6, 4))) * 256  # 6 wide, 4 high


def cohort(classes):
    """Tumours have one large instance, cysts one of odd shape, and most tumours a stain."""
    rng, y = np.random.default_rng(0), np.array(classes * 20)
    x, stained = rng.normal(size=(len(y), 24, 3)), (y == classes[0]) ^ (np.arange(len(y)) % 7 == 0)
    x[y == classes[0], 9, 0] += 8
    x[y == "cyst", 2, 2] += 8
    x[stained, 14:, 1] += 6
    details = {"sites": np.where(stained, "north", "south"), "coords": np.tile(GRID, (len(y), 1))}
    return Bags(x, [f"s{i}" for i in range(len(y))], feature_names=NAMES, **details), y


def fitted(bags, y, pos_label):
    return StableMIL(n_starts=6, n_landmarks=60, pos_label=pos_label, random_state=0).fit(bags, y)


@pytest.fixture(scope="module")
def study():
    bags, y = cohort(["tumour", "normal"])
    return fitted(bags, y, "tumour"), bags, y


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.source = [], "", path.read_text(encoding="utf-8")
        self.feed(self.source.replace("<", " <"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += "" if self.lasttag in ("style", "script") else data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]

    def pictures(self, alt):
        sources = [image["src"] for image in self.all("img") if alt in image["alt"]]
        files = [io.BytesIO(base64.b64decode(source.partition(",")[2])) for source in sources]
        return [np.asarray(Image.open(file)) for file in files]


@pytest.fixture
def report(tmp_path):
    def make(model, bags, **options):
        write_report(model, bags, tmp_path / "report.html", **options)
        return Page(tmp_path / "report.html")

    return make


def test_the_cards_name_the_cause_and_the_background(study, report):
    model, bags, y = study
    text, roles = report(model, bags, y=y).text, model.explain(bags).role
    cause, along, *_ = re.split("Background that goes with", text)
    assert f"Likely causes of tumour {(roles == 'cause').sum()} instances" in cause
    assert re.search(r"deviations size \d\.\d higher", cause)
    assert re.search(r"by site north [34]\d% south (0|<1|\d)%.*stain \d\.\d higher", along)
    assert "Reversed" not in text
    assert "Reversed" in report(model, bags, y=np.roll(y, 1)).text


@pytest.fixture(scope="module")
def stained():
    """Only a stain goes with the label, and some bags of each class defy it."""
    bags, y = cohort(["tumour", "normal"])
    x = np.array(list(bags))
    x[y == "tumour", 9, 0] -= 8
    return Bags(x, feature_names=NAMES, coords=bags.coords), y


def test_what_may_be_a_confounder_is_shown_and_never_as_a_cause(stained, report):
    bags, y = stained
    model = fitted(bags, y, "tumour")
    page, roles = report(model, bags, y=y), model.explain(bags).role
    assert "cause" not in set(roles)
    count = (roles == UNDECIDED).sum()
    assert f"or confounders {count} instances They drive the prediction, but could not" in page.text
    assert re.search(r"could not be told from a confounder, have higher stain", page.text)
    assert "Likely causes of" not in page.text and "likely causes of" not in page.text
    assert 'class="found"' not in page.source and 'class="either"' in page.source
    maps = np.array(page.pictures("Map of roles"))
    assert (maps == findings.EITHER).sum() == count and not (maps == findings.CAUSE).any()
    assert 'alt="Share of causes or confounders in each bag' in page.source


def test_out_of_fold_shares_say_when_they_may_be_of_confounders(stained):
    found = cross_val_explain(StableMIL(n_starts=6, n_landmarks=60), *stained)
    assert (found.instances.role == UNDECIDED).any()
    assert "could not be told from a confounder, have higher stain" in found.describe()
    (ax,) = found.plot_shares().axes
    assert ax.get_xlabel().endswith("causes or confounders")
    drawn = np.concatenate([line.get_xdata() for line in ax.lines])
    assert 24 * drawn.sum() == pytest.approx(found.instances.role.str.startswith("cause").sum())
    plt.close()


def test_a_model_of_noise_comes_with_a_caution(study, report):
    model, bags, y = study
    assert "Nothing was found" not in report(model, bags).text
    noise, new = np.random.default_rng(0).normal(size=(2, 40, 24, 3))
    with pytest.warns(WeakSignalWarning):
        text = report(fitted(noise, y, "tumour"), new).text
    assert "Nothing was found" in text and "may be noise" in text
    assert "Likely cause" not in text


def test_training_bags_are_named_at_the_top_whatever_their_ids(study, report):
    model, bags, _ = study
    mixed = [*bags[:3].split(bags[:3].matrix.astype("f4")), *(bag + 0.01 for bag in bags[3:])]
    text = report(model, mixed).text
    assert text.index("3 of these 40 bags were used in training") < text.index("predicted tumour")
    assert "used in training" not in report(model, mixed[3:]).text


def test_a_call_that_differs_names_both_classes(study, report):
    model, bags, y = study
    page = report(model, bags, y=np.r_[["normal"], y[1:]])
    assert "s0 trained on south normal tumour" in page.text
    assert page.source.count('class="differs"') == 1


def test_a_widespread_cause_is_added_in_a_realistic_amount(study, report):
    x, y = np.random.default_rng(0).normal(size=(40, 24, 3)), np.arange(40) % 2
    is_cause = np.outer(y, np.arange(24) < 12) == 1
    x[is_cause, 0] += 4
    model = StableMIL(causes="many", n_starts=6, n_landmarks=60, random_state=0).fit(x, y)
    table, is_cause = model.explain(x), is_cause.ravel()
    called = table.role == "cause"
    assert called[is_cause].mean() > 0.7 > 0.02 > called[~is_cause].mean()
    assert "background" not in set(table.role)
    (copies,) = set(table.copies)
    assert copies == pytest.approx(24, abs=8)  # about half of the treated bag
    assert f"after adding {copies} copies" in report(model, x).text
    assert "after adding 1 copy" in report(*study[:2]).text

    fit = model.model_  # with no centred view, treated bags can be built for comparison
    views = (each.view for each in fit.equation.scorers)
    plain = [replace(view, centred=False) if isinstance(view, Kernel) else view for view in views]
    scorers = tuple(replace(s, view=v) for s, v in zip(fit.equation.scorers, plain, strict=True))
    model.model_ = replace(fit, equation=replace(fit.equation, scorers=scorers))
    hosts = x[y == 0]
    effects = model.explain(x[[1]], negative_bags=hosts).effect
    assert effects.nunique() > 1
    built = [[np.r_[bag, [each] * copies] for bag in hosts] for each in x[1]]
    assert effects.tolist() == [model.predict(treated).mean() for treated in built]


def test_the_maps_put_the_cause_where_it_is(study, report):
    page = report(*study[:2])
    heat, roles = page.pictures("Heat map"), page.pictures("Map of roles")
    x, y = GRID[9] // 256
    assert np.argwhere(roles[0] == findings.CAUSE).tolist() == [[y, x]]
    assert heat[0].shape == (4, 6)
    assert heat[0][y, x] == 14 > 7 > heat[-1].max()
    assert f"left:{100 * (x + 0.5) / 6:.1f}%;top:{100 * (y + 0.5) / 4:.1f}%" in page.source


def test_a_method_with_scores_only_claims_no_causes(study, report):
    _, bags, y = study
    model = MILES(pos_label="tumour", random_state=0).fit(bags, y)
    page = report(model, bags)
    assert "does not tell a cause from a background" in page.text
    assert "Likely cause" not in page.text
    assert len(page.pictures("Heat map")) == len(bags)
    healthy = report(model, bags[model.predict(bags) == "normal"])
    assert max(heat.max() for heat in healthy.pictures("Heat map")) <= 7


def test_one_class_s_cause_is_no_background_of_another(report):
    bags, y = cohort(["tumour", "normal", "cyst"])
    model = fitted(bags, y, ["tumour", "cyst"])
    text = report(model, bags, y=y).text
    for name, feature in [("cyst", "shape"), ("tumour", "size")]:
        assert re.search(rf"Likely causes of {name} \d.*?deviations (\w+)", text)[1] == feature
    (part,) = findings.findings_of(model, bags).parts()
    kinds = findings.kinds_of(part, None)
    assert set(kinds[0, kinds[1] == findings.CAUSE]) == {findings.UNRELATED}
    assert part.table["class"].equals(model.explain(bags)["class"])


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    bags, y = cohort([HOSTILE, "normal"])
    ids = [f"{HOSTILE}{i}" for i in range(len(bags))]
    details = {"patients": ids, "sites": [HOSTILE] * len(bags), "instance_ids": np.repeat(ids, 24)}
    bags = Bags(bags, ids, feature_names=[HOSTILE, "b", "c"], **details)
    path, model = tmp_path_factory.mktemp("report") / "report.html", fitted(bags, y, HOSTILE)
    y[3] = HOSTILE
    write_report(model, bags, path, y=y, title=HOSTILE, notes=[HOSTILE])
    return path


def test_every_value_stays_text_and_nothing_is_fetched(hostile):
    page = Page(hostile)
    assert len(page.all("script")) == 1
    assert f"{HOSTILE}39" in page.text
    for _, attributes in page.tags:
        assert not [name for name in attributes if name.startswith("on")]
        assert attributes.get("src", attributes.get("href", "#")).startswith(("data:", "#"))


def test_rows_and_pixels_are_bounded_and_a_lone_cause_still_shows(study, report, monkeypatch):
    model, bags, _ = study
    page = report(model, bags, max_bags=5)
    assert len(page.all("details")) == 5
    assert "covers all 40 bags" in page.text
    slide = np.zeros((100_000, 3))
    slide[54_321] = bags[0][9]
    monkeypatch.setattr(findings, "PIXELS", 50**2)
    page = report(model, Bags([slide], coords=np.argwhere(np.ones((400, 250)))))
    (roles,) = page.pictures("Map of roles")
    assert max(roles.shape) <= 50
    assert (roles == findings.CAUSE).sum() == 1
    assert len(page.source) < 30_000


def test_bags_of_every_storage_give_the_same_findings(study, report, tmp_path):
    model, bags, _ = study
    paths = [tmp_path / f"s{i}.npy" for i in range(6)]
    for path, bag in zip(paths, bags[:6], strict=True):
        np.save(path, bag)
    kinds = [list(bags[:6]), [sparse.csr_array(bag) for bag in bags[:6]], SlideBags(paths)]
    pages = [report(model, each) for each in kinds]
    assert len({tuple(row["data-sure"] for row in page.all("details")) for page in pages}) == 1
    assert "6 slides with 144 patches" in pages[-1].text
    assert not pages[-1].all("img")


def test_images_are_shown(report):
    y, x = np.arange(20) % 2, np.random.default_rng(0).random((20, 3, 3, 5, 5)) / 9
    x[y == 1, 1, 0] = 1  # a red square
    first = report(MILES(random_state=0).fit(x, y), x).pictures("number 1")[0]
    assert first.shape == (5, 5, 3)
    assert first[..., 0].min() == 255 > 40 > first[..., 1:].max()


def test_mistakes_are_explained_and_write_nothing(study, tmp_path):
    model, bags, y = study
    for method, options, message in [
        (MiFV(pos_label="tumour").fit(bags, y), {}, "MiFV scores whole bags only"),
        (make_pipeline(DummyClassifier()), {}, "not a DummyClassifier"),
        (StableMIL(), {}, "not fitted"),
        (model, {"y": ["benign"] * 40}, "Bag 's0' has label 'benign'"),
        (model, {"max_bags": 0}, "max_bags"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_report(method, bags, tmp_path / "report.html", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("coords", "shape"),
    [
        ([(5, 5)], (1, 1)),
        ([(5, 5), (5, 5)], (1, 1)),
        ([(0, 0), (0.1, 0), (0.2, 0), (0.3, 0)], (1, 4)),
        ([(-512, 0), (-256, 0), (-256, 256)], (2, 2)),
        ([(0, 0), (1, 0), (0, 1), (10**12, 0)], (1, 100)),
    ],
)
def test_odd_coordinates_give_a_small_grid(coords, shape):
    assert Grid.around(coords, max_side=100).shape == shape


def test_the_plot_has_y_pointing_down_and_checks_its_input():
    ax = plot_heatmap([(0, 0), (10, 0), (0, 10)], [1, 2, 3])
    assert_array_equal(ax.images[0].get_array().filled(0), [[1, 2], [3, 0]])
    assert ax.get_ylim() == (15, -5)
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="2 positions"):
        plot_heatmap([(0, 0), (1, 1)], [1, 2, 3])
    with pytest.raises(ValueError, match="finite"):
        plot_heatmap([(0, np.nan)], [1])
