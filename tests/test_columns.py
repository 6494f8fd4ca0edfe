"""What a column does decides its role, and doubt is a warning whose advice works."""

import warnings

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from stablemil import load, read_bags, write_bags
from stablemil.baselines import MeanLogistic
from stablemil.cli import app
from stablemil.data.files import FileError, SkippedWarning, read_file

N_BAGS, SIZE, WIDTH = 40, 4, 30
FEATURES = [f"f{j}" for j in range(WIDTH)]
PATIENTS = np.arange(N_BAGS) // 2
LABELS = PATIENTS % 2


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tiles(at=0, labels=LABELS, **per_bag):
    """A long table, with the columns `per_bag` at one place among the features."""
    values = np.random.default_rng(0).normal(size=(N_BAGS * SIZE, WIDTH)).round(3)
    frame = pd.DataFrame(values, columns=FEATURES)
    for name, column in per_bag.items():
        frame.insert(at, name, np.repeat(column, SIZE))
    frame.insert(0, "label", np.repeat(labels, SIZE))
    frame.insert(0, "slide", np.repeat([f"S{i:02d}" for i in range(N_BAGS)], SIZE))
    return frame


def saved(frame, name="t.csv"):
    frame.to_csv(name, index=False)
    return name


def run(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


@pytest.mark.parametrize(
    "name", ["pat_id", "patient_barcode", "bcr_patient_barcode", "case_submitter_id", "MRN"]
)
def test_clinical_names_for_the_patient_are_used(name):
    ids = [f"TCGA-{p:04d}" for p in PATIENTS]
    assert list(read_file(saved(tiles(**{name: ids}))).bags.patients) == ids


def test_the_coarsest_patient_column_wins():
    frame = tiles(case_id=[f"C{i}" for i in range(N_BAGS)], patient_id=[f"P{p}" for p in PATIENTS])
    assert len(set(read_file(saved(frame)).bags.patients)) == N_BAGS // 2


@pytest.mark.parametrize("at", [0, 15, WIDTH])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", 40 + np.arange(N_BAGS) % 17),
        ("scanned", 20240101 + np.arange(N_BAGS)),
        ("bmi", 20.5 + np.arange(N_BAGS) / 7),
        ("smoker", np.arange(N_BAGS) % 3 == 0),
    ],
)
def test_a_number_that_describes_the_whole_bag_is_left_out_aloud(at, name, values):
    path = saved(tiles(at, **{name: values}))
    with pytest.warns(SkippedWarning) as caught:
        assert list(read_bags(path)[0].feature_names) == FEATURES
    assert any(name in str(each.message) for each in caught)
    with warnings.catch_warnings(action="error"):
        assert name in read_bags(path, columns={name: "feature"})[0].feature_names


@pytest.mark.parametrize("at", [0, 15, WIDTH])
def test_a_site_of_zeros_and_ones_is_the_site_anywhere(at):
    sites = (np.arange(N_BAGS) % 3 == 0).astype(int)
    bags = read_file(saved(tiles(at, site=sites))).bags
    assert [int(site) for site in bags.sites] == list(sites)
    assert list(bags.feature_names) == FEATURES


def test_without_a_header_such_a_number_is_kept_aloud():
    tiles(15, age=40 + np.arange(N_BAGS)).to_csv("t.csv", index=False, header=False)
    reading = read_file("t.csv")
    assert reading.bags.n_features == WIDTH + 1
    assert any("same throughout each bag" in note for note in reading.skipped)


def test_however_many_such_numbers_there_are():
    facts = {f"fact{n}": n + np.arange(N_BAGS) / 7 for n in range(25)}
    assert list(read_file(saved(tiles(**facts))).bags.feature_names) == FEATURES


def test_bags_of_one_instance_keep_their_features():
    reading = read_file(saved(tiles()[::SIZE]))
    assert (list(reading.bags.feature_names), reading.skipped) == (FEATURES, [])


@pytest.mark.parametrize(
    "names",
    [
        ("Centroid X µm", "Centroid Y µm"),
        ("Location_Center_X", "Location_Center_Y"),
        ("x_centroid", "y_centroid"),
        ("AreaShape_Center_X", "AreaShape_Center_Y"),
        ("Centroid X px", "Centroid Y px"),
        ("cx", "cy"),
        ("XM", "YM"),
        ("x_start", "y_start"),
        ("CenterX_global_px", "CenterY_global_px"),
    ],
)
def test_other_tools_coordinates(names):
    places = np.random.default_rng(1).uniform(0, 9999, (N_BAGS * SIZE, 2)).round(1)
    bags = read_file(saved(tiles().assign(**dict(zip(names, places.T, strict=True))))).bags
    assert list(bags.feature_names) == FEATURES
    np.testing.assert_allclose(bags.coords, places, rtol=1e-6)


@pytest.mark.parametrize(
    "names", [("XM", "YM"), ("nucleusX", "nucleusY"), ("X [microns]", "Y [microns]")]
)
@pytest.mark.parametrize("are_places", [False, True])
def test_a_pair_under_any_other_name_goes_by_its_values(names, are_places):
    rng = np.random.default_rng(1)
    frame = tiles().assign(slide=np.repeat(list("abcd"), N_BAGS), label=1)
    draw = rng.uniform(0, 9999, (160, 2)) if are_places else rng.normal(500, 50, (160, 2))
    bags = read_file(saved(frame.assign(**dict(zip(names, draw.T, strict=True))))).bags
    assert list(bags.feature_names) == FEATURES + ([] if are_places else list(names))
    assert (bags.coords is not None) == are_places


def test_no_other_place_becomes_a_feature():
    names = ["x", "y", "x_centroid", "y_centroid", "z_centroid", "Centroid X px"]
    places = np.random.default_rng(1).uniform(0, 9999, (len(names), N_BAGS * SIZE))
    frame = tiles().assign(slide=np.repeat(list("abcd"), N_BAGS), label=1)
    path = saved(frame.assign(**dict(zip(names, places, strict=True))))
    for columns in ({"x": "x", "y": "y"}, None):
        assert list(read_file(path, columns=columns).bags.feature_names) == FEATURES


@pytest.mark.parametrize(
    "mark", ["[Not Available]", "[Not Evaluated]", "not reported", "'--", "Unknown"]
)
@pytest.mark.parametrize("as_frame", [False, True])
def test_a_placeholder_is_a_missing_label(mark, as_frame):
    frame = tiles(labels=[mark, *np.where(LABELS, "tumour", "normal")[1:]])
    source = frame if as_frame else saved(frame)
    with pytest.raises(FileError, match="S00"):
        read_file(source)
    reading = read_file(source, skip_missing=True)
    assert (len(reading.bags), set(reading.y)) == (N_BAGS - 1, {"normal", "tumour"})


@pytest.mark.parametrize("name", ["age", "site", "Centroid X µm"])
def test_a_model_finds_the_columns_it_was_trained_on(name):
    frame = tiles(15, **{name: 40 + LABELS * 9 + np.arange(N_BAGS) % 3, "Centroid Y µm": PATIENTS})
    path = saved(frame)
    bags, y = read_bags(path, columns={name: "feature", "Centroid Y µm": "feature"})
    MeanLogistic().fit(bags, y).save("m.stablemil")
    model, plain = load("m.stablemil"), read_file(path).bags
    assert name not in plain.feature_names
    np.testing.assert_allclose(model.predict_proba(plain), model.predict_proba(bags), rtol=1e-5)
    assert run("predict", "m.stablemil", path).exit_code == 0


def test_written_bags_keep_a_feature_that_describes_the_whole_bag():
    bags, y = read_bags(saved(tiles(15, age=np.arange(N_BAGS))), columns={"age": "feature"})
    write_bags("out.csv", bags, y)
    assert list(read_file("out.csv").bags.feature_names) == list(bags.feature_names)


def test_a_row_of_totals_that_sums_the_labels_is_no_bag():
    frame = tiles()
    frame.loc[len(frame)] = ["Total", *frame.iloc[:, 1:].sum()]
    assert len(read_file(saved(frame)).bags) == N_BAGS


@pytest.mark.parametrize(
    ("names", "side"),
    [(("left", "top"), 224), (("x0", "y0"), 256), (("tile_j", "tile_i"), 1), (("j", "i"), 1)],
)
def test_tiles_on_a_grid_under_other_names(names, side):
    places = side * np.column_stack(np.divmod(np.arange(N_BAGS * SIZE) % SIZE, 2))
    bags = read_file(saved(tiles().assign(**dict(zip(names, places.T, strict=True))))).bags
    assert list(bags.feature_names) == FEATURES
    np.testing.assert_array_equal(bags.coords, places)


@pytest.mark.parametrize("names", [("left", "top"), ("x0", "y0"), ("i", "j")])
def test_counts_under_those_names_stay_features(names):
    counts = np.random.default_rng(0).poisson(3, (2, N_BAGS * SIZE))
    bags = read_file(saved(tiles().assign(**dict(zip(names, counts, strict=True))))).bags
    assert list(bags.feature_names) == [*FEATURES, *names]


@pytest.mark.parametrize("ids", [("001", "Müller"), ("1", "Müller"), ("001", "000")])
def test_ids_in_a_small_table_without_a_header_are_not_taken_for_labels(ids, tmp_path):
    rows = "{0},1,1.5,0.5\n{0},1,-2.25,0.5\n{1},0,0.125,1.5\n{1},0,3.5,2.5\n".format(*ids)
    (tmp_path / "t.csv").write_text(rows, encoding="utf-8")
    bags, y = read_bags("t.csv")
    assert (bags.ids.tolist(), y.tolist()) == (list(ids), [1, 0])
