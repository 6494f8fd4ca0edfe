"""Each way in which instances can decide a label, in bags held whole and in screened ones."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import average_precision_score, roc_auc_score

from stablemil import Bags, StableMIL, WeakSignalWarning, instance_effects
from stablemil.baselines import MeanLogistic
from stablemil.stable.likelihood import deal

WIDTH = 10


def quick(**parameters):
    return StableMIL(**{"n_landmarks": 120, "n_starts": 10, "random_state": 0, **parameters})


def draw(counts, size, seed, n_bags=120, distance=6):
    """`counts(rng, positive, size)` says how many instances of each kind a bag holds."""
    rng, y = np.random.default_rng(seed), np.arange(n_bags) % 2
    x, kinds = rng.normal(size=(n_bags, size, WIDTH)), np.full((n_bags, size), -1)
    for bag, positive in enumerate(y):
        amounts = np.asarray(counts(rng, positive, size), dtype=int)
        kinds[bag, : amounts.sum()] = np.repeat(np.arange(len(amounts)), amounts)
    return x + distance * (kinds[..., None] == np.arange(WIDTH)), y, kinds


def one(rng, positive, size):
    return [positive]


def lesion(rng, positive, size):
    return [positive * np.ceil(size * 0.02 * 25 ** rng.random())]


def commoner(rng, positive, size):
    return [size * rng.uniform(*[(0.03, 0.1), (0.2, 0.3)][positive])]


def tightly_commoner(rng, positive, size):
    return [size * (0.3 if positive else 0.05)]


def rarer(rng, positive, size):
    return commoner(rng, 1 - positive, size)


def either(rng, positive, size):
    return positive * np.eye(3)[rng.integers(3)] * (2 + size // 150)


def both(rng, positive, size):
    return np.maximum(positive, np.eye(2)[rng.integers(2)]) * rng.integers(1, 4, 2) * (size // 20)


FOUND = {
    one: "A few instances decide",
    lesion: "A few instances decide",
    either: "A few instances decide",
    commoner: "The share of",
    tightly_commoner: "The share of",
    rarer: "The share of",
    both: "The share of",
}
sizes = pytest.mark.parametrize("size", [40, 300], ids=["held whole", "screened"])


@sizes
@pytest.mark.parametrize("counts", FOUND, ids=lambda counts: counts.__name__)
def test_is_learned_and_named(counts, size):
    n_bags = 200 if counts is both and size == 300 else 120  # with fewer, it averages just 0.9
    model = quick(max_instances=6000).fit(*draw(counts, size, 0, n_bags)[:2])
    x, y, kinds = draw(counts, size, 1)
    assert model.screened_ == (size == 300)
    assert model.score(x, y) > 0.9
    assert model.describe().startswith(FOUND[counts])
    scores = np.concatenate(model.instance_scores(x)) * (-1 if counts is rarer else 1)
    assert average_precision_score(kinds.ravel() >= 0, scores) > 0.8


@sizes
@pytest.mark.parametrize("counts", [lesion, commoner], ids=lambda counts: counts.__name__)
def test_one_wrong_label_in_ten_is_survived(counts, size):
    x, y, _ = draw(counts, size, 0)
    model = quick(max_instances=6000).fit(x, np.where(np.arange(120) % 20 < 2, 1 - y, y))
    assert model.score(*draw(counts, size, 1)[:2]) > 0.9


@sizes
def test_an_instance_that_is_odd_only_in_its_own_bag(size):
    def shifted(seed):
        x, y, _ = draw(lambda rng, positive, size: [2 * positive], size, seed)
        return x + 6 * np.random.default_rng(seed + 9).normal(size=(len(x), 1, WIDTH)), y

    model = quick(max_instances=6000).fit(*shifted(0))
    x, y = shifted(1)
    assert model.score(x, y) > 0.9
    assert "compared with the rest of their own bag" in model.describe()
    assert_allclose(model.decision_function(x[3:4]), model.decision_function(x)[3], atol=1e-3)
    hosts, candidates = x[y == 0][:3], x[1, :4]
    built = [model.decision_function([np.r_[bag, [c]] for bag in hosts]) for c in candidates]
    effects = instance_effects(model, candidates, hosts, "decision")
    assert_allclose(effects, np.mean(built, axis=1), atol=1e-3)


@sizes
def test_a_change_of_share_is_found_at_sites_never_seen(size):
    def at_sites(seed, n_sites):
        x, y, _ = draw(commoner, size, seed)
        rng = np.random.default_rng(seed + 9)
        sites = np.where(rng.random(120) < 0.6 * (1 - seed), y, rng.integers(n_sites, size=120))
        return x + 2 * rng.normal(size=(n_sites, WIDTH))[sites, None], y, sites

    x, y, sites = at_sites(0, 3)
    with pytest.warns(UserWarning, match="site predicts the label"):
        model = quick(max_instances=6000).fit(x, y, sites=sites)
    x, y, _ = at_sites(1, 8)
    assert roc_auc_score(y, model.decision_function(x)) > 0.95


def with_background(agreement, cause):
    def counts(rng, positive, size):
        return [cause * positive, (size // 3) * ((rng.random() < agreement) == positive)]

    return counts


@sizes
def test_a_background_is_set_aside_when_a_faint_witness_explains_the_exceptions(size):
    distance = np.r_[4 if size == 40 else 5, np.full(WIDTH - 1, 6)]
    x, y, _ = draw(with_background(0.9, cause=1), size, 0, 200, distance)
    model = quick(max_instances=10_000).fit(x, y)
    assert "was set aside" in model.describe()
    assert model.score(*draw(with_background(0.1, cause=1), size, 1, 200, distance)[:2]) > 0.75


def test_a_background_that_nothing_refutes_is_used_and_doubted():
    model = quick().fit(*draw(with_background(0.9, cause=0), 40, 0)[:2])
    assert model.score(*draw(with_background(0.9, cause=0), 40, 1)[:2]) > 0.8
    assert "could not be told from a confounder" in model.describe()
    x, _, kinds = draw(with_background(0.9, cause=0), 40, 1)
    roles = model.explain(x).role
    assert "cause" not in set(roles)
    assert (roles[kinds.ravel() == 1] == "cause or confounder").mean() > 0.5


def test_a_share_that_negative_bags_hold_too_is_not_plainly_a_cause():
    model = quick().fit(*draw(commoner, 40, 0)[:2])
    x, _, kinds = draw(commoner, 40, 1)
    roles = model.explain(x).role[kinds.ravel() == 0]
    assert (roles == "cause or confounder").mean() > 0.8 and "cause" not in set(roles)
    assert "set aside" not in model.describe()


def hospitals(agreement, seed):
    """Twenty sites with looks of their own. The first ten go with the label, by `agreement`."""
    rng, y = np.random.default_rng(seed), np.arange(160) % 2
    sites = 10 * (y == (rng.random(160) < agreement)) + rng.integers(10, size=160)
    looks = 3 * np.random.default_rng(9).normal(size=(20, 40)) * (np.arange(40) < 15)
    x = rng.normal(size=(160, 20, 40)) + (looks[sites] + 0.5 * rng.normal(size=(160, 40)))[:, None]
    x[y == 1, :, 15:] += 0.2
    return x, y, sites


@pytest.mark.filterwarnings("ignore::stablemil.SiteWarning")
@pytest.mark.parametrize("is_named", [True, False], ids=["named", "unnamed"])
def test_hospitals_that_go_with_the_label_mislead_less_than_a_plain_model(is_named):
    leads = []
    for seed in range(0, 6, 2):
        (x, y, sites), (new, truth, _) = hospitals(0.9, seed), hospitals(0.0, seed + 1)
        models = quick().fit(x, y, sites=sites if is_named else None), MeanLogistic().fit(x, y)
        ours, plain = (roc_auc_score(truth, model.decision_function(new)) for model in models)
        leads.append(ours - plain)
    assert min(leads) > 0 and np.mean(leads) > 0.1


def test_a_modest_signal_in_thirty_patients_gives_informative_probabilities():
    def modest(y, seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(len(y), 20, 4))
        x[..., 0] += 0.7 * rng.normal(1.4 * y, 1)[:, None]
        return x

    y, new_y = np.arange(30) % 2, np.arange(400) % 2
    with warnings.catch_warnings(action="ignore", category=WeakSignalWarning):
        models = [quick().fit(modest(y, seed), y) for seed in range(5)]
    with warnings.catch_warnings(action="ignore"):
        chances = [model.predict_proba(modest(new_y, 99))[:, 1] for model in models]
    assert np.mean([np.square(each - new_y).mean() for each in chances]) < 0.22  # chance has 0.25


def test_bags_far_larger_than_in_training_are_flagged():
    model = quick().fit(*draw(one, 10, 0)[:2])
    with pytest.warns(UserWarning, match="ten times the 10 instances"):
        model.predict(draw(one, 1000, 1, n_bags=2)[0])


@pytest.mark.parametrize("causes", ["few", "many"])
def test_a_cause_stronger_than_any_in_training_is_a_cause(causes):
    model = quick(causes=causes).fit(*draw(one, 10, 0, distance=5)[:2])
    for distance in (10, 25):
        assert model.score(*draw(one, 10, 1, distance=distance)[:2]) > 0.9


def test_sparse_text_of_unit_length():
    def posts(seed):
        rng, y = np.random.default_rng(seed), np.arange(80) % 2
        x = rng.random((80, 30, 300)) * (rng.random((80, 30, 300)) < 0.01)
        x[..., :8] = 0
        x[..., -1] += 1e-3
        x[y == 1, :2, :8] = rng.permuted(np.tile(np.arange(8) < 3, (40, 2, 1)), axis=2)
        return [sparse.csr_array(b / np.linalg.norm(b, axis=1, keepdims=True)) for b in x], y

    assert quick().fit(*posts(0)).score(*posts(1)) > 0.9


def look_alikes():
    rng, patients = np.random.default_rng(0), np.arange(240) // 8
    return rng.normal(size=(240, 10, 20)) + rng.normal(size=(30, 1, 20))[patients], patients


def test_patients_are_not_memorised():
    x, patients = look_alikes()
    assert quick().fit(x, patients % 2).trust_ == 1  # as it must be, if nobody names them
    with pytest.warns(WeakSignalWarning):
        given = quick().fit(x, patients % 2, groups=patients)
    with pytest.warns(WeakSignalWarning):
        carried = quick().fit(Bags(x, patients=patients), patients % 2)
    assert given.describe().startswith("Nothing was found")
    assert_array_equal(given.out_of_fold_, carried.out_of_fold_)


@pytest.mark.parametrize("n_sites", [1, 3, 12])
def test_no_fold_divides_a_patient_even_one_seen_at_two_sites(n_sites):
    rng, patients = np.random.RandomState(0), np.arange(300) // 3
    fold = deal(rng.rand(300) < 0.3, patients, rng.randint(n_sites, size=300), rng)
    assert np.ptp(fold.reshape(100, 3), axis=1).max() == 0 and len(set(fold)) == 5


@pytest.mark.parametrize(
    "patients",
    [["a"] * 40, ["a", "b"] * 20, list("aabbcccc") * 5, [None, "a", "b", None] * 10],
    ids=["one", "one a class", "three", "some unknown"],
)
def test_few_or_unknown_patients_still_give_a_model(patients):
    x, y, _ = draw(one, 10, 0, 40)
    with warnings.catch_warnings(action="ignore", category=WeakSignalWarning):
        model = quick().fit(Bags(x, patients=patients), y)
    assert roc_auc_score(y, model.decision_function(x)) > 0.8


def test_groups_are_checked():
    x, y, _ = draw(one, 10, 0, 40)
    with pytest.raises(ValueError, match="one group for each of the 40 bags"):
        quick().fit(x, y, groups=[1, 2])
    with pytest.raises(ValueError, match="Bag 0 has no group"):
        quick().fit(x, y, groups=[None, "a"] * 20)


@pytest.mark.parametrize("counts", [one, commoner, both], ids=lambda counts: counts.__name__)
def test_the_instances_that_score_highest_carry_the_call(counts):
    model = quick().fit(*draw(counts, 40, 0)[:2])
    x, y, _ = draw(counts, 40, 1)
    ranked = [bag[s.argsort()] for bag, s in zip(x, model.instance_scores(x), strict=True)]
    without_best = [bag[:-12] for bag, positive in zip(ranked, y, strict=True) if positive]
    without_worst = [bag[12:] for bag, positive in zip(ranked, y, strict=True) if positive]
    assert model.predict(without_best).mean() < 0.1 < 0.9 < model.predict(without_worst).mean()


def test_naming_the_background_as_a_site_still_sets_it_aside():
    distance = np.r_[4, np.full(WIDTH - 1, 6)]
    x, y, kinds = draw(with_background(0.9, cause=1), 40, 0, 200, distance)
    with pytest.warns(UserWarning, match="site predicts the label"):
        model = quick().fit(x, y, sites=(kinds == 1).any(axis=1))
    assert model.causes_ == "few" and "was set aside" in model.describe()
