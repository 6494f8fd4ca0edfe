"""Every method and protocol keeps the same rules on classes, copies, sites, leaks and test bags."""

import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from stablemil import Bags, InstanceTransformer, LeakWarning, StableMIL, instance_effects, load
from stablemil.baselines import MIKI, MILES, MeanLogistic, MiSVM
from stablemil.core.cautions import without_leaks
from stablemil.core.study import find_copies
from stablemil.core.validation import causal_classes, positive_class
from stablemil.data import SlideBags
from stablemil.data.slides import pool_patients
from stablemil.deep import CausalMIL, MiNet
from stablemil.deep.pooling import SupervisedNet
from stablemil.evaluation import (
    audit_model,
    cross_val_explain,
    cross_validate_bags,
    diagnose,
    evaluate_fitted,
    fit_for_sensitivity,
    leave_one_site_out,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Y = np.arange(40) % 2
QUICK = partial(StableMIL, n_starts=4, n_landmarks=40, random_state=0)
METHODS = {
    "StableMIL": QUICK,
    "paper": partial(StableMIL.from_paper, random_state=0),
    "MiSVM": MiSVM,
    "MIKI": partial(MIKI, random_state=0),
    "MiNet": partial(MiNet, epochs=2, random_state=0),
}
each_method = pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)


def witnesses(y=Y, seed=0, size=10):
    x = np.random.default_rng(seed).normal(size=(len(y), size, 4))
    x[:, 0, 0] += 7 * y
    return x


def pairs(bags):
    return list(zip(*find_copies(bags if isinstance(bags, Bags) else Bags(bags)), strict=True))


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        *((False, True), (1, 2), ("9", "10"), ("-1", "+1"), ("N", "Y"), ("no", "yes")),
        *(("normal", "cancer"), ("Healthy control", "AML"), ("control", "case")),
        *(("Solid Tissue Normal", "Primary Tumor"), ("wild-type", "mutated"), ("benign", "atypia")),
        *(("non-responder", "responder"), ("nonMSIH", "MSIH"), ("normal", "not normal")),
        *(("ER-", "ER+"), ("HPV negative", "HPV positive"), ("no_tumor", "glioma")),
        *(("other", "Positive"), ("class 0", "class 1")),
    ],
)
def test_plain_names_decide_the_positive_class(negative, positive):
    assert positive_class([negative, positive]) == positive_class([positive, negative]) == positive
    assert positive_class([negative, positive], negative) == negative


@pytest.mark.parametrize(
    "names",
    [
        *(("LUAD", "LUSC"), ("normal", "benign"), ("luminal", "triple negative"), ("F", "M")),
        *(("basal", "normal-like"), ("grade 1", "grade 2"), ("stable", "unstable")),
    ],
)
def test_other_names_stop(names):
    with pytest.raises(ValueError, match="Set pos_label"):
        positive_class(names)


def test_of_several_classes_only_a_plain_name_is_without_a_cause():
    assert causal_classes(["glioma", "meningioma", "no tumor"]) == ["glioma", "meningioma"]
    assert causal_classes(["carcinoid", "non-small cell", "small cell"]) is None
    assert causal_classes([0, 1, 2]) is None


@each_method
def test_every_method_goes_by_the_names_and_not_by_the_bags(make):
    assert make().fit(witnesses(), np.where(Y, "normal", "cancer")).pos_label_ == "cancer"
    with pytest.raises(ValueError, match="Set pos_label"):
        make().fit(witnesses(), np.where(Y, "LUAD", "LUSC"))


def test_compared_methods_follow_the_one_that_is_told():
    x, y = witnesses(), np.where(Y, "LUAD", "LUSC")
    search = make_pipeline(InstanceTransformer(StandardScaler()), GridSearchCV(MiSVM(), {}, cv=2))
    with pytest.raises(ValueError, match="Set pos_label"):
        cross_validate_bags({"search": search}, x, y)
    methods = {"search": search, "told": MILES(pos_label="LUAD")}
    runs = cross_validate_bags(methods, x, y, instance_labels=x[..., 0] > 4, n_folds=2)
    assert runs.instance_auc.min() > 0.95


CHANGES = {
    "same": lambda bag, rng: bag,
    "reordered": lambda bag, rng: rng.permutation(bag),
    "half precision": lambda bag, rng: rng.permutation(bag).astype("f2"),
    "rounded": lambda bag, rng: bag.round(2),
    "filtered": lambda bag, rng: bag[len(bag) // 4 :],
    "partly new": lambda bag, rng: np.r_[bag[len(bag) // 4 :], rng.normal(size=(3, 12))],
}


@pytest.mark.parametrize("size", [8, 3000])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_copy_is_found_however_it_was_saved(change, size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, size, 12))
    assert pairs([*x, change(x[3], rng)]) == [(3, 10)]


def test_copies_are_found_among_sparse_bags_sentences_and_single_instances():
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.1, size=(10, 9, 200))
    assert pairs(map(sparse.csr_array, [*counts, counts[2, ::-1]])) == [(2, 10)]
    rows = rng.normal(size=(30, 1, 12))
    assert pairs([*rows, rows[5]]) == [(5, 30)]
    text = {"text": [f"sentence {i % 24} has words {i % 24} a b c d" for i in range(27)]}
    recipe = {"kind": "text", "encoder": None}
    assert pairs(Bags(np.zeros((9, 3, 1)), annotations=text, recipe=recipe)) == [(0, 8)]


def test_slides_on_disk_are_only_sampled(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 40_000, 8)).astype("f4")
    for i, slide in enumerate([*x, rng.permutation(x[1]).astype("f2")]):
        np.save(tmp_path / f"{i}.npy", slide)
    slides, read, take = SlideBags(sorted(tmp_path.iterdir())), [], SlideBags.take
    monkeypatch.setattr(SlideBags, "take", lambda s, rows: read.append(len(rows)) or take(s, rows))
    assert pairs(slides) == [(1, 4)]
    assert 0 < sum(read) < slides.n_instances / 10


def analogues(rng):
    """Molecules of one family share most of their atoms, and the rest with other families."""
    atoms = rng.normal(size=(150, 6))
    cores = [rng.choice(150, 12) for _ in range(20)]
    return [atoms[np.r_[core, rng.choice(150, 5)]] for core in cores for _ in range(3)]


NO_COPIES = {
    "one pool": lambda rng: rng.normal(size=(300, 6))[rng.integers(300, size=(100, 12))],
    "blank tiles": lambda rng: rng.normal(size=(40, 20, 6)) * (np.arange(20) < 4)[:, None],
    "one feature": lambda rng: rng.normal(size=(300, 6, 1)),
    "yes and no": lambda rng: rng.integers(2, size=(200, 1, 9)),
    "look-alikes": lambda rng: (
        rng.normal(size=(20, 9, 6)).repeat(2, 0) + rng.normal(0, 0.1, (40, 9, 6))
    ),
    "constant": lambda rng: np.ones((10, 5, 3)),
    "analogues": analogues,
}


@pytest.mark.parametrize("make", NO_COPIES.values(), ids=NO_COPIES)
def test_bags_that_merely_share_instances_are_no_copies(make):
    assert pairs(make(np.random.default_rng(0))) == []


def tissue(rng, n_bags):
    """Bags cut to one size, whose cells are mostly of a few common kinds."""
    kinds = rng.normal(size=(30_000, 6))
    return kinds[np.minimum(rng.zipf(1.3, size=(n_bags, 1500)), rng.integers(30_000, size=1500))]


@pytest.mark.parametrize("n_bags", [20, 150])
def test_samples_that_overlap_by_luck_make_no_copies(n_bags):
    x = tissue(rng := np.random.default_rng(0), n_bags)
    assert pairs(x) == []
    assert pairs([*x, rng.permutation(x[3])]) == [(3, n_bags)]


@pytest.mark.parametrize("n_bags", [10, 40, 122, 153])
def test_lung_tumours_with_cells_of_the_same_kinds_are_no_copies(real_data, n_bags):
    x = np.load(Path(os.environ["STABLEMIL_DATA"]) / "outcomes/lung-cells-survival.npz")
    bags = Bags.from_sizes(x["x"], np.bincount(x["bag"]))[:n_bags]
    assert pairs(bags) == []
    assert pairs([*bags, bags[0][::-1]]) == [(0, n_bags)]


def test_copies_share_a_fold_and_count_once():
    x = np.random.default_rng(0).normal(size=(40, 8, 20))
    twice, y = np.r_[x, x[:, ::-1]], np.r_[Y, Y]
    with pytest.warns(UserWarning, match="80 bags are copies"):
        found = cross_val_explain(MILES(), twice, y)
    assert_array_equal(found.predictions.fold[:40], found.predictions.fold[40:])
    assert found.p_value > 0.05 and "patient" not in found.predictions
    assert "80 bags are copies" in diagnose(twice)[0]
    named = QUICK().fit(twice, y, groups=np.r_[:40, :40])
    assert_array_equal(QUICK().fit(twice, y).out_of_fold_, named.out_of_fold_)


def test_the_papers_inner_folds_keep_copies_together(monkeypatch):
    seen = []

    def spy(svm, z, positive, cv, method):
        seen.extend(cv)
        return z[:, 0]

    monkeypatch.setattr("stablemil.stable.paper.cross_val_predict", spy)
    StableMIL.from_paper().fit(np.r_[witnesses(), witnesses()], np.r_[Y, Y])
    assert seen and not any(set(train % 40) & set(test % 40) for train, test in seen)


def sited(n, agreement, seed):
    """Shares of feature 0 decide. Site A has its own look, in feature 1, and most of one class."""
    rng = np.random.default_rng(seed)
    site = np.arange(n) % 2
    y = np.where(rng.random(n) < agreement, site, 1 - site)
    x = rng.normal(size=(n, 20, 4))
    x[..., 1] += 4 * (rng.random((n, 20)) < 0.5 * site[:, None])
    x[..., 0] += 4 * (rng.random((n, 20)) < 0.15 + 0.25 * y[:, None])
    return x, y, np.where(site, "A", "B").astype(object)


def test_a_missing_site_leaves_the_others_adjusted():
    (x, y, sites), (new, new_y, _) = sited(100, 0.85, 0), sited(200, 0.15, 1)
    sites[:3] = None

    def shifted_auc(**known):
        model = StableMIL(random_state=0).fit(x, y, **known)
        return roc_auc_score(new_y, model.decision_function(new))

    with pytest.warns(UserWarning, match="site is missing for 3 of the 100"):
        assert shifted_auc(sites=sites) > max(0.7, shifted_auc() + 0.1)


def test_bags_of_unknown_site_are_judged_but_train_no_other_sites_model():
    x, y, sites = sited(60, 0.6, 0)
    sites[:6] = np.nan
    bags = Bags(x, sites=sites)
    found = cross_val_explain(MeanLogistic(), bags, y)
    assert found.predictions.site.value_counts().to_dict() == {"A": 27, "B": 27, "unknown": 6}
    runs = leave_one_site_out({"m": MeanLogistic()}, bags, y)
    assert runs.n_train.tolist() == [27, 27, 54]
    assert "unknown" in audit_model(found.models[0], bags, y).sites.index


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (QUICK(), "StableMIL adjusts"),
        (MeanLogistic(), "MeanLogistic ignores sites"),
        (CausalMIL(epochs=1), "CausalMIL adjusts"),
        (CausalMIL(epochs=1, use_sites=False), "CausalMIL ignores sites"),
    ],
)
def test_what_is_said_of_sites_is_true_of_the_method(model, said):
    x, y, sites = sited(40, 0.9, 0)
    assert said in model.fit(Bags(x, sites=sites), y).cautions_[0]


@pytest.mark.parametrize("n_missing", [0, 4])
def test_sites_of_one_class_each_stop_whatever_relies_on_sites(n_missing):
    sites = [None] * n_missing + list("ABCD" * 10)[n_missing:]
    bags = Bags(witnesses(), sites=sites)
    blind = MeanLogistic().fit(bags, Y)
    assert "No site has both" in blind.cautions_[0]
    for call in (
        QUICK().fit,
        CausalMIL().fit,
        partial(cross_val_explain, blind),
        partial(cross_validate_bags, {"m": blind}),
        partial(audit_model, blind),
    ):
        with pytest.raises(ValueError, match="Merge the sites"):
            call(bags, Y)
    assert QUICK().fit(bags, Y, sites=list("XXYY" * 10)).score(bags, Y) > 0.9


def test_the_only_site_with_both_classes_can_be_held_out():
    sites = np.where(np.arange(40) < 16, "mixed", np.where(Y, "clinic", "screening"))
    runs = leave_one_site_out({"m": QUICK()}, witnesses(), Y, sites=sites).set_index("site")
    assert runs.auc["mixed"] > 0.9


def with_column(x, values):
    return np.insert(x, 1, values, axis=2)


RNG = np.random.default_rng(5)
LEAKS = {
    "the label": Y[:, None],
    "a record number": (np.arange(40) + 40 * Y)[:, None],
    "the label and noise": RNG.normal(Y[:, None], 0.05, (40, 10)),
    "the instances' labels": np.outer(Y, np.arange(10) == 0),
}


@each_method
@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_a_leak_is_left_out(make, leak):
    with pytest.warns(LeakWarning, match="Feature 1 leaks the label.*keep_leaks=True"):
        model = make().fit(with_column(witnesses(), leak), Y)
    new = witnesses(seed=1)
    expected = make().fit(witnesses(), Y).decision_function(new)
    assert model.left_out_ == [(1, 1)]
    assert_allclose(model.decision_function(with_column(new, 0.5)), expected, atol=1e-6)


def test_new_bags_need_not_have_the_leak_and_a_saved_model_knows_it(tmp_path):
    def frames(x, names):
        return [pd.DataFrame(bag, columns=list(names)) for bag in x]

    leaking, new = with_column(witnesses(), Y[:, None]), witnesses(seed=1)
    QUICK().fit(frames(leaking, "aLbcd"), Y).save(tmp_path / "model")
    model = load(tmp_path / "model")
    expected = model.decision_function(frames(new, "abcd"))
    for bags in (with_column(new, 9), frames(with_column(new, 9)[..., ::-1], "dcbLa")):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_allclose(model.decision_function(bags), expected)
        assert [str(each.message)[:26] for each in caught] == ["From this model's training"]
    effects = instance_effects(model, [[7, 0, 0, 0, 0], [0, 1, 0, 0, 0]], leaking[Y == 0])
    assert effects[0] > 0.9 > 0.1 > effects[1]


def test_a_leak_earns_no_score_unless_it_is_kept():
    x = with_column(witnesses(0 * Y), Y[:, None])
    found = cross_val_explain(MeanLogistic(), x, Y)
    assert found.p_value > 0.05 and "leaks the label" in found.cautions[0]
    assert cross_val_explain(MeanLogistic(keep_leaks=True), x, Y).p_value < 0.01
    assert fit_for_sensitivity(MeanLogistic(), x, Y, 0.8).predict(x).shape == (40,)
    with pytest.raises(ValueError, match=r"Feature 1 leaks.*drop it from the bags"):
        cross_val_explain(make_pipeline(InstanceTransformer(PCA(3)), MeanLogistic()), x, Y)


@pytest.mark.parametrize("shift", [[6.5, 0, 0, 0], [30, 30, 30, 0]])
def test_a_strong_feature_is_kept(shift):
    x = witnesses(0 * Y) + Y[:, None, None] * shift
    model = MeanLogistic().fit(x, Y)
    assert not model.left_out_ and model.score(x, Y) == 1


IS_TEST = np.arange(40) >= 28


@each_method
def test_test_bags_are_not_trained_on(make):
    x, labels = witnesses(), np.where(IS_TEST, None, Y)
    with pytest.warns(UserWarning, match="Leaving out 12 of the 40"):
        model = make().fit(Bags(x, is_test=IS_TEST), labels)
    assert_allclose(model.decision_function(x), make().fit(x[:28], Y[:28]).decision_function(x))


def test_test_bags_reach_no_step_fold_or_threshold():
    x = witnesses()
    bags = Bags(x, is_test=IS_TEST)
    steps = make_pipeline(InstanceTransformer(StandardScaler()), MeanLogistic()).fit(bags, Y)
    assert steps[0].transformer_.n_samples_seen_ == 280 and len(steps[1].fingerprints_) == 28
    found = cross_val_explain(MeanLogistic(), bags, Y, groups=np.arange(40) // 2)
    assert found.predictions.patient.tolist() == [i // 2 for i in range(28)]
    ours, plain = (fit_for_sensitivity(MILES(), *d, 0.8) for d in ((bags, Y), (x[:28], Y[:28])))
    assert ours.decision_threshold_ == plain.decision_threshold_
    assert len(SupervisedNet(epochs=1).fit(bags, Y, x[..., 0] > 4).fingerprints_) == 28
    with pytest.raises(ValueError, match=r"bags\.is_test = None"):
        MeanLogistic().fit(Bags(x, is_test=np.ones(40, bool)), Y)


@pytest.mark.parametrize("make", [QUICK, MiSVM])
def test_one_wild_value_does_not_mute_its_feature(make):
    x = witnesses()
    x[2, 5, 0] = -9999
    assert make().fit(x, Y).score(witnesses(seed=1), Y) > 0.9


@pytest.mark.parametrize("steps", [[], [InstanceTransformer(StandardScaler())]])
def test_training_bags_are_not_scored_unasked(steps):
    x, new = witnesses(), witnesses(seed=1) / 4
    model = make_pipeline(*steps, MeanLogistic()).fit(x, Y)
    with pytest.warns(UserWarning, match="trained on 40 of these 80"):
        mixed = evaluate_fitted(model, np.r_[x, new], np.r_[Y, Y])
    assert mixed == evaluate_fitted(model, new, Y)
    with pytest.raises(ValueError, match="keep_seen=True"):
        evaluate_fitted(model, x, Y)
    assert evaluate_fitted(model, x, Y, keep_seen=True)["accuracy"] == model.score(x, Y)


def test_new_bags_of_training_patients_are_not_scored_unasked():
    patients, new = [f"P{n}" for n in range(len(Y) + 10)], witnesses(seed=1) / 4
    model = MeanLogistic().fit(Bags(witnesses(), patients=patients[:-10]), Y)
    with pytest.warns(UserWarning, match="30 of these 40 bags or their patients"):
        mixed = evaluate_fitted(model, Bags(new, patients=patients[10:]), Y)
    assert mixed == pytest.approx(evaluate_fitted(model, new[-10:], Y[-10:]), nan_ok=True)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_slides_stay_on_disk_without_their_leak(tmp_path, is_pooled):
    x = witnesses()
    x[..., 1] = Y[:, None]
    paths = [tmp_path / f"{n}.npy" for n in range(len(x))]
    for path, slide in zip(paths, x, strict=True):
        np.save(path, slide)
    slides = SlideBags(paths, patients=range(len(x)))
    slides = pool_patients(slides)[0] if is_pooled else slides
    fewer, clean = without_leaks(slides, Y)[0], np.delete(x, 1, axis=2)
    assert not fewer.in_memory
    assert_array_equal(list(fewer[3:6]), clean[3:6])
    assert_array_equal([chunk for _, chunk in fewer.chunks()], clean)
    found = MeanLogistic().fit(slides, Y).decision_function(slides)
    assert_allclose(found, MeanLogistic().fit(clean, Y).decision_function(clean), atol=1e-6)
