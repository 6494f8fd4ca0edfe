"""AnnData, from the file to the scores."""

import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from test_cli import run

from stablemil import (
    Bags,
    FileError,
    SkippedWarning,
    StableMIL,
    load,
    read_bags,
    read_for,
    write_bags,
)
from stablemil.baselines import MILES, MeanLogistic
from stablemil.data.files import read_file
from stablemil.data.files.single_cells import write_scores
from stablemil.data.folder import find_file
from stablemil.data.slides import pool_patients
from stablemil.evaluation import cross_val_explain

anndata = pytest.importorskip("anndata")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_missing_extra_gets_its_line(monkeypatch):
    Path("a.h5ad").touch()
    monkeypatch.setitem(sys.modules, "anndata", None)
    assert 'pip install "stablemil[cells]"' in run("info a.h5ad", status=1).output


def atlas(**columns):
    """Sixteen samples whose cells are interleaved. The sick ones have a blast, bright in `g0`."""
    sample = np.arange(96) % 16
    is_blast = (np.arange(96) < 16) & (sample % 2 == 1)
    x = np.random.default_rng(0).poisson(2, size=(96, 3)) + np.outer(is_blast, [40, 0, 0])
    obs = {
        "cell_type": pd.Categorical(np.where(is_blast, "blast", "T")),
        "batch": sample // 8,
        "sample": [f"s{number}" for number in sample],
        "status": np.array(["healthy", "sick"])[sample % 2],
    }
    obs = {name: values for name, values in (obs | columns).items() if values is not None}
    data = anndata.AnnData(x.astype(np.float32), pd.DataFrame(obs).rename(index="c{}".format))
    data.var_names = ["g0", "g1", "g2"]
    data.layers["counts"] = sparse.csc_matrix(2 * x)
    data.obsm["X_pca"] = -data.X[:, :2]
    return data


@pytest.mark.parametrize(("layer", "factor"), [(None, 1), ("counts", 2), ("X_pca", -1)])
@pytest.mark.parametrize("form", ["object", "file", "backed"])
def test_each_matrix_is_read(layer, factor, form):
    data = atlas()
    data.write_h5ad("a.h5ad")
    source = anndata.read_h5ad("a.h5ad", backed="r") if form == "backed" else data
    bags, y = read_bags("a.h5ad" if form == "file" else source, layer=layer, arcsinh=2)
    assert_allclose(bags[3], np.arcsinh(factor * atlas().X[3::16, : bags.n_features] / 2), 1e-6)
    assert_array_equal(data.X, atlas().X)
    assert (y[3], bags.sites[9], bags.instance_ids[1]) == ("sick", 1, "c16")
    assert bags[[3]].annotations.to_dict("list") == {"cell_type": ["blast", *"TTTTT"]}


def test_a_place_among_the_markers_is_no_feature():
    data = atlas()
    data.var_names = ["CD3", "x_centroid", "y_centroid"]
    bags, _ = read_bags(data, arcsinh=5)
    assert bags.feature_names == ("CD3",)
    assert_array_equal(bags[[3]].coords, data.X[3::16, 1:])
    assert read_bags(data, columns={"x_centroid": "feature"})[0].n_features == 2


def test_many_genes_stay_sparse():
    x = sparse.random(96, 500, density=0.02, format="csr", random_state=0)
    bags, _ = read_bags(anndata.AnnData(x, atlas().obs), arcsinh=1, columns={"7": "ignore"})
    assert (bags.is_sparse, bags.n_features) == (True, 499)
    assert_allclose(bags[1].toarray(), np.arcsinh(np.delete(x[1::16].toarray(), 7, axis=1)))


SAMPLES = np.arange(96) % 16


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"sample": None}, {}, "No column of obs is called sample"),
        ({"slide": SAMPLES // 4}, {}, "'slide', 'sample' could be the bag"),
        ({"donor": np.arange(96) % 5}, {}, "'sample', 'donor' could be the bag"),
        ({"condition": SAMPLES < 5}, {}, "'status', 'condition' could be the label"),
        ({"status": ["a", "b"] * 47 + ["a", "a"]}, {}, "'s15' has two labels"),
        ({"status": np.where(SAMPLES == 2, "nan", "sick")}, {}, "'s2'.* has no label"),
        ({}, {"layer": "raw"}, "no matrix called 'raw'.*'layers/counts'"),
        ({}, {"bag_column": "tube"}, "no column 'tube'"),
        ({}, {"columns": {"batch": "feature"}}, "'batch' of obs cannot"),
    ],
)
def test_doubt_is_an_error(columns, options, message):
    with pytest.raises(FileError, match=message):
        read_bags(atlas(**columns), **options)


def test_neither_a_batch_nor_a_cell_type_is_the_label():
    data = atlas(status=None, label=np.arange(96) // 16, arm=SAMPLES % 2, donor=SAMPLES // 2)
    reading = read_file(data)
    assert reading.y is None
    assert reading.bags.patients[5] == 2
    (hint,) = [note for note in reading.notes if "--label-column" in note]
    assert "'arm'" in hint and "batch" not in hint
    long = read_file(data.obs[["sample", "batch"]].assign(size=data.X[:, 0]))
    assert (long.bags.feature_names, long.bags.sites[15]) == (("size",), 1)


def test_annotations_reach_the_tables_and_clobber_nothing():
    bags, y = read_bags(atlas(score=np.arange(96), role="donor"))
    model = StableMIL(pos_label="sick", n_starts=2, n_landmarks=20, random_state=0).fit(bags, y)
    own = model.explain(bags)
    assert_allclose(own["score"], np.concatenate(model.instance_scores(bags)))
    found = cross_val_explain(MILES(pos_label="sick"), bags, y, n_folds=2).instances
    for each in (own, found):
        assert each["annotation_score"][:2].tolist() == [0, 16]
        assert set(each.nlargest(8, "score")["cell_type"]) == {"blast"}
    assert "role" not in found


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_scores_go_back_in_the_files_own_order():
    data = atlas(sample=None, status=None, tube=SAMPLES, arm=SAMPLES % 2)
    data.obs_names = [f"AAC{row // 16}" for row in range(96)]
    data.write_h5ad("a.h5ad")
    flags = "--bag-column tube --label-column arm --layer counts -m MILES"
    run(f"fit a.h5ad {flags} -o model")
    run("explain model a.h5ad --top 1 --no-report --obs b.h5ad")
    by_sample = load("model").instance_scores([2 * data.X[first::16] for first in range(16)])
    expected = np.transpose(by_sample).ravel()
    assert_allclose(anndata.read_h5ad("b.h5ad").obs["stablemil_score"], expected, 1e-5, 1e-6)
    assert list(read_for(load("model"), "b.h5ad")[0].annotations) == ["cell_type"]
    run(f"evaluate a.h5ad {flags} --folds 2 --by folds --obs c.h5ad")
    scored = anndata.read_h5ad("c.h5ad").obs
    assert set(scored.nlargest(8, "stablemil_score")["cell_type"]) == {"blast"}
    assert "overwritten" in run("explain model a.h5ad --obs a.h5ad", status=2).output


def test_scores_do_not_go_into_another_file():
    scores = pd.DataFrame({"bag": ["s1"], "instance": ["c1"], "score": [2.0], "role": ["cause"]})
    obs = write_scores(atlas(), scores, "a.h5ad").obs
    assert obs["stablemil_role"].dropna().to_dict() == {"c1": "cause"}
    with pytest.raises(ValueError, match="Is it their file"):
        write_scores(atlas(sample=SAMPLES[::-1]), scores)
    with pytest.raises(ValueError, match="no cell 'c1'"):
        write_scores(atlas()[2:], scores)


@pytest.mark.parametrize("cell", ["c{}", "plate/1/{}"])
def test_scores_reach_pooled_cells_whatever_slashes_the_names_hold(cell):
    data = atlas(sample=["run/" * (n % 3) + str(n) for n in SAMPLES], donor=SAMPLES % 8, batch=None)
    data.obs_names = [cell.format(row) for row in range(96)]
    bags, _ = pool_patients(read_bags(data)[0])
    scores = {"bag": bags.ids[bags.owners], "instance": bags.instance_ids}
    write_scores(data, pd.DataFrame(scores).assign(score=bags.matrix[:, 0]))
    assert_array_equal(data.obs["stablemil_score"], data.X[:, 0])


def test_a_scored_copy_holds_all_else_and_reading_says_what_it_passed_over():
    data = atlas()
    data.raw, data.uns["lab"] = data.copy(), {"run": 7}
    data.write_h5ad("a.h5ad")
    assert "These matrices are not read: 'layers/counts', 'raw'." in read_file("a.h5ad").notes
    write_scores("a.h5ad", pd.DataFrame({"bag": ["s1"], "instance": "c1", "score": 2.0}), "b.h5ad")
    copy = anndata.read_h5ad("b.h5ad")
    assert_array_equal([copy.raw.X, copy.X, copy.layers["counts"].toarray() / 2], [data.X] * 3)
    assert (copy.uns["lab"], copy.obsm["X_pca"].shape) == ({"run": 7}, (96, 2))


@pytest.mark.parametrize(("sizes", "what"), [([2 * 10**9], "numbers"), ([10**9] * 3, "bytes")])
def test_a_file_that_unpacks_past_a_limit_is_not_loaded(monkeypatch, sizes, what):
    atlas().write_h5ad("a.h5ad")
    with h5py.File("a.h5ad", "r+") as file:
        for number, size in enumerate(sizes):
            file.create_dataset(f"layers/{number}", (size // 1000, 1000), "f4", chunks=True)
    monkeypatch.setattr(anndata, "read_h5ad", None)
    with pytest.raises(FileError, match=f"{what} .*the limit is"):
        read_bags("a.h5ad")


FORMS = {
    "counts": lambda x: x,
    "linear values": lambda x: 1000 * x / 7,
    "logarithms": np.log1p,
    "centred values": lambda x: x - x.mean(axis=0),
}


@pytest.mark.parametrize("stored", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("trained_on", FORMS)
def test_a_model_takes_only_its_own_kind_of_values(trained_on, stored):
    def cells(form):
        x = np.random.default_rng(0).poisson(0.2, size=(96, 200))
        return anndata.AnnData(stored(FORMS[form](x)), atlas().obs)

    model = MeanLogistic(pos_label="sick").fit(*read_bags(cells(trained_on), arcsinh=5))
    assert len(model.predict(read_for(model, cells(trained_on)[::16])[0])) == 1
    for other in FORMS.keys() - {trained_on}:
        with pytest.raises(ValueError, match=f"'{other}' in place of '{trained_on}'"):
            model.predict(read_for(model, cells(other))[0])
    model.recipe_ = {"kind": "cells", "layer": "X", "arcsinh": 5.0}  # as first released
    assert len(model.predict(read_for(model, cells(trained_on))[0])) == 16


def test_the_components_of_another_run_of_pca_are_refused():
    data = atlas()
    data.varm["PCs"] = np.eye(3)[:, :2]
    model = MeanLogistic(pos_label="sick").fit(*read_bags(data, layer="X_pca"))
    assert len(model.predict(read_for(model, data[SAMPLES < 4])[0])) == 4
    data.varm["PCs"] = -data.varm["PCs"]
    with pytest.raises(ValueError, match=r"axes .* in place of"):
        model.predict(read_for(model, data)[0])


def test_another_layer_is_refused():
    model = MeanLogistic(pos_label="sick").fit(*read_bags(atlas(), layer="counts"))
    with pytest.raises(ValueError, match="layer 'X' in place of 'layers/counts'"):
        model.predict(read_bags(atlas())[0])


def second_release():
    """The bags in tests/saved_bags/version_2.npz."""
    notes = {"type": pd.Categorical(["T", None, "B"]), "depth": [1.5, np.nan, 3], 7: [True] * 3}
    recipe = {"kind": "cells", "layer": "X", "arcsinh": 5.0}
    return Bags([np.ones((2, 2)), np.zeros((1, 2))], annotations=notes, recipe=recipe)


def test_packed_bags_keep_their_recipe_and_annotations():
    bags = second_release()
    write_bags("new.npz", bags)
    for path in ("new.npz", Path(__file__).parent / "saved_bags" / "version_2.npz"):
        found, _ = read_bags(path)
        assert found.recipe == bags.recipe
        assert found.annotations.to_csv() == bags.annotations.to_csv()


def test_the_real_file(real_data):
    bags, y = read_bags(find_file("native/Kidney_IgAN_G.h5ad", ""))
    assert (len(bags), bags.n_instances, len(set(y))) == (634, 24_227, 3)


def normalised(x, total):
    return total * x / x.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("rate", [0.3, 30], ids=["with zeros", "without"])
@pytest.mark.parametrize("total", [1, 50, 10_000])
def test_normalised_counts_and_their_logarithms_are_told_apart(rate, total):
    x = np.random.default_rng(0).poisson(rate * np.linspace(0.5, 2, 60), size=(96, 60))
    forms = [normalised(x, total), np.log1p(normalised(x, 10_000))]
    for own, other in (forms, forms[::-1]):
        model = MeanLogistic(pos_label="sick").fit(*read_bags(anndata.AnnData(own, atlas().obs)))
        assert len(model.predict(read_for(model, anndata.AnnData(own, atlas().obs)[::16])[0])) == 1
        with pytest.raises(ValueError, match=r"values .* in place of"):
            model.predict(read_for(model, anndata.AnnData(other, atlas().obs))[0])


NA = -(2**31)
IS_STRAY = np.arange(96) % 7 == 3
NAMES = np.array([f"s{number}" for number in SAMPLES], object)
NO_SAMPLE = {
    "a gap": pd.Categorical(np.where(IS_STRAY, None, NAMES)),
    "nullable": pd.array(np.where(IS_STRAY, None, NAMES), "string"),
    "a word": np.where(IS_STRAY, "nan", NAMES),
    "tags": np.where(IS_STRAY, ["Doublet", "Negative"] * 48, NAMES),
    "NaN": np.where(IS_STRAY, np.nan, SAMPLES),
    "R": np.where(IS_STRAY, NA, SAMPLES).astype("i4"),
    "R, as a factor": pd.Categorical(np.where(IS_STRAY, NA, SAMPLES)),
}


@pytest.mark.parametrize("way", NO_SAMPLE)
def test_cells_of_no_sample_are_left_out_when_asked(way):
    data = atlas(sample=NO_SAMPLE[way], status=np.where(IS_STRAY, "?", atlas().obs["status"]))
    data.obsm["spatial"] = data.X[:, :2]
    with pytest.raises(FileError, match=r"14 cells with no sample.*--skip-missing"):
        read_bags(data)
    with pytest.warns(SkippedWarning, match="14 cells"):
        bags, y = read_bags(data, skip_missing=True)
    assert (len(bags), bags.n_instances, set(y)) == (16, 82, {"healthy", "sick"})
    assert_array_equal(bags.coords, bags.matrix[:, :2])
    scores = {"bag": bags.ids[bags.owners], "instance": bags.instance_ids}
    write_scores(data, pd.DataFrame(scores).assign(score=bags.matrix[:, 0]))
    assert_array_equal(data.obs["stablemil_score"], np.where(IS_STRAY, np.nan, data.X[:, 0]))


@pytest.mark.parametrize("kind", ["int32", "int64", "float64", "category", "str"])
def test_rs_missing_integer_is_no_class_and_no_site(kind):
    def column(values, gap):
        return pd.Series(np.where(gap == SAMPLES, NA, values)).astype(kind).array

    data = atlas(status=column(SAMPLES % 2, 3), batch=None, site=column(SAMPLES // 8, 4))
    with pytest.raises(FileError, match=r"'s3'.* has no label"):
        read_bags(data)
    reading = read_file(data, skip_missing=True)
    assert ({int(label) for label in reading.y}, len(reading.y)) == ({0, 1}, 15)
    assert reading.bags.ids[pd.isna(reading.bags.sites)].tolist() == ["s4"]


def test_rs_missing_integer_is_no_count():
    data = atlas()
    data.X = data.X.astype("int32")
    data.X[5, 1] = NA
    with pytest.raises(FileError, match="R's NA"):
        read_bags(data)


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("form", ["file", "object", "r", "r+", "view"])
def test_scores_are_written_whatever_holds_the_cells(form, stored):
    data = atlas(note=pd.array(["a", None, *map(str, range(94))], "string"))
    data.X = stored(data.X)
    data.obs_names, data.raw = data.obs_names.astype("string"), data.copy()
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad("a.h5ad")
    source = {"file": "a.h5ad", "object": data}.get(form)
    if source is None:
        source = anndata.read_h5ad("a.h5ad", backed="r+" if form == "r+" else "r")
    scores = pd.DataFrame({"bag": ["s1"], "instance": "c1", "score": 2.0})
    write_scores(source[:] if form == "view" else source, scores, "b.h5ad")
    copy = anndata.read_h5ad("b.h5ad")
    assert copy.obs["stablemil_score"].dropna().to_dict() == {"c1": 2}
    assert copy.obs["note"].isna().sum() == 1
    for matrix in (copy.X, copy.raw.X):
        assert_array_equal(sparse.csr_matrix(matrix).toarray(), atlas().X)
    assert_array_equal(read_bags(source)[0][1], atlas().X[1::16])
    write_scores(source, scores, "a.h5ad")
    assert_array_equal(read_bags(source)[0][1], atlas().X[1::16])
    assert anndata.read_h5ad("a.h5ad").obs["stablemil_score"].sum() == 2
