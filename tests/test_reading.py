"""The library reads new data for a model as the commands do."""

import os
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stablemil import (
    Bags,
    FileError,
    SkippedWarning,
    load,
    pool_patients,
    read,
    read_bags,
    read_for,
    write_bags,
)
from stablemil.baselines import MeanLogistic
from stablemil.core.cautions import LeakWarning
from stablemil.data import SlideBags
from stablemil.evaluation.metrics import trained_on

N, SIZE = 12, 3
X = np.random.default_rng(0).normal(size=(N * SIZE, 2))
BAGS = np.arange(N).repeat(SIZE)
TABLE = pd.DataFrame(X, columns=["a", "b"]).assign(
    bag=[f"s{n}" for n in BAGS], patient=[f"P{n // 2}" for n in BAGS], label=BAGS // 2 % 2
)


@pytest.fixture(scope="module")
def model():
    return MeanLogistic().fit(*read_bags(TABLE))


@pytest.mark.parametrize("column", ["label", "patient"])
def test_a_gap_that_stops_training_does_not_stop_prediction(model, column):
    new = TABLE.assign(**{column: TABLE[column].where(BAGS > 0)})
    with pytest.raises(FileError, match=f"has no {column}"):
        read_bags(new)
    with pytest.warns(SkippedWarning, match=r"labels are left out|as its own: 's0'\."):
        bags, y = read_for(model, new)
    assert_array_equal(bags.matrix, X)
    assert (y is None) == (column == "label")
    assert list(bags.patients[1:4]) == ["P0", "P1", "P1"]


@pytest.mark.parametrize("names", [TABLE.patient, 100 + BAGS // 2], ids=["words", "numbers"])
@pytest.mark.parametrize("saved", [False, True])
def test_one_missing_patient_hides_no_training_patient_and_stops_no_pooling(names, saved, tmp_path):
    def source(table):
        table.to_csv(tmp_path / "t.csv", index=False)
        return tmp_path / "t.csv" if saved else table

    old = TABLE.assign(patient=pd.Series(names).convert_dtypes())
    new = old.assign(a=old.a + 1, bag=old.bag + "b", patient=old.patient.where(BAGS > 0))
    model = MeanLogistic().fit(*read_bags(source(old)))
    pooled = MeanLogistic().fit(*read_bags(source(old), pool_patients=True))
    with pytest.warns(SkippedWarning, match="as its own"):
        seen, patients = (read_for(each, source(new))[0] for each in (model, pooled))
    assert trained_on(model, seen).tolist() == [False] + [True] * (N - 1)
    assert patients.sizes.tolist() == [SIZE, SIZE] + [2 * SIZE] * (N // 2 - 1)


def test_bags_without_a_label_can_still_be_skipped(model):
    reading = read(TABLE.assign(label=TABLE["label"].where(BAGS > 0)), model, skip_missing=True)
    assert (len(reading.bags), len(reading.y), reading.bags.patients[1]) == (N - 1, N - 1, "P1")


def test_a_gap_in_the_labels_leaves_the_sites_that_are_known(model):
    new = TABLE.assign(label=TABLE["label"].where(BAGS > 0), site=np.where(BAGS > 1, "A", None))
    assert read(new, model).bags.sites[1:3].tolist() == [None, "A"]


def test_a_feature_that_is_the_same_throughout_each_new_bag(model):
    new = TABLE.assign(b=BAGS / 7)
    assert read(new).bags.feature_names == ("a",)
    assert_array_equal(read(new, model).bags.matrix, new[["a", "b"]])


def test_naming_one_feature_leaves_the_others(model):
    assert read(TABLE, model, columns={"a": "feature"}).bags.feature_names == ("a", "b")


def test_a_sparse_file_gets_the_width_of_the_model(tmp_path):
    model = MeanLogistic().fit(Bags.from_sizes(X, [SIZE] * N), np.arange(N) % 2)
    (path := tmp_path / "new.svm").write_text("0:1:1 1:0.5\n1:2:0 1:2\n")
    assert read_for(model, path)[0].matrix.tolist() == [[0.5, 0], [2, 0]]


@pytest.mark.parametrize("first", [0, 1])
def test_a_sparse_file_is_numbered_as_the_training_file_was(first, tmp_path):
    path = tmp_path / "bags.svm"
    path.write_text("".join(f"{n}:{n}:{n % 2} {first}:{n} {first + 2}:1.5\n" for n in range(N)))
    bags, y = read_bags(path)
    write_bags(tmp_path / "copy.csv", bags, y)
    MeanLogistic().fit(bags, y).save(tmp_path / "model")
    path.write_text(f"0:1:1 {first + 1}:7\n")
    model = load(tmp_path / "model")
    reading = read(path, model)
    assert (reading.bags.matrix.tolist(), len(reading.skipped)) == ([[0, 7, 0]], 1 - first)
    if first:
        path.write_text("0:1:1 0:7\n")
        with pytest.raises(FileError, match=r"line 1\) has the index 0"):
            read_for(model, path)


def test_a_leak_that_was_left_out_keeps_its_place_and_is_no_news(tmp_path):
    x, bags = np.random.default_rng(0).normal(size=(200, 3)), np.arange(40).repeat(5)
    table = pd.DataFrame(x, columns=list("abc")).assign(bag=bags, label=bags % 2)
    table["a"] = table.label + table.a / 1000
    with pytest.warns(LeakWarning):
        model = MeanLogistic().fit(*read_bags(table))
    assert [name for _, name in model.left_out_] == ["a"]
    assert read(table, model).skipped == []
    (path := tmp_path / "new.svm").write_text("0:1:1 1:0.5 2:0.25\n")
    assert read_for(model, path)[0].matrix.tolist() == [[0.5, 0.25, 0]]


def test_features_are_known_in_either_letter_case(model):
    new = TABLE.assign(b=BAGS / 7, c=TABLE.a.where(BAGS > 0)).rename(columns=str.upper)
    assert_array_equal(read(new, model).bags.matrix, new[["A", "B"]])


def test_a_new_column_that_the_model_does_not_need_may_have_gaps(model):
    assert_array_equal(read(TABLE.assign(c=TABLE.a.where(BAGS > 0)), model).bags.matrix, X)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="This system has no named pipes.")
def test_a_pipe_is_read_once_though_it_needs_the_model(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "new.csv")
    new = TABLE.assign(b=BAGS / 7, label=TABLE.label.where(BAGS > 0))
    Thread(target=pipe.write_text, args=[new.to_csv(index=False)], daemon=True).start()
    assert_allclose(read(pipe, model).bags.matrix, new[["a", "b"]])


def test_a_model_of_pooled_patients_gets_pooled_patients():
    bags, y = read_bags(TABLE, pool_patients=True)
    reading = read(TABLE, MeanLogistic().fit(bags, y))
    assert reading.bags.ids.tolist() == bags.ids.tolist() == [f"P{n}" for n in range(N // 2)]
    assert "Pooled 12 bags into 6, one for each patient." in reading.notes


def test_options_that_do_not_apply_are_refused(model):
    with pytest.raises(ValueError, match=r"--slide-mpp 0\.5.*raw images"):
        read(TABLE, model, slide_mpp=0.5)
    with pytest.raises(TypeError, match="no option 'lables'"):
        read_for(model, TABLE, lables="sheet.csv")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_subset_of_pooled_patients_is_whole(tmp_path, on_disk):
    slides = [np.full((n + 1, 2), n, np.float32) for n in range(5)]
    paths = [tmp_path / f"s{n}.npy" for n in range(5)]
    for path, slide in zip(paths, slides, strict=True):
        np.save(path, slide)
    details = {"patients": list("ABACB"), "is_test": [0, 0, 1, 0, 0], "coords": np.ones((15, 2))}
    ids = [path.stem for path in paths]
    bags = SlideBags(paths, **details) if on_disk else Bags(slides, ids, **details)
    pooled = pool_patients(bags)[0]
    pooled.sites = np.array(list("xyz"), dtype=object)
    part = pooled[[1, 0]]
    assert_allclose(part.take(slice(None)), np.concatenate([slides[n] for n in (1, 4, 0, 2)]))
    assert (part.sites.tolist(), part.is_test.tolist()) == (["y", "x"], [False, True])
    assert part.instance_ids[[1, 2, -1]].tolist() == ["s1/1", "s4/0", "s2/2"]
    assert part.coords is None
    assert (len(bags), bags.coords.shape) == (5, (15, 2))
