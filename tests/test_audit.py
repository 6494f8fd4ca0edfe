"""An audit flags the models that a shift will hurt, and no others, and leaves them as they were."""

from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from typer.testing import CliRunner

from stablemil import Bags, write_bags
from stablemil.baselines import MeanLogistic, SummaryForest
from stablemil.cli import app
from stablemil.data import SlideBags
from stablemil.evaluation import audit_model, concepts
from stablemil.evaluation.interventions import black_box

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def small_search(monkeypatch):
    monkeypatch.setattr(concepts, "SEARCH", replace(concepts.SEARCH, n_starts=8, n_landmarks=60))


@cache
def cohort(fault="mark", agreement=0.85, n=120):
    """A cause in feature 0, and in feature 1 a mark or a stain that goes with the label."""
    rng = np.random.default_rng(0)
    y = np.arange(n) % 2
    is_faulty = y == (np.arange(n) // 2 % 20 < 20 * agreement)
    x = rng.normal(size=(n, 10, 4))
    x[:, 0, 0] += 7 * y
    if fault == "mark":
        x[is_faulty, 1, 1] += 7
    elif fault == "stain":
        x[is_faulty, :, 1] += 3
    return Bags(x, feature_names=["size", "ink", "c", "d"]), y, is_faulty


def top_of(column, level):
    return lambda bags: [expit(3 * (bag[:, [column]].max() - level)) for bag in bags]


SOUND, FOOLED = top_of(0, 4), top_of(1, 4)


def test_a_mark_is_found_and_its_harm_forecast_within_the_budget():
    bags, y, is_marked = cohort()
    asked = []

    def counted(listed):
        asked.extend(map(len, listed))
        return FOOLED(listed)

    audit = audit_model(counted, bags, y)
    (shortcut,) = audit.shortcuts.itertuples()
    is_mark = np.outer(is_marked, np.arange(10) == 1).ravel()
    assert np.mean((audit.instances.concept == shortcut.concept) == is_mark) > 0.99
    assert shortcut.lean_low > 0.8 and shortcut.defying_accuracy < 0.1
    assert audit.concepts.role["witness"] == "missed"
    assert audit.forecast == pytest.approx(0.15, abs=0.08)
    assert audit.forecast_interval[0] < audit.forecast < audit.forecast_interval[1]
    assert sum(asked) < 15 * bags.n_instances


def test_a_model_that_ignores_the_mark_has_no_shortcut():
    audit = audit_model(SOUND, *cohort()[:2])
    assert audit.shortcuts.empty and audit.forecast == audit.accuracy
    assert audit.concepts.role["witness"] == "cause"
    assert "refuted" in set(audit.concepts.labels)


def test_a_mark_that_no_bag_defies_is_not_called_a_shortcut():
    audit = audit_model(FOOLED, *cohort(agreement=1)[:2])
    assert audit.shortcuts.empty


def test_a_mark_with_no_cause_to_refute_it_is_undetermined():
    bags, y, is_marked = cohort()
    x = bags.matrix.reshape(120, 10, 4).copy()
    x[:, 0, 0] -= 7 * y
    x[is_marked, 1:6, 1] += 7
    x[:, :, 1] += 3 * is_marked[:, None]
    audit = audit_model(FOOLED, x, y, kinds=x[..., 1].ravel() > 6)
    assert audit.shortcuts.empty and audit.finding == "undetermined"


def test_a_stain_is_a_look_and_another_sites_look_moves_the_calls(tmp_path):
    bags, y, is_stained = cohort("stain")
    sites = np.where(is_stained, HOSTILE, "pale")
    audit = audit_model(
        lambda b: [expit(3 * x[:, 1].mean() - 4.5) for x in b], bags, y, sites=sites
    )
    assert audit.shortcuts.index.tolist() == ["look of the site"]
    assert audit.sites.has_look.to_dict() == {HOSTILE: 1, "pale": 0}
    assert audit.sites.calls_changed.min() > 0.9
    assert audit.sites.accuracy["pale"] == pytest.approx(0.85)
    audit.write_report(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "<span>ink</span>" in page and "&lt;img src=x" in page and "<img" not in page
    assert page.count('data-name="Have the look"') == 2 and "the random seed 0" in page
    assert audit_model(SOUND, bags, y, sites=sites).sites.calls_changed.max() < 0.05


def test_the_verdict_is_the_same_with_another_seed():
    bags, y, _ = cohort()
    for model, finding in ((FOOLED, "shortcut"), (SOUND, "none")):
        assert audit_model(model, bags, y, random_state=3).finding == finding


def test_a_sites_look_is_a_shortcut_even_where_it_says_nothing_of_the_label():
    bags, y, is_stained = cohort("stain", agreement=0.5)
    audit = audit_model(top_of(1, 3), bags, y, sites=is_stained)
    assert audit.shortcuts.index.tolist() == ["look that the model favours"]
    assert "of its predictions" in audit.verdict() and audit.forecast == audit.accuracy


def test_a_model_that_knows_the_bags_by_heart_is_not_cleared():
    bags, y, _ = cohort("none")
    y = np.random.default_rng(1).permutation(y)
    audit = audit_model(SummaryForest(random_state=0).fit(bags, y), bags, y)
    assert audit.finding == "undetermined" and "has not seen" in audit.verdict()


def test_noise_has_no_shortcut():
    bags, y, _ = cohort("none")
    y = np.random.default_rng(1).permutation(y)
    assert set(audit_model(MeanLogistic().fit(bags, y), bags, y).concepts.role) == {"harmless"}


def test_your_own_kinds_and_sparse_bags():
    bags, y, _ = cohort()
    kinds = np.select([bags.matrix[:, 0] > 4, bags.matrix[:, 1] > 4], ["tumour", "pen"], "stroma")
    thin = Bags(map(sparse.csr_array, bags), annotations={"type": kinds})
    roles = audit_model(FOOLED, thin, y, kinds="type").concepts.role
    assert roles.to_dict() == {"pen": "shortcut", "stroma": "harmless", "tumour": "missed"}


def test_slides_on_disk_give_the_same_audit(tmp_path):
    bags, y, _ = cohort()
    paths = [tmp_path / f"{i}.npy" for i in range(len(y))]
    for path, bag in zip(paths, bags, strict=True):
        np.save(path, bag)
    first, second = (audit_model(FOOLED, each, y).concepts for each in (bags, SlideBags(paths)))
    pd.testing.assert_frame_equal(first, second)


class Top(torch.nn.Module):
    """One rule, with the inputs and outputs that modules come with."""

    def __init__(self, form):
        super().__init__()
        self.form, self.norm = form, torch.nn.BatchNorm1d(1, eps=0)
        self.drop = torch.nn.Dropout(0.5)

    def forward(self, x):
        x = x[0] if "batched" in self.form else x
        if x.ndim != 2:
            raise RuntimeError("wrong shape")
        logit = 3 * (self.norm(self.drop(x[:, [1]])).max() - 4)
        if "two" in self.form:
            return torch.stack([0 * logit, logit])[None], "attention"
        return logit.sigmoid() if "probability" in self.form else logit


@pytest.mark.parametrize("form", ["logit", "probability", "two", "batched logit", "batched two"])
def test_a_module_is_read_rightly_and_left_as_it_was(form):
    bags, y, _ = cohort()
    module = Top(form)
    module.drop.eval()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    assert_allclose(black_box(module, bags, y, None).chances, FOOLED(bags), atol=1e-5)
    assert module.norm.training and not module.drop.training
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())


def test_the_class_with_the_cause_is_audited_wherever_it_sorts():
    bags, y, _ = cohort()
    labels = np.array(["normal", "cancer"])[y]
    model = MeanLogistic(pos_label="cancer").fit(bags, labels)
    assert_array_equal(
        black_box(model, bags, labels, None).chances, model.predict_proba(bags)[:, 0]
    )
    of_normal = black_box(lambda some: 1 - np.array(SOUND(some)), bags, labels, None)
    assert_allclose(of_normal.chances, SOUND(bags), atol=1e-9)
    with pytest.raises(ValueError, match="Pass y == 'cancer'"):
        black_box(SOUND, bags, labels, None)


def test_mistakes_are_explained():
    bags, y, _ = cohort()
    for model, labels, options, message in [
        ("a model", y, {}, "not a str"),
        (lambda b: [0.5], y, {}, "one row for each bag"),
        (lambda b: [np.nan] * len(b), y, {}, "NaN"),
        (torch.nn.Linear(4, 1), y, {}, "one answer for a bag"),
        (MeanLogistic(), y, {}, "not fitted"),
        (SOUND, np.arange(120) % 3, {}, "Set pos_label"),
        (SOUND, np.arange(120) < 5, {}, "at least 10 bags"),
        (SOUND, y, {"kinds": "type"}, "no annotation 'type'"),
        (SOUND, y, {"kinds": np.arange(1200)}, "1200 kinds"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit_model(model, bags, labels, **options)


def test_the_command_audits_a_saved_model(tmp_path):
    bags, y, _ = cohort("stain")
    with chdir(tmp_path):
        write_bags("t.npz", bags, y)
        MeanLogistic().fit(bags, y).save("model")
        done = CliRunner().invoke(app, "audit model t.npz -o c.csv --instances i.csv")
        assert done.exit_code == 0, done.output
        assert "shortcut" in set(pd.read_csv("c.csv").role)
        assert len(pd.read_csv("i.csv")) == 1200 and Path("stablemil-audit.html").exists()
        for command, status, message in [
            ("audit nowhere t.npz", 2, "module:function"),
            ("audit no_such_module:f t.npz", 1, "Cannot import"),
            ("audit model t.npz -o model", 2, "among the inputs"),
        ]:
            done = CliRunner().invoke(app, command)
            assert done.exit_code == status and message in done.output


@pytest.mark.parametrize("more", ["", "--pos-label 1"])
def test_survival_is_refused_by_name(tmp_path, more):
    bags, y, _ = cohort("stain")
    lives = pd.DataFrame({"time": np.arange(len(y)) + 1.0, "event": np.asarray(y) == y[0]})
    with chdir(tmp_path):
        write_bags("t.npz", bags, lives)
        done = CliRunner().invoke(app, f"audit numpy:zeros_like t.npz {more}")
    assert done.exit_code == 1 and "needs two classes" in done.output
