"""Labels, classes, columns, pipelines and diagnoses: the parts that all estimators share."""

import enum
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.metrics import balanced_accuracy_score, get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, OneHotEncoder, StandardScaler

from stablemil import (
    Bags,
    InstanceTransformer,
    LeakWarning,
    PositiveClassWarning,
    StableMIL,
    instance_effects,
    load,
)
from stablemil.baselines import MIKI, MiSVM, SummaryForest
from stablemil.core import streaming
from stablemil.core.points import fit_scaling
from stablemil.core.several_classes import find_causeless
from stablemil.data.slides import SlideBags
from stablemil.evaluation import cross_validate_bags, diagnose, evaluate_fitted, leave_one_site_out

Y = np.array(["adeno", "normal", "squamous"] * 16)
TUMOURS = ["adeno", "squamous"]
SICK = Y == "adeno"


def three_classes(normal=(0, 0, 0), seed=0):
    x = np.random.default_rng(seed).normal(size=(len(Y), 4, 3))
    x[:, 0] += [{"adeno": (7, 0, 0), "squamous": (0, 7, 0)}.get(label, normal) for label in Y]
    return x


X = three_classes()
FRAMES = [pd.DataFrame(bag, columns=["a", "b", "c"]) for bag in X]


def on_disk(bags, folder, **details):
    for i, bag in enumerate(bags):
        np.save(folder / f"{i}.npy", bag)
    return SlideBags([folder / f"{i}.npy" for i in range(len(bags))], **details)


@pytest.mark.filterwarnings("ignore:Assuming")
@pytest.mark.parametrize(
    "names",
    [
        [-1, 1],
        [False, True],
        [0.0, 1.0],
        ["001", "1"],
        [b"no", b"yes"],
        pd.Categorical(["low", "high"], ["low", "high"]),
        pd.array([False, True], dtype="boolean"),
        [7, -1, 3],
        pd.array(["b", "a", "c"], dtype="string"),
    ],
    ids=str,
)
def test_labels_come_back_as_given(names):
    codes = np.resize([1, 0, 2 % len(names)], len(Y))
    y = pd.Series(names)[codes].reset_index(drop=True)
    model = MiSVM(pos_label=list(names[1:])).fit(X, y)
    predicted = model.predict(X).tolist()
    assert np.mean([a == b for a, b in zip(predicted, y, strict=True)]) > 0.9
    assert type(predicted[0]) is type(y.tolist()[0])
    assert model.neg_label_ == names[0]


def test_labels_that_cannot_be_sorted_are_refused():
    kinds = list(enum.Enum("Kind", ["WELL", "SICK"]))
    with pytest.raises(ValueError, match="can be sorted"):
        MiSVM().fit(X, kinds * 24)


@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
@pytest.mark.parametrize(("normal", "expected"), [((0, 0, 0), 1), ((0, 0, 7), None)])
def test_the_class_without_a_cause_is_found_among_many_features(storage, normal, expected):
    noise = np.random.default_rng(1).random((len(Y), 4, 120)) < 0.01
    bags = Bags(map(storage, np.concatenate([three_classes(normal), noise], axis=2)))
    assert find_causeless(bags, np.arange(len(Y)) % 3) == expected


def test_when_every_class_has_a_cause_the_highest_margin_wins():
    x = three_classes(normal=(0, 0, 7))
    with pytest.warns(UserWarning, match="every class hold a cause"):
        model = MiSVM().fit(x, y := np.where(Y == "normal", "mixed", Y))
    assert model.neg_label_ is None and model.score(three_classes((0, 0, 7), seed=1), y) > 0.95
    assert_array_equal(model.decision_function(x)[:, 1], model.for_class("mixed")._margins(Bags(x)))
    with pytest.raises(ValueError, match="no bag is negative"):
        instance_effects(model, x[0], x)


@pytest.mark.filterwarnings("error")
def test_a_named_class_is_predicted_when_no_model_fires(tmp_path):
    model = MiSVM(pos_label=TUMOURS).fit(X, Y)
    new = np.random.default_rng(2).normal(0, 3, size=(50, 2, 3))
    margins = np.column_stack([model.for_class(c).decision_function(new) for c in model.pos_label_])
    slopes, intercepts = model.calibration_  # an SVM's threshold is set on held-out bags
    fires = (slopes * margins + intercepts > 0).any(axis=1)
    assert 0 < fires.mean() < 1
    assert_array_equal(model.predict(new) != "normal", fires)
    with pytest.raises(ValueError, match="not 'normal'"):
        model.for_class("normal")
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict_proba(new), model.predict_proba(new))


@pytest.mark.filterwarnings("ignore::stablemil.CautionWarning")
@pytest.mark.parametrize(
    "method", [StableMIL(n_starts=3, n_landmarks=20), SummaryForest(n_trees=50)]
)
@pytest.mark.parametrize("counts", [(100, 100, 100), (60, 180, 60)])
@pytest.mark.parametrize("pos_label", [[1, 2], [0, 1, 2]])
def test_on_noise_each_class_is_as_likely_as_it_is_common(method, counts, pos_label):
    y = np.repeat([0, 1, 2], counts)
    x, new = np.random.default_rng(0).normal(size=(2, len(y), 4, 3))
    model = clone(method).set_params(pos_label=pos_label, random_state=0).fit(x, y)
    chances = model.predict_proba(new)
    assert chances.mean(axis=0) == pytest.approx(np.divide(counts, len(y)), abs=0.05)
    for values in (chances, model.decision_function(new)):
        assert_array_equal(values.argmax(axis=1), model.predict(new))


def test_several_classes_are_calibrated_and_effects_count_their_calls():
    rng, y = np.random.default_rng(0), np.resize([0, 0, 0, 1, 1, 2], 2400)
    x = rng.normal(size=(len(y), 4, 3))
    x[:, 0, :2] += 2.5 * (y[:, None] == [1, 2])
    model = StableMIL(n_starts=3, n_landmarks=40, pos_label=[1, 2], random_state=0)
    chances = model.fit(x[:600], y[:600]).predict_proba(x[600:]).ravel()
    happened = (y[600:, None] == [0, 1, 2]).ravel()
    for low in (0, 0.25, 0.5, 0.75):
        alike = (low <= chances) & (chances < low + 0.25)
        assert happened[alike].mean() == pytest.approx(chances[alike].mean(), abs=0.06)
    hosts, candidates = x[600:900][y[600:900] == 0], 1.5 * np.eye(3)
    calls = [model.predict([np.r_[bag, [each]] for bag in hosts]) > 0 for each in candidates]
    assert_allclose(instance_effects(model, candidates, hosts), np.mean(calls, axis=1))


@pytest.mark.parametrize("pos_label", ["adeno", ["adeno", "small cell"], []])
def test_pos_label_must_settle_which_classes_have_a_cause(pos_label):
    with pytest.raises(ValueError, match="all of them, or all but one"):
        MiSVM(pos_label=pos_label).fit(X, Y)


def test_a_refit_with_another_number_of_classes_forgets_the_first():
    model, fresh = MiSVM(pos_label=TUMOURS).fit(X, Y), MiSVM().fit(X, SICK)
    assert not hasattr(model.set_params(pos_label=None).fit(X, SICK), "estimators_")
    assert_array_equal(model.decision_function(X), fresh.decision_function(X))
    assert not hasattr(model.set_params(pos_label=TUMOURS).fit(X, Y), "support_vectors_")


def test_each_class_gets_the_other_arguments_of_fit_and_names_itself_in_warnings():
    with pytest.warns(UserWarning, match=r"For '\w+' against the rest: Fitting to 144 of"):
        model = MIKI(pos_label=TUMOURS, max_instances=150, random_state=0).fit(X, Y, X + 1)
    assert all(np.ptp(single.bag_weights_) > 0 for single in model.estimators_)


def test_effects_of_several_classes_are_the_same_built_or_in_closed_form():
    model = make_pipeline(FunctionTransformer(), MiSVM(pos_label=TUMOURS)).fit(X, Y)
    for output in ("votes", "decision"):
        assert_allclose(*(instance_effects(m, X[0], X[1::3], output) for m in (model, model[-1])))


def test_metrics_of_several_classes_agree_with_scikit_learn():
    model, x = MiSVM(pos_label=TUMOURS).fit(X, Y), three_classes(seed=1)[:-1] / 2
    y, kinds = Y[:-1], np.where([True, False, False, False], Y[:-1, None], "normal")
    metrics = evaluate_fitted(model, x, y, kinds)
    assert metrics["balanced_accuracy"] == balanced_accuracy_score(y, model.predict(x)) < 1
    assert metrics["auc"] == pytest.approx(get_scorer("roc_auc_ovr")(model, x, y))
    assert metrics == evaluate_fitted(model, x, y, (kinds != "normal").ravel())
    assert 0.5 < evaluate_fitted(model, x[y != "adeno"], y[y != "adeno"])["auc"] <= 1


@pytest.mark.parametrize("storage", ["sparse", "disk"])
def test_protocols_take_any_storage_and_the_bags_own_patients_and_sites(storage, tmp_path):
    details = {"patients": np.arange(48) // 12, "sites": np.arange(48) // 24}
    thin = Bags(map(sparse.csr_array, X), **details)
    bags = thin if storage == "sparse" else on_disk(X, tmp_path, **details)
    methods = {"mi-SVM": MiSVM(pos_label=TUMOURS)}
    results = cross_validate_bags(methods, bags, Y, n_folds=3)
    assert sorted(results.n_test) == [12, 12, 24] and results.auc.min() > 0.9
    assert leave_one_site_out(methods, bags, Y).accuracy.min() > 0.8
    sites = np.where(SICK | (np.arange(48) == 1), "a", "b")
    with pytest.raises(ValueError, match="no training bag of class 'adeno'"):
        leave_one_site_out(methods, bags, Y, sites=sites, groups=np.arange(48))


def test_columns_are_matched_in_bags_of_any_kind():
    model, expected = MiSVM().fit(FRAMES, SICK), MiSVM().fit(X, SICK).decision_function(X)
    turned = Bags(map(sparse.csr_array, X[:, :, ::-1]), feature_names=["c", "b", "a"])
    mixed = [FRAMES[0][["b", "c", "a"]], *FRAMES[1:]]
    for bags in (turned, mixed, X):
        assert_allclose(model.decision_function(bags), expected)
    with pytest.raises(ValueError, match="name repeats"):
        model.predict([FRAMES[0][["a", "b", "c", "a"]]])
    unnamed = MiSVM().fit(map(pd.DataFrame, X), SICK)
    with pytest.raises(ValueError, match="4 unnamed columns"):
        unnamed.predict([pd.DataFrame(np.ones((1, 4)))])


def test_the_transformer_keeps_all_details_and_matches_columns():
    rows = np.arange(X.size // 3)
    details = {"patients": Y, "sites": Y, "instance_ids": rows, "coords": np.c_[rows, rows]}
    bags = Bags(FRAMES, [f"{i:03}" for i in range(48)], instance_labels=rows % 2, **details)
    step = InstanceTransformer(SelectKBest(k=2).set_output(transform="pandas")).fit(bags, Y)
    kept = step.transform(bags)
    assert kept.feature_names == ("a", "b")
    for name in ("ids", "offsets", "instance_labels", *details):
        assert_array_equal(getattr(kept, name), getattr(bags, name))
    for other in ([frame[["c", "b", "a"]] for frame in FRAMES], X):
        assert_array_equal(step.transform(other).matrix, X.reshape(-1, 3)[:, :2])
    with pytest.raises(ValueError, match="needs: 'c'"):
        step.transform([FRAMES[0][["a", "b"]]])


def test_the_transformer_keeps_sparse_bags_sparse_and_streams_slides(tmp_path, monkeypatch):
    assert InstanceTransformer(MaxAbsScaler()).fit_transform(map_sparse(X)).is_sparse
    slides, step = on_disk(X, tmp_path), InstanceTransformer(PCA(2), max_instances=100)
    monkeypatch.setattr(streaming, "PIECE_NUMBERS", 50)
    assert_allclose(step.fit_transform(slides).matrix, step.fit_transform(X).matrix)
    assert step.transformer_.n_samples_ == 96
    monkeypatch.setattr(streaming, "_memory", lambda: 1000)
    with pytest.raises(ValueError, match=r"over half of the .* Keep fewer features"):
        step.transform(slides)
    with pytest.raises(ValueError, match=r"over half of the .* Lower max_instances"):
        MiSVM().fit(slides, SICK)


def map_sparse(bags):
    return [sparse.csr_array(bag) for bag in bags]


RAW = [frame.assign(c=[np.nan, 1, 2, 3], stain=list("HHPP")) for frame in FRAMES]
CLEAN = make_column_transformer((SimpleImputer(), ["a", "b", "c"]), (OneHotEncoder(), ["stain"]))
PIPELINES = {
    "picks columns": (FunctionTransformer(lambda bags: [bag[["b", "a"]] for bag in bags]), FRAMES),
    "scales": (InstanceTransformer(StandardScaler()), FRAMES),
    "fills gaps and encodes": (InstanceTransformer(CLEAN), RAW),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_over_data_frames_can_be_evaluated_and_treated(name):
    step, bags = PIPELINES[name]
    pipeline, causes = make_pipeline(step, MiSVM()), np.outer(SICK, [1, 0, 0, 0])
    methods = {"plain": pipeline, "tuned": GridSearchCV(pipeline, {"misvm__C": [1]}, cv=2)}
    results = cross_validate_bags(methods, bags, SICK, instance_labels=causes, n_folds=2)
    assert results.instance_auc.min() > 0.9
    assert cross_val_score(pipeline, bags, SICK, cv=2, scoring="roc_auc").min() > 0.9
    pipeline.fit(bags, SICK)
    negatives, (dog, other) = bags[1:12:3], (bags[0][:1], bags[0][1:2])
    expected = [
        pipeline.predict([pd.concat([b, x]) for b in negatives]).mean() for x in (dog, other)
    ]
    assert instance_effects(pipeline, bags[0][:2].iloc[:, ::-1], negatives).tolist() == expected
    assert expected[0] > expected[1]


def test_a_calibrated_model_keeps_its_positive_class():
    y = np.where(SICK, "cancer", "normal")
    with warnings.catch_warnings(action="ignore"):
        model = CalibratedClassifierCV(MiSVM(pos_label="cancer"), cv=2).fit(X, y)
    cause, other = instance_effects(model, [[7, 0, 0], [0, 0, 0]], X[~SICK])
    assert cause > other


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 100))
def test_thinning_keeps_as_many_distinct_rows_of_each_bag_as_fit(sizes, limit):
    sizes = np.array(sizes)
    rows, kept = streaming.even_rows(sizes, limit)
    assert (np.diff(rows) > 0).all() and len(rows) <= max(limit, len(sizes))
    assert_array_equal(np.bincount(np.repeat(np.arange(len(sizes)), sizes)[rows]), kept)
    assert (kept == sizes).all() or np.minimum(sizes, kept.max() + 1).sum() > limit


@pytest.mark.parametrize("scale", ["range", "standard", None])
def test_scaling_is_the_same_for_any_storage_and_size_of_piece(scale, tmp_path, monkeypatch):
    x = X * (np.abs(X) > 1)
    expected = fit_scaling(Bags(x), SICK, scale)[:2]
    monkeypatch.setattr(streaming, "PIECE_NUMBERS", 21)
    for bags in (Bags(x), Bags(map_sparse(x)), on_disk(x, tmp_path)):
        assert_allclose(fit_scaling(bags, SICK, scale)[:2], expected)


def with_column(values):
    return np.concatenate([X, np.broadcast_to(values, X.shape[:2])[:, :, None]], axis=2)


CODES = np.arange(48)[:, None] % 3
NOISE = np.random.default_rng(3).normal(size=(48, 1))


@pytest.mark.parametrize("storage", [Bags, map_sparse])
@pytest.mark.parametrize(
    ("column", "finding"),
    [
        (CODES, "Feature 3 leaks the label"),
        (CODES + np.linspace(0, 0.5, 4), "Feature 3 leaks the label"),
        ((CODES == 1) + 0.33 * NOISE, "Feature 3 may leak the label: it is constant in each bag"),
        (
            (CODES == 2) * [0, 0, 1, 0],
            "Feature 3 (may leak|leaks) .* just the bags of class 'squamous'",
        ),
        (NOISE, None),
        (0, None),
    ],
)
def test_diagnosis_finds_leaks_and_nothing_else(storage, column, finding):
    found = pd.Series(diagnose(storage(with_column(column)), Y), dtype=str)
    assert found.str.match(finding or "").tolist() == [True] * bool(finding)


def test_a_leak_is_reported_once_for_all_classes():
    with pytest.warns(LeakWarning) as caught:
        MiSVM(pos_label=TUMOURS).fit(with_column(CODES), Y)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_diagnosis_covers_sites_sizes_and_patients(tmp_path):
    bags = [bag[: 4 if sick else 2] for bag, sick in zip(X, SICK, strict=True)]
    slides = on_disk(bags, tmp_path, sites=[None, *Y[1:]], patients=[0, *range(47)])
    sizes, sites, patients = diagnose(slides, Y)
    assert "4 instances is typical for 'adeno'" in sizes
    assert "100% of the bags from site 'squamous' have the label 'squamous'" in sites
    assert "for 1 of the 47 patients" in patients and diagnose(slides) == [patients]
    assert "one class" in diagnose(X, [1] * 48)[0]


def test_a_guess_among_several_classes_has_its_own_warning():
    with pytest.warns(PositiveClassWarning, match="'plain' bags hold no cause"):
        MiSVM().fit(X, np.where(Y == "normal", "plain", Y))


def test_what_each_class_learned_is_pointed_to():
    model = MiSVM(pos_label=TUMOURS).fit(X, Y)
    with pytest.raises(AttributeError, match=r"for_class\(label\).n_iter_"):
        _ = model.n_iter_
    with pytest.raises(AttributeError, match=r"no attribute 'n_steps_'$"):
        _ = model.n_steps_


def test_bags_that_were_not_unpacked_from_their_labels():
    with pytest.raises(ValueError, match="not a pair of bags and labels"):
        MiSVM().fit(X, SICK).predict((Bags(X), None))
