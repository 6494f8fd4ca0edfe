"""What `StableMIL()` promises beyond the common contract."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import StratifiedKFold, cross_val_score

from stablemil import Bags, SiteWarning, StableMIL, WeakSignalWarning, instance_effects
from stablemil.data import CLASSIC_SETS, background_shift, load_classic, stain_shift, toy_task
from stablemil.data.shifts import toy_instances


def clouds(distance, n_features=20):
    """Eight Gaussian classes, each `distance` from the origin along an axis of its own."""
    rng = np.random.default_rng(0)
    classes = rng.integers(8, size=40_000)
    return rng.normal(size=(40_000, n_features)) + distance * np.eye(8, n_features)[
        classes
    ], classes


def quick(**parameters):
    return StableMIL(**{"n_landmarks": 150, "n_starts": 12, "random_state": 0, **parameters})


def shifted_accuracy(task, **fit):
    return quick().fit(task.train.bags, task.train.y, **fit).score(task.test.bags, task.test.y)


@pytest.mark.parametrize("n_causes", [(1, 1), (7, 8)], ids=["one cause", "many causes"])
@pytest.mark.parametrize(
    ("backgrounds", "amount"),
    [((1,), 1), ((1, 2), 0.5), ((1, 2), 0.9)],
    ids=["pen", "half", "most"],
)
def test_resists_backgrounds_of_every_size(backgrounds, amount, n_causes):
    task = background_shift(
        *clouds(6), 0, backgrounds, amount=amount, n_causes=n_causes, random_state=0
    )
    assert shifted_accuracy(task) > 0.93


def test_resists_a_stain_unaided():
    assert shifted_accuracy(stain_shift(*clouds(6), 0, strength=2, random_state=0)) > 0.93


def test_keeps_an_offset_direction_that_holds_the_cause():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    x = rng.normal(size=(400, 10, 5))
    x[:, :, 0] += 1.5 * rng.normal(size=(400, 1))
    x[y == 1, 0, 0] += 12
    assert quick().fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.95


@pytest.mark.filterwarnings("ignore::stablemil.SiteWarning")
def test_offsets_of_known_sites_do_not_mislead():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    training = np.arange(600) < 200
    sites = np.where(training, np.where(y, rng.integers(4, size=600), 0), rng.integers(4, size=600))
    sites[:200:20] = rng.integers(1, 4, size=10)
    x = (
        rng.normal(size=(600, 15, 20))
        + np.r_[np.zeros((1, 20)), 0.5 * rng.normal(size=(3, 20))][sites, None]
    )
    x[y == 1, 0, 0] += 5
    model = quick().fit(x[training], y[training], sites=sites[training])
    assert model.score(x[~training], y[~training]) > 0.9


def test_a_site_that_predicts_the_label_is_named(task):
    bags, y = task.train.bags, task.train.y
    names = np.where(y | (np.arange(len(y)) < 6), "north", "south")
    with pytest.warns(SiteWarning, match=r"from site 'north' have the label 1, and 0% .* 'south'"):
        quick().fit(bags, y, sites=names)
    with pytest.raises(ValueError, match="every site holds one class"):
        quick().fit(bags, y, sites=y)
    for harmless in (task.train.sites, ["only"] * len(y), np.arange(len(y)) // 3):
        with warnings.catch_warnings(action="error"):
            assert quick().fit(bags, y, sites=harmless).score(task.test.bags, task.test.y) > 0.8
    with pytest.raises(ValueError, match="one site for each of the 60 bags"):
        quick().fit(bags, y, sites=names[1:])


@pytest.mark.parametrize("routing", [False, True])
def test_sites_pass_through_cross_validation(task, routing):
    sites = pd.Series(
        np.where(task.train.y | (np.arange(60) % 10 == 0), "a", "b"), index=np.arange(60)[::-1]
    )
    with sklearn.config_context(enable_metadata_routing=routing):
        model = quick().set_fit_request(sites=True) if routing else quick()
        with pytest.warns(SiteWarning, match="0% of those from site 'b'"):
            scores = cross_val_score(
                model, task.train.bags, task.train.y, params={"sites": sites}, cv=2
            )
    assert scores.mean() > 0.8


def noisy_bags(rng, n_bags, prevalence):
    """Bags whose cause is faint enough for the probabilities to matter."""
    y, x = rng.random(n_bags) < prevalence, rng.normal(size=(n_bags, 8, 4))
    x[y, 0, 0] += 3
    return x, y


@pytest.mark.parametrize("prevalence", [0.1, 0.5, 0.85])
def test_probabilities_are_calibrated(prevalence):
    rng = np.random.default_rng(0)
    model = quick().fit(*noisy_bags(rng, 1000, prevalence))
    bags, y = noisy_bags(rng, 8000, prevalence)
    chances = model.predict_proba(bags)[:, 1]
    tenths = np.array_split(chances.argsort(), 10)
    assert np.mean([abs(chances[rows].mean() - y[rows].mean()) for rows in tenths]) < 0.05
    assert chances.std() > 0.1


def test_noise_gives_a_warning_and_neither_confidence_nor_backgrounds():
    rng, boldness = np.random.default_rng(0), []
    with pytest.warns(WeakSignalWarning, match="little better than chance"):
        models = [quick().fit(rng.normal(size=(80, 10, 8)), np.arange(80) % 2) for _ in range(4)]
    for model in models:
        bags = rng.normal(size=(200, 10, 8))
        boldness.append(np.abs(model.predict_proba(bags) - 0.5).mean())
        assert (model.explain(bags).role == "background").mean() < 0.05
    assert np.mean(boldness) < 0.06


def test_intervals_cover_the_true_effect():
    rng, exact, approximate = np.random.default_rng(0), [], []
    candidates = np.zeros((1, 25, 4))
    candidates[0, :, 0] = np.linspace(-2, 4, 25)
    population = Bags(noisy_bags(rng, 5000, 0)[0])
    for seed in range(30):
        model = quick(random_state=seed, n_landmarks=50, n_starts=4).fit(*noisy_bags(rng, 200, 0.5))
        truth = instance_effects(model, candidates[0], population)
        tables = [model.explain(candidates, noisy_bags(rng, 60, 0)[0]) for _ in range(15)]
        exact += [(t.effect_low <= truth) & (truth <= t.effect_high) for t in tables]
        table = model.explain(candidates)
        approximate.append((table.effect_low <= truth) & (truth <= table.effect_high))
    assert np.mean(exact) >= 0.95
    assert np.mean(approximate) >= 0.9


@pytest.mark.parametrize("causes", ["few", "many"])
def test_explain_agrees_with_the_rest_of_the_api(task, causes):
    model = quick(causes=causes).fit(task.train.bags, task.train.y)
    bags = Bags(task.test.bags[:3], ids=["007", "b", "c"])
    negatives = task.unshifted.bags[task.unshifted.y == 0]
    table = model.explain(bags, negatives)
    assert table.bag.tolist() == np.repeat(["007", "b", "c"], bags.sizes).tolist()
    assert_array_equal(table.position, np.concatenate([np.arange(n) for n in bags.sizes]))
    assert_allclose(table.score, np.concatenate(model.instance_scores(bags)))
    assert_allclose(table.score, model.decision_function(bags.instances[:, None]))
    assert_allclose(table.effect, instance_effects(model, bags, negatives))
    assert_allclose(table.untreated_rate, model.predict(negatives).mean())
    with pytest.raises(ValueError, match="confidence"):
        model.explain(bags, confidence=95)


def test_one_cause_in_a_huge_bag_is_found():
    train = toy_task(random_state=0).train
    bag = np.random.default_rng(0).normal(scale=0.5, size=(200_000, 2))
    model = quick().fit(train.bags, train.y)
    assert model.predict([bag]) == 0
    bag[123_456] = [5, 0]
    table = model.explain([bag])
    assert table.position[table.role == "cause"].tolist() == [123_456]


@pytest.mark.filterwarnings("ignore::stablemil.WeakSignalWarning")
def test_costs_little_when_nothing_shifts(real_data):
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    model = StableMIL(random_state=0)
    scores = [cross_val_score(model, *load_classic(name), cv=folds).mean() for name in CLASSIC_SETS]
    assert np.mean(scores) >= 0.8


def test_finds_a_cause_that_differs_in_one_feature_of_fifty():
    assert shifted_accuracy(toy_task(n_features=50, bag_size=(15, 25), random_state=100)) > 0.7


def test_a_stain_that_the_model_removes_is_still_shown_as_background():
    x, classes = toy_instances(("other", "dog"), 10, 0)
    task = stain_shift(x, classes, "dog", strength=2.0, n_train=80, n_test=40, random_state=0)
    model = StableMIL(n_starts=4, n_landmarks=100, random_state=0)
    evidence = model.fit(task.train.bags, task.train.y).explain(task.test.bags)
    ordinary = ~np.concatenate(task.test.instance_labels)
    stained = task.test.sites[task.test.bags.owners] == 1
    assert model.score(task.test.bags, task.test.y) > 0.85
    assert (evidence.association[ordinary & stained] > 1 / 3).mean() > 0.8
