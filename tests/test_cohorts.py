"""The real cohorts, the scenarios, and the two studies that use them."""

import sys
import tarfile
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import wfdb
from numpy.testing import assert_allclose, assert_array_equal

from stablemil import Bags
from stablemil.baselines import MeanLogistic
from stablemil.data import (
    COHORTS,
    SCENARIOS,
    MissingDataError,
    cohort_scenario,
    cohorts,
    load_cohort,
)
from stablemil.data.folder import find_file
from stablemil.experiments import cohort_studies, read_results, reproduce
from stablemil.experiments.studies import Fold


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty data folder, and an empty cache beside it."""
    monkeypatch.setenv("STABLEMIL_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "data/cohorts/sources").mkdir(parents=True)
    return tmp_path / "data"


@pytest.mark.parametrize("name", COHORTS)
def test_an_absent_cohort_says_where_it_comes_from(name, folder):
    with pytest.raises(MissingDataError, match="STABLEMIL_DATA") as caught:
        load_cohort(name)
    assert (COHORTS[name].address or "derived data with no public address") in str(caught.value)


def write_record(folder, name, strips):
    """A beat a second, and a strip for each string of symbols. A ventricular beat points down."""
    beats = [(20 * i + j, symbol) for i, text in enumerate(strips) for j, symbol in enumerate(text)]
    at, symbols = np.array([360 * t + 180 for t, _ in beats]), [symbol for _, symbol in beats]
    signal = np.zeros((7200 * len(strips), 2))
    signal[at, 1] = np.where(np.isin(symbols, ["V", "E"]), -5, 5)
    signal[0, 0] = 1
    leads = {"units": ["mV"] * 2, "sig_name": ["V5", "MLII"], "fmt": ["16"] * 2}
    wfdb.wrsamp(name, 360, p_signal=signal, write_dir=str(folder), **leads)
    wfdb.wrann(name, "atr", at, symbols, write_dir=str(folder))


@pytest.fixture
def records(folder, monkeypatch):
    monkeypatch.setattr(cohorts, "N_RECORDS", 2)
    monkeypatch.setattr(cohorts, "STRIP_SHARE", 1)
    (home := folder / "cohorts/sources/mit-bih").mkdir()
    write_record(home, "100", ["NNANN~", "NNVNF", "NNFNN", "NVN"])
    write_record(home, "102", ["NNVNN"])
    write_record(home, "202", ["LLLLLE"])
    return home


@pytest.mark.parametrize("packed", [False, True])
def test_ecg_strips_follow_their_rules_and_are_built_once(records, packed, monkeypatch):
    if packed:
        with tarfile.open(records.with_name("mitdb.tar.xz"), "w:xz", preset=0) as archive:
            archive.add(records, "mitdb")
        (records / "100.hea").unlink()
    before = sorted(records.parent.rglob("*"))
    for _ in ("built", "cached"):
        bags, y = load_cohort("ecg")
        assert (bags.ids.tolist(), y.tolist()) == (["100-0", "100-1", "202-0"], [0, 1, 1])
        assert bags.patients.tolist() == bags.sites.tolist() == ["100", "100", "201"]
        assert np.flatnonzero(bags.instance_labels).tolist() == [7, 15]
        peaks = bags.instances[:, bags.feature_names.index("mv+0ms")]
        assert_array_equal(np.sign(peaks.round()), np.where(bags.instance_labels, -1, 1))
        monkeypatch.setitem(sys.modules, "wfdb", None)
    assert sorted(records.parent.rglob("*")) == before


def test_a_damaged_cache_is_rebuilt_and_a_missing_record_is_noticed(records, tmp_path):
    load_cohort("ecg")
    (kept,) = tmp_path.glob("cache/stablemil/ecg-*.npz")
    kept.write_bytes(kept.read_bytes()[:500])
    assert len(load_cohort("ecg")[0]) == 3
    (records / "202.hea").unlink()
    with pytest.raises(ValueError, match="Expected 2 unpaced records, but found 1"):
        load_cohort("ecg")


def test_without_the_extra_it_is_named_and_the_study_is_skipped(records, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wfdb", None)
    with pytest.raises(ImportError, match=r"stablemil\[cohorts\]"):
        load_cohort("ecg")
    assert reproduce("cpu", ["cohorts"], results=tmp_path) == {"cohorts": None}


def test_a_damaged_derived_file_is_named(folder):
    path, x = folder / "cohorts/heart.npz", np.ones((3, 2))
    for arrays in ({"x": x}, {"x": x, "bag": [1, 0, 1], "y": [0, 1]}, None):
        np.savez(path, **arrays) if arrays else path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(ValueError, match=r"heart\.npz is not a whole cohort file"):
            load_cohort("heart")


def reference(name):
    """The same cohort as it was first derived, by other code."""
    try:
        return np.load(find_file(f"cohorts/{name}.npz", "nowhere", download=False))
    except MissingDataError:
        pytest.skip(f"needs the derived cohorts/{name}.npz in STABLEMIL_DATA")


@pytest.mark.parametrize("name", ["birds", "kidney", "malaria", "reviews", "heart"])
def test_a_cohort_equals_its_derived_file(name, real_data):
    with reference(name) as stored:
        bags, y = load_cohort(name)
        found = {"x": bags.instances, "bag": bags.owners, "y": y, "site": bags.sites}
        for key, values in (
            found | {"truth": bags.instance_labels, "group": bags.patients}
        ).items():
            assert_array_equal(values, stored.get(key), err_msg=key)
    if bags.sites is not None:
        assert cohort_studies.N_FOLDS[name] == min(4, len(set(bags.sites)))


def test_the_first_colon_images_equal_their_derived_file(real_data):
    with reference("colon") as stored:
        try:
            bags, y = cohorts.colon_tiles(5)
        except MissingDataError as error:
            pytest.skip(str(error))
        as_text = bags.coords.astype(str)  # the file has each image's tiles in this order
        rows = np.lexsort((as_text[:, 1], as_text[:, 0], bags.owners))
        assert_allclose(bags.instances[rows], stored["x"][:320], atol=0.01)
        assert_array_equal(bags.instance_labels[rows], stored["truth"][:320])
        assert y.tolist() == stored["y"][:5].tolist() == [0, 0, 0, 0, 1]


def test_an_absent_derived_cohort_is_skipped_alone_and_keeps_its_runs(folder, monkeypatch, capsys):
    y, x = np.arange(24) % 2, np.random.default_rng(0).normal(size=(48, 2))
    for name in ("ecg", "colon", "birds", "kidney"):
        made = replace(COHORTS[name], build=lambda: (Bags.from_sizes(x, [2] * 24), y))
        monkeypatch.setitem(COHORTS, name, made)
    path = folder / "cohorts/heart.npz"
    np.savez(path, x=x, bag=np.arange(48) // 2, y=y, site=np.arange(24) // 6)

    def run():
        options = {"results": folder, "rerun": True, "progress": False}
        outcome = reproduce("cpu", ["cohorts"], ["MeanLogistic"], **options)["cohorts"]
        assert not outcome.failures
        return outcome.ran, set(read_results(folder / "cpu/cohorts.tsv").task)

    present = {"ecg", "colon", "birds", "kidney", "heart"}
    assert run() == (19, present)
    path.unlink()
    assert run() == (15, present)
    assert "Skipping heart in cohorts" in capsys.readouterr().err


def test_a_method_is_told_the_sites_and_patients(monkeypatch):
    told = []

    class Spy(MeanLogistic):
        def _fit(self, bags, positive):
            told.extend([bags.sites.tolist(), bags.patients.tolist()])
            super()._fit(bags, positive)

    bags, y = Bags(np.eye(4)[:, None], sites=list("aabb"), patients=list("pqrr")), np.arange(4) % 2
    cohort_studies._measure_fold(Spy, Fold(bags, y, bags, y), 0)
    assert told == [list("aabb"), list("pqrr")]


@pytest.fixture
def slides(folder):
    """Made-up lung slides: 600 patients from 30 institutions, of whom 60 have a second slide."""
    patients = np.arange(660) % 600
    (folder / "tcga").mkdir()
    arrays = {"x": np.ones((660, 2)), "bag": np.arange(660), "y": patients // 30 % 2}
    splits = 1 + (patients + np.arange(10)[:, None]) % 3
    np.savez(
        folder / "tcga/lung.npz",
        group=patients,
        site=patients % 30,
        published_split=splits,
        **arrays,
    )


def test_a_published_split_leaves_its_validation_slides_unused(slides):
    fold = cohort_studies.published_fold("tcga-lung", 1, False)
    assert (set(fold.train_bags.patients % 3), set(fold.test_bags.patients % 3)) == ({2}, {1})
    assert len(fold.train_y) == len(fold.test_y) == 220


@pytest.mark.parametrize("setting", cohort_studies.SETTINGS)
def test_the_hospitals_go_with_the_label_as_their_setting_says(slides, setting):
    fold, against = cohort_studies.hospitals_fold("tcga-lung", setting, 0, False)
    same = cohort_studies.hospitals_fold("tcga-lung", "fair", 0, False)[0]
    train, test = fold.train_bags.patients, fold.test_bags.patients
    assert test.tolist() == same.test_bags.patients.tolist()
    assert len({*train, *test}) == len(train) + len(test)
    assert (fold.train_bags.sites is None) == (setting == "unnamed")
    group = dict(zip(test % 30, fold.test_y ^ against, strict=True))
    agrees = np.array([group[site] for site in train % 30]) == fold.train_y
    assert (len(agrees), agrees.mean()) == (160, 0.5 if setting == "fair" else 0.9)


X = np.random.default_rng(0).normal(size=(2000, 12))
CLASSES = np.array(list("abcdefghij"))[np.arange(2000) % 10]


@cache
def scenario(name):
    return cohort_scenario(X, CLASSES, name, "hbe", n_train=300, random_state=0)


def counts(sample, names="hbe"):
    return np.array([[np.sum(bag == name) for name in names] for bag in sample.instance_classes])


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_has_the_labels_and_sites_that_it_says(name):
    task, has_sites = scenario(name), name in ("new-site", "batches")
    for sample in (task.train, task.test, task.unshifted):
        found = counts(sample)[:, : {"three-causes": 3, "both": 2}.get(name, 1)]
        assert_array_equal([bag.sum() for bag in sample.instance_labels], found.sum(axis=1))
        rule = found.all(axis=1) if name == "both" else found.any(axis=1)
        if name in ("frequency", "batches"):
            rule = found[:, 0] / sample.bags.sizes > 0.11
        is_noisy = name == "wrong-labels" and sample is task.train
        assert np.mean(rule != sample.y) == (0.1 if is_noisy else 0)
        assert rule.mean() == 0.5
        assert (sample.bags.sites is not None) == has_sites
    if has_sites:
        assert [task.train.y[task.train.sites == s].mean() for s in range(3)] == [0.85, 0.5, 0.15]
        assert not set(task.train.bags.sites) & set(task.test.bags.sites)
    else:
        assert not set(task.train.bags.matrix[:, 0]) & set(task.test.bags.matrix[:, 0])


def test_what_shifts_in_each_scenario():
    def positives(name, value):
        both = scenario(name).train, scenario(name).test
        return np.array([value(sample)[sample.y == 1].mean(axis=0) for sample in both])

    for name in ("lesion", "dense"):
        assert_allclose(positives(name, lambda s: counts(s, "b") > 0), [[0.9], [0.1]], atol=0.07)
    assert_allclose(positives("dense", lambda s: counts(s)[:, 0] / s.bags.sizes), 0.55, atol=0.03)
    mix = positives("three-causes", lambda s: counts(s) > 0)
    assert_allclose(mix, [[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], atol=0.1)
    assert_allclose(positives("bag-size", lambda s: s.bags.sizes), [120, 40], atol=4)
    both = scenario("both").train
    assert_allclose((counts(both, "hb")[both.y == 0] > 0).mean(axis=0), 0.5, atol=0.1)


def test_sites_have_offsets_in_a_few_directions_and_batches_a_class_of_their_own():
    sample = scenario("new-site").test
    means = np.array([bag.mean(axis=0) for bag in sample.bags])
    spreads = np.linalg.svd(means, compute_uv=False)
    assert spreads[7] > 2 * spreads[8]
    within = np.mean([means[sample.sites == site].var(axis=0) for site in set(sample.sites)])
    assert means.var(axis=0).mean() > 2 * within
    sample = scenario("batches").train
    commonest = counts(sample, "acdfgij").argmax(axis=1)
    assert len({np.bincount(commonest[sample.sites == site]).argmax() for site in range(3)}) == 3


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_smallest_bags_hold_every_scenario_repeatably(name):
    options = {"bag_size": (24, 24), "n_train": 50, "n_test": 50, "random_state": 1}
    first, second = (cohort_scenario(X[:, :2], CLASSES, name, "abc", **options) for _ in range(2))
    assert_array_equal(first.test.bags.instances, second.test.bags.instances)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scenario": "stain"}, "Choose from lesion"),
        ({"planted": "aab"}, "three different classes"),
        ({"planted": "abz"}, "class 'z'"),
        ({"classes": CLASSES[1:]}, "a class per row"),
        ({"classes": np.resize(list("abc"), 2000)}, "fourth class"),
        ({"bag_size": (10, 30)}, "from 24 up"),
    ],
)
def test_a_bad_scenario_is_explained(change, message):
    with pytest.raises(ValueError, match=message):
        cohort_scenario(
            **{"x": X, "classes": CLASSES, "scenario": "both", "planted": "abc"} | change
        )


def test_a_cohort_of_survival_has_its_covariates_or_names_its_source(folder):
    with pytest.raises(MissingDataError, match=r"HIPT.*cancer-metadata.*kidney-survival\.npz"):
        load_cohort("tcga-kidney-survival")
    (folder / "tcga").mkdir()
    shared = {"x": np.ones((3, 2)), "bag": [0, 1, 2], "covariate_names": ["age"]}
    shared["covariates"] = [[61], [48], [70]]
    np.savez(folder / "tcga/kidney-survival.npz", time=[5, 9, 2], event=[1, 0, 1], **shared)
    np.savez(folder / "tcga/liver-grade.npz", y=[3, 1, 2], kind="ordinal", **shared)
    bags, y = load_cohort("tcga-kidney-survival")
    assert y.to_dict("list") == {"time": [5, 9, 2], "event": [True, False, True]}
    assert bags.covariates["age"].tolist() == [61, 48, 70]
    assert load_cohort("tcga-liver-grade")[1].argsort().tolist() == [1, 2, 0]


@pytest.fixture
def checkouts(folder):
    """The two public repositories in small. Each slide's features are all its number."""
    names = [
        "TCGA-05-0001-01Z-00-DX1.aa",
        "TCGA-05-0001-01Z-00-DX2.bb",
        "TCGA-NA-0002-01Z-00-DX1.cc",
        "TCGA-NA-0003-01Z-00-DX1.dd",
        "TCGA-NA-0004-11Z-00-DX1.ee",
    ]
    (folder / cohorts.TCGA_FEATURES).mkdir(parents=True)
    for number, name in enumerate(names):
        torch.save(
            torch.full((number + 1, 192), 1.0 * number),
            folder / cohorts.TCGA_FEATURES / f"{name}.pt",
        )
    home = folder / cohorts.TCGA_SUBTYPING
    splits = home / "splits/10foldcv_subtype/tcga_lung"
    for each in (splits, home / "dataset_csv", folder / "cancer-metadata"):
        each.mkdir(parents=True)
    listed = [names[3], names[2], names[1], names[0], "TCGA-05-0009-01Z-00-DX1.ff"]
    diagnoses = ["OTHER", "LUSC", "LUAD", "LUAD", "LUSC"]
    sheet = pd.DataFrame({"slide_id": [f"{n}.svs" for n in listed], "oncotree_code": diagnoses})
    sheet.to_csv(home / "dataset_csv/tcga_lung_subset.csv.zip")
    for number in range(10):
        parts = dict(zip(np.roll(["train", "val", "test"], number), names, strict=False))
        pd.DataFrame([parts]).to_csv(splits / f"splits_{number}.csv")
    codes = "TSS Code;Source Site;Study Name;BCR\n05;Indivumed;Lung;IGC\nNA;Duke;Lung;IGC\n"
    (folder / "cancer-metadata/sites.csv").write_text(codes)
    clinic = {
        "bcr_patient_barcode": [f"TCGA-{n}" for n in ("NA-0004", "NA-0003", "NA-0002", "05-0001")],
        "type": "KIRC",
        "age_at_initial_pathologic_diagnosis": [40, 50, 60, 70],
        "gender": ["MALE", "MALE", "FEMALE", "MALE"],
        "ajcc_pathologic_tumor_stage": ["Stage I", "Stage I", "[Discrepancy]", "Stage III"],
        "histological_grade": "[Not Available]",
        "OS": [1, 1, 0, 1],
        "OS.time": [5, "#N/A", 20, 30],
    }
    pd.DataFrame(clinic).to_excel(folder / "cancer-metadata/outcome.xlsx", index=False)


def test_subtypes_are_built_from_the_public_checkouts(checkouts):
    bags, y = load_cohort("tcga-lung")
    assert ([bag.mean() for bag in bags], bags.sizes.tolist()) == ([0, 1, 2], [1, 2, 3])
    assert y.tolist() == [0, 0, 1]
    assert list(bags.sites) == ["Indivumed", "Indivumed", "Duke"]
    assert list(bags.patients) == ["TCGA-05-0001", "TCGA-05-0001", "TCGA-NA-0002"]
    assert cohorts.published_splits("tcga-lung")[:2].tolist() == [[1, 2, 3], [3, 1, 2]]


def test_survival_takes_the_first_tumour_slide_of_each_patient_with_a_time(checkouts):
    bags, y = load_cohort("tcga-kidney-survival")
    assert [bag.mean() for bag in bags] == [0, 2]
    assert y.to_dict("list") == {"time": [30, 20], "event": [True, False]}
    known = bags.covariates.fillna(-1).to_dict("list")
    assert known == {"age": [70, 60], "male": [1, 0], "stage": [3, -1]}
