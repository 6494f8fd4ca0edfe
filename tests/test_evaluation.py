import io
import tarfile
from functools import partial
from typing import ClassVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

from stablemil import Bags, StableMIL
from stablemil.core.estimator import BagClassifier
from stablemil.core.validation import check_bags
from stablemil.data import load_newsgroups, topic_features
from stablemil.evaluation import (
    cross_val_explain,
    cross_validate_bags,
    evaluate_fitted,
    leave_one_site_out,
    paired_tests,
    plot_methods,
    plot_sites,
    plot_sweep,
    summarize,
    win_tie_loss,
    worst_site,
)
from stablemil.evaluation.protocols import deal_sites

N = 24
Y = np.arange(N) // 2 % 2
PATIENTS = np.arange(N) // 2
SITES = np.repeat(["a", "b", "c"], 8)
# Feature 0 is high for a cause. Feature 1 is the bag's number, which lets a spy tell what it got.
BAGS = Bags([[[-1.0, i], [2.0 * label - 1, i]] for i, label in enumerate(Y)])
CAUSES = [np.array([False, label == 1]) for label in Y]


def numbers(bags):
    return [int(bag[0, 1]) for bag in bags]


class Spy(BagClassifier):
    """Calls a bag positive if feature 0 passes a threshold, and records each fit."""

    fits: ClassVar[list] = []
    keep_leaks = True

    def __init__(self, threshold=0, pos_label=None, random_state=None):
        self.threshold, self.pos_label, self.random_state = threshold, pos_label, random_state

    def _fit(self, bags, positive):
        self.fits.append({"train": numbers(bags), "seed": self.random_state})

    def instance_scores(self, bags):
        return [bag[:, 0] - self.threshold for bag in bags]

    def _margins(self, bags):
        return np.array([scores.max() for scores in self.instance_scores(bags)])


class SiteSpy(Spy):
    def fit(self, bags, y, sites=None, test_bags=None):
        super().fit(bags, y)
        test = None if test_bags is None else check_bags(test_bags)
        self.fits[-1] |= {"sites": sites, "test": test}
        return self


class Peeker(SiteSpy):
    sees_test_features = True


def scaled(factor):
    return FunctionTransformer(lambda bags: [bag * [factor, 1] for bag in bags])


def search(estimator, cv=2, prefix=""):
    return GridSearchCV(estimator, {f"{prefix}threshold": [500, 0]}, cv=cv, error_score="raise")


WRAPPERS = {
    "bare": lambda model: model,
    "pipeline": lambda model: make_pipeline(scaled(3), "passthrough", model),
    "search": search,
    "search in pipeline": lambda model: make_pipeline(scaled(3), search(model)),
    "pipeline in search": lambda model: search(
        make_pipeline(scaled(3), model), prefix=f"{type(model).__name__.lower()}__"
    ),
}


score_all = partial(evaluate_fitted, keep_seen=True)


@pytest.fixture(autouse=True)
def clean_slate():
    Spy.fits.clear()
    yield
    plt.close("all")


def test_metrics_match_a_count_by_hand():
    bags = [[[value, 0]] for value in (3, 1, -1, 2, -2)]
    y, causes = [1, 1, 1, 0, 0], [[1], [1], [1], [0], [0]]
    assert score_all(Spy().fit(BAGS, Y), bags, y, causes) == pytest.approx(
        {
            "accuracy": 3 / 5,
            "balanced_accuracy": (2 / 3 + 1 / 2) / 2,
            "auc": 4 / 6,
            "instance_ap": (1 + 2 / 3 + 3 / 4) / 3,
            "instance_auc": 4 / 6,
        }
    )


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("names", [(0, 1), (-1, 1), (2, 1), (False, True), ("normal", "cancer")])
def test_metrics_follow_the_positive_class_through_wrappers(wrapper, names):
    y = np.array(names)[Y]
    model = WRAPPERS[wrapper](Spy(pos_label=names[1])).fit(BAGS, y)
    for labels in (CAUSES, [np.array(names)[causes.astype(int)] for causes in CAUSES]):
        assert list(score_all(model, BAGS, y, labels).values()) == [1] * 5


def test_instance_scores_come_from_transformed_bags():
    model = make_pipeline(scaled(-1), Spy()).fit(BAGS, Y)
    assert score_all(model, BAGS, Y, CAUSES)["instance_auc"] == 0


def test_models_without_instance_scores_or_decision_values():
    pool = FunctionTransformer(lambda bags: np.array([bag.max(axis=0)[:1] for bag in bags]))
    for model in (make_pipeline(pool, SVC()), CalibratedClassifierCV(Spy(), cv=2)):
        metrics = score_all(model.fit(BAGS, Y), BAGS, Y, CAUSES)
        assert metrics == {"accuracy": 1, "balanced_accuracy": 1, "auc": 1}


@pytest.mark.filterwarnings("error", "ignore:.*leaks? the label")  # these bags do
def test_undefined_metrics_are_nan():
    metrics = score_all(Spy().fit(BAGS, Y), BAGS[:2], Y[:2], CAUSES[:2])
    assert metrics.pop("accuracy") == 1
    assert len(metrics) == 4 and np.isnan(list(metrics.values())).all()


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (Spy(), CAUSES[1:], "each of the 24 bags"),
        (Spy(), [*CAUSES[1:], [True]], "Bag 23 has 2 instances"),
        (Spy(), [[0, 7]] * N, "must be booleans"),
        (Spy(), [[0, np.nan]] * N, "must be booleans"),
        (Spy(pos_label=0), [[0, 1]] * N, "both ways"),
        (make_pipeline(FunctionTransformer(lambda x: [b[:1] for b in x]), Spy()), CAUSES, "drops"),
    ],
)
def test_bad_instance_labels_are_refused(model, labels, message):
    with pytest.raises(ValueError, match=message):
        score_all(model.fit(BAGS, Y), BAGS, Y, labels)


@pytest.mark.parametrize("groups", [None, PATIENTS])
def test_methods_share_stratified_folds_that_change_between_repeats(groups):
    options = {"groups": groups, "instance_labels": CAUSES, "n_folds": 3, "n_repeats": 2}
    results = cross_validate_bags({"a": Spy(), "b": Spy()}, BAGS, Y, **options)
    trained = [fit["train"] for fit in Spy.fits]
    assert trained[:6] == trained[6:] and sorted(trained[:3]) != sorted(trained[3:6])
    assert np.bincount(np.concatenate(trained[:3])).tolist() == [2] * N
    assert all(Y[train].mean() == 0.5 for train in trained)
    assert not results.duplicated(["method", "repeat", "fold"]).any()
    assert results.instance_ap.tolist() == [1] * 12


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_fit_gets_whole_patients_their_sites_and_no_test_bag(wrapper):
    method, patients = WRAPPERS[wrapper](SiteSpy()), pd.Series([f"p{i}" for i in PATIENTS])
    with config_context(enable_metadata_routing=True):
        results = cross_validate_bags({"m": method}, BAGS, Y, groups=patients, sites=SITES)
    per_fold = 5 if "search" in wrapper else 1
    assert len(Spy.fits) == 5 * per_fold
    for i, fit in enumerate(Spy.fits):
        assert set(np.bincount(PATIENTS[fit["train"]])) <= {0, 2}
        assert set(fit["train"]) <= set(Spy.fits[i - i % per_fold + per_fold - 1]["train"])
        assert len(fit["train"]) < N
        assert fit["sites"].tolist() == SITES[fit["train"]].tolist()
        assert fit["test"] is None
    assert not results.sees_test_features.any()
    if "search" in wrapper:
        assert [list(best.values()) for best in results.best_params] == [[0]] * 5


@pytest.mark.parametrize("wrapper", ["bare", "pipeline", "search", "search in pipeline"])
def test_declared_methods_get_all_the_test_bags_and_are_marked(wrapper):
    # With two folds the test bags are as many as the training bags, so a search might cut them up.
    results = cross_validate_bags({"m": WRAPPERS[wrapper](Peeker())}, BAGS, Y, n_folds=2)
    assert results.sees_test_features.all() and summarize(results).sees_test_features.all()
    for fit in Spy.fits:
        assert len(fit["test"]) == 12 and not set(numbers(fit["test"])) & set(fit["train"])
        assert fit["test"].matrix[:, 0].max() == (3 if "pipeline" in wrapper else 1)


def test_a_splitter_that_keeps_groups_is_used():
    method = search(Spy(), GroupKFold(3))
    cross_validate_bags({"m": method}, BAGS, Y, groups=PATIENTS, n_folds=2)
    assert len(Spy.fits) == 2 * (3 * 2 + 1)
    assert isinstance(method.cv, GroupKFold) and not hasattr(method, "best_params_")


def test_only_missing_seeds_are_filled_in():
    methods = {"own": Spy(random_state=7), "none": make_pipeline(Spy())}
    cross_validate_bags(methods, BAGS, Y, n_folds=2, n_repeats=2)
    seeds = [fit["seed"] for fit in Spy.fits]
    assert seeds[:4] == [7] * 4 and None not in seeds and len(set(seeds[4:])) == 2
    assert methods["none"][-1].random_state is None


@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_each_test_bag_is_scored_once(wrap, monkeypatch):
    scored, margins = [], Spy._margins

    def counted(self, bags):
        scored.extend(numbers(bags))
        return margins(self, bags)

    monkeypatch.setattr(Spy, "_margins", counted)
    cross_validate_bags({"spy": wrap(Spy())}, BAGS, Y, n_folds=3)
    cross_val_explain(wrap(Spy()), BAGS, Y, n_folds=3)
    assert np.bincount(scored).tolist() == [2] * N


def test_a_subclass_that_calls_bags_in_its_own_way_is_asked():
    class Contrary(Spy):
        def predict(self, bags):
            return 1 - super().predict(bags)

    metrics = score_all(Contrary().fit(BAGS, Y), BAGS, Y)
    assert metrics == {"accuracy": 0, "balanced_accuracy": 0, "auc": 1}


def test_processes_do_not_change_the_results(task):
    methods = {"StableMIL": StableMIL(n_starts=2, n_landmarks=20)}
    options = {"sites": np.arange(60) % 2, "instance_labels": task.train.instance_labels}
    serial, parallel = (
        cross_validate_bags(methods, task.train.bags, task.train.y, n_folds=2, n_jobs=n, **options)
        for n in (1, 2)
    )
    pd.testing.assert_frame_equal(serial.drop(columns="seconds"), parallel.drop(columns="seconds"))


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        (Spy(), {}, "must map names"),
        ({}, {}, "must map names"),
        ({"m": Spy()}, {"groups": PATIENTS[1:]}, "one group for each"),
        ({"m": Spy()}, {"groups": [None, *PATIENTS[1:]]}, "Bag 0 has no group"),
        ({"m": Spy()}, {"groups": SITES}, "5 folds need as many patients"),
        ({"m": Spy()}, {"groups": Y, "n_folds": 2}, "do not hold two classes"),
        ({"m": Spy()}, {"n_repeats": 0}, "n_repeats"),
        ({"m": search(Spy(), StratifiedKFold(7))}, {"groups": PATIENTS}, "split a patient"),
        ({"m": search(Spy(), [([0, 2], [1, 3])])}, {}, "number or a splitter"),
        ({"m": GridSearchCV(search(Spy()), {})}, {"groups": PATIENTS}, "inside a search"),
        ({"m": WRAPPERS["pipeline in search"](Peeker())}, {}, "Make the search the last step"),
        ({"m": Spy(pos_label=9)}, {}, "pos_label is 9"),
        ({"m": Spy(random_state="x")}, {}, "'method': 'm', 'repeat': 0, 'fold': 0"),
    ],
)
def test_bad_protocols_are_refused(methods, options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate_bags(methods, BAGS, Y, **options)


def test_each_site_is_scored_by_a_model_that_never_saw_it():
    y = np.where(SITES == "b", 1 - Y, Y)
    results = leave_one_site_out({"m": SiteSpy()}, BAGS, y, sites=SITES, n_repeats=2)
    for site, fit in zip(results.site, Spy.fits, strict=True):
        assert set(SITES[fit["train"]]) == set(fit["sites"]) == set(SITES) - {site}
    assert worst_site(results).iloc[0].tolist() == ["data", "m", "b", 0, 2 / 3, 3]


def test_many_sites_share_a_few_fits_and_keep_their_own_rows():
    sites = np.repeat(list("abcdef"), [8, 4, 4, 4, 2, 2])
    y = np.where(sites == "b", 1 - Y, Y)
    results = leave_one_site_out({"m": SiteSpy()}, BAGS, y, sites=sites, n_folds=3)
    for (_, own), fit in zip(results.groupby("fold"), Spy.fits, strict=True):
        assert set(sites[fit["train"]]) == set(sites) - set(own.site)
        assert y[fit["train"]].tolist().count(1) == 8 == own.n_test.sum()
    assert results.set_index("site").accuracy.to_dict() == dict.fromkeys("acdef", 1) | {"b": 0}


def test_no_more_sites_than_folds_are_each_left_out_alone():
    each, five = (
        leave_one_site_out({"m": Spy()}, BAGS, Y, sites=SITES, n_folds=n) for n in (None, 5)
    )
    pd.testing.assert_frame_equal(each.drop(columns="seconds"), five.drop(columns="seconds"))
    with pytest.raises(ValueError, match="at least 2"):
        leave_one_site_out({"m": Spy()}, BAGS, Y, sites=SITES, n_folds=1)


def test_no_fold_of_sites_takes_all_of_a_class():
    folds = deal_sites(np.array([[1, 99], [80, 0], [19, 1]]), 2)
    assert folds[0] != folds[2]


def test_a_patient_at_the_held_out_site_is_not_trained_on():
    with pytest.warns(UserWarning, match="2 of the other bags"):
        results = leave_one_site_out({"m": Spy()}, BAGS, Y, sites=SITES, groups=PATIENTS % 11)
    assert results.n_train.tolist() == [14, 16, 14]
    assert Spy.fits[0]["train"] == list(range(8, 22))


@pytest.mark.parametrize(("sites", "message"), [(["a"] * N, "two sites"), (None, "one site for")])
def test_sites_are_needed(sites, message):
    with pytest.raises(ValueError, match=message):
        leave_one_site_out({"m": Spy()}, BAGS, Y, sites=sites)


def tidy(key="seed", task="t", **scores):
    return pd.DataFrame(
        {"task": task, "method": method, key: i, "accuracy": score}
        for method, values in scores.items()
        for i, score in enumerate(values)
    )


A, B = np.random.default_rng(0).random((2, 6))


def test_worst_site_averages_repeats_and_skips_undefined_sites():
    first = tidy("site", a=[0.1, 0.4, np.nan], b=[np.nan] * 3)
    table = worst_site(pd.concat([first, tidy("site", a=[0.9, 0.4, np.nan])]))
    assert table.loc[0, ["site", "worst", "mean", "n_sites"]].tolist() == [1, 0.4, 0.45, 2]
    assert table.loc[1, ["site", "worst"]].isna().all() and table.n_sites[1] == 0


def test_summary_counts_defined_runs():
    table = summarize(tidy(z=[1, 2, 3, np.nan], a=[4, 4]))
    assert table.drop(columns="task").to_numpy().tolist() == [["z", 2, 1, 3], ["a", 4, 0, 2]]


def test_runs_are_paired_by_key_and_not_by_order():
    results = tidy(a=A, b=[np.nan, *B[1:5]]).sample(frac=1, random_state=0)
    test = paired_tests(results, "a").iloc[0]
    assert test.pairs == 4 and test.difference == pytest.approx((A - B)[1:5].mean())
    assert [test.t, test.p] == pytest.approx(stats.ttest_rel(A[1:5], B[1:5])[:2])


def test_only_tasks_with_folds_are_corrected_by_default():
    folds, plain = tidy("fold", "cv", a=A, b=B), stats.ttest_rel(A, B).statistic
    mixed = pd.concat([folds, tidy(a=A, b=B)])
    tests = paired_tests(mixed, "a")
    assert tests.corrected.tolist() == [True, False]
    assert tests.t.tolist() == pytest.approx([plain / np.sqrt(1 + 6 / 5), plain])
    assert paired_tests(mixed, "a", corrected=False).t.tolist() == pytest.approx([plain] * 2)
    sized = tidy(a=A, b=B).assign(n_train=20, n_test=10)
    assert paired_tests(sized, "a", corrected=True).t[0] == pytest.approx(plain / 2)


@pytest.mark.filterwarnings("error")
def test_no_variance_and_too_few_pairs():
    others = {"same": A, "rounded": A + 1e-15, "worse": A - 0.1, "better": A + 0.1, "one": [0]}
    tests = paired_tests(pd.concat([tidy(a=A, **others), tidy(task="u", same=A)]), "a")
    assert tests.outcome.tolist() == ["tie", "tie", "win", "loss", "untested", "untested"]
    counts = win_tie_loss(tests).set_index("method").drop(columns="reference")
    assert counts.loc["same"].to_dict() == {"win": 0, "tie": 1, "loss": 0, "untested": 1}


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        (pd.concat([tidy(a=A, b=B)] * 2), {}, "Several rows"),
        (tidy("run", a=A, b=B), {}, "pair_by"),
        (tidy(b=A, c=B), {}, "Expected 'a'"),
        (tidy(a=A, b=B), {"metric": "auc"}, "no column 'auc'"),
        (tidy(a=A, b=B), {"alpha": 5}, "alpha"),
        (tidy(a=A, b=B), {"corrected": True}, "n_train and n_test"),
        (tidy(task=None, a=A, b=B), {}, "no task"),
        (tidy(a=A, b=B)[:0], {}, "no rows"),
    ],
)
def test_bad_comparisons_are_refused(results, options, message):
    with pytest.raises(ValueError, match=message):
        paired_tests(results, "a", **options)


def points(ax, coordinate):
    drawn = [line.get_xydata()[:, coordinate] for line in ax.lines if line.get_marker() == "o"]
    return [values.tolist() for values in drawn if len(values)]


def test_plots_draw_the_means_and_mark_methods_that_see_test_features():
    results = pd.concat([tidy(a=[1, 3], b=[5, 7]), tidy(task="u", a=[0, 2], b=[8, 8])])
    ax = plot_methods(results.assign(sees_test_features=results.method == "b"))
    assert points(ax, 0) == [[2, 1], [6, 8]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b (sees test features)"]

    assert sorted(points(plot_sweep(results, "seed"), 1)) == [[0, 2], [1, 3], [5, 7], [8, 8]]
    task_per_value = results.assign(strength=(results.task == "u").astype(int))
    assert points(plot_sweep(task_per_value, "strength"), 1) == [[2, 1], [6, 8]]

    _, given = plt.subplots()
    assert plot_sites(tidy("site", a=[3, 1, 2]), ax=given) is given
    assert points(given, 0) == [[1, 2, 3]]
    with pytest.raises(ValueError, match="Choose one task"):
        plot_sites(results.assign(site=0))


def test_newsgroup_archives_are_read_in_order_and_checked(tmp_path, monkeypatch):
    path = tmp_path / "newsgroups/20news-bydate.tar.gz"
    path.parent.mkdir()
    monkeypatch.setenv("STABLEMIL_DATA", str(tmp_path))
    with tarfile.open(path, "w:gz") as archive:
        for name in ("20news-bydate-train/sci.med/1", "README", "20news-bydate-test/rec.autos/2"):
            member, content = tarfile.TarInfo(name), b"From: x\n\ncaf\xe9 " + name[-1].encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    posts, groups = load_newsgroups(download=False)
    assert (posts, groups.tolist()) == (["café 2", "café 1"], ["rec.autos", "sci.med"])
    path.write_bytes(path.read_bytes()[:80])
    with pytest.raises(ValueError, match="not a whole"):
        load_newsgroups(download=False)


def test_topics_are_learned_from_fit_on_alone():
    training = ["puck goalie rink"] * 6 + ["orbit rocket moon"] * 5
    alone = topic_features(["puck orbit"], 2, fit_on=training)
    among_others = topic_features(["puck orbit", *["puck moon tea"] * 9], 2, fit_on=training)
    np.testing.assert_allclose(alone[0], among_others[0], atol=1e-6)
    with pytest.raises(ValueError, match="n_topics must be from 1 to 6"):
        topic_features(training)


def test_repeats_at_one_site_are_not_new_evidence():
    once = pd.DataFrame(
        {
            "method": list("AAABBB"),
            "site": list("xyzxyz"),
            "accuracy": [0.9, 0.8, 0.7, 0.7, 0.8, 0.6],
        }
    ).assign(task="slides", repeat=0)
    often = pd.concat([once.assign(repeat=repeat) for repeat in range(5)])
    assert paired_tests(often, "A").p[0] == pytest.approx(paired_tests(once, "A").p[0])
