"""FCS files as instruments and programs write them, from the bytes to a model's recipe."""

import gc
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_cells import make
from test_cli import run, table

from stablemil import FileError, SkippedWarning, load, read_bags, read_for, write_bags
from stablemil.baselines import MeanLogistic
from stablemil.data.files import cytometry, read_file
from stablemil.data.folder import find_file

flowio = pytest.importorskip("flowio")

PANEL = {"Time": "", "Event_length": "", "Nd142Di": "CD3", "Nd144Di": "CD19", "FSC-A": ""}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_fcs(name, values, panel=PANEL, **text):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "wb") as file:
        flowio.create_fcs(file, np.ravel(values).tolist(), list(panel), list(panel.values()), text)


@pytest.fixture
def tubes():
    """Twelve files in `tubes`. The odd ones have a cell that is bright in CD3."""
    x = np.random.default_rng(0).lognormal(3, 0.3, size=(12, 8, 5)).astype(np.float32)
    x[1::2, 0, 2] = 3000
    for number, values in enumerate(x):
        write_fcs(f"tubes/{number:03}.fcs", values)
    sheet = {"file": [f"{n:03}.fcs" for n in range(12)], "cancer": np.arange(12) % 2}
    pd.DataFrame(sheet | {"batch": np.arange(12) // 6})[::-1].to_csv("sheet.csv", index=False)
    return x


def test_fcs_channels_are_matched_by_marker_and_the_sheet_by_name(tubes):
    write_fcs("tubes/003.fcs", tubes[3, :, ::-1], dict(reversed(PANEL.items())))
    reading = read_file("tubes", labels="sheet.csv", arcsinh=5)
    bags = reading.bags
    assert bags.feature_names == ("CD3", "CD19", "FSC-A")
    assert_allclose(np.stack(list(bags)), np.arcsinh(tubes[::-1, :, 2:] / 5), rtol=1e-6)
    assert (reading.y.tolist(), bags.sites.tolist()) == ([1, 0] * 6, ["1"] * 6 + ["0"] * 6)
    assert "Every feature x became arcsinh(x / 5)." in reading.notes


def test_a_large_study_stays_on_disk_and_reads_the_same(tubes, monkeypatch):
    write_fcs("tubes/003.fcs", tubes[3, :, ::-1], dict(reversed(PANEL.items())))
    held = read_file("tubes", labels="sheet.csv", arcsinh=5)
    monkeypatch.setattr(cytometry, "HELD_BYTES", 0)
    large = read_file("tubes", labels="sheet.csv", arcsinh=5)
    assert large.notes == held.notes and not large.bags.in_memory
    for name in ("ids", "sites", "feature_names", "recipe"):
        assert_array_equal(getattr(large.bags, name), getattr(held.bags, name))
    run("fit tubes --labels sheet.csv --arcsinh 5 -m MeanLogistic -o m")
    assert len(table(run("predict m tubes").stdout)) == 12

    some, folder = large.bags[2:], large.bags.paths[0].parent
    del large
    gc.collect()
    assert_array_equal(list(some), list(held.bags[2:]))
    del some
    gc.collect()
    assert not folder.exists()

    write_fcs("tubes/004.fcs", tubes[4] * np.nan)
    with pytest.raises(FileError, match=r"004.*NaN"):
        read_file("tubes", labels="sheet.csv")


def test_the_advice_on_different_panels_works(tubes):
    write_fcs("tubes/004.fcs", tubes[4], PANEL | {"Nd144Di": "CD 20"})
    said = run("info tubes", status=1).output
    assert "'004.fcs' without 'CD19' and with 'CD 20'" in said
    advice = re.search(r"\((--column .*)\)", said)[1]
    assert "2 (CD3, FSC-A)" in run(f"info tubes {shlex.join(shlex.split(advice))}").output


def test_faulty_fcs_files_are_named(tubes):
    whole = Path("tubes/001.fcs").read_bytes()
    Path("tubes/001.fcs").write_bytes(whole[:-30])
    Path("tubes/002.fcs").write_text("not FCS")
    with pytest.raises(FileError, match=r"'001\.fcs', '002\.fcs'"):
        read_bags("tubes")
    write_fcs("tubes/001.fcs", tubes[1] * [1, 1, 1, np.nan, 1])
    write_fcs("tubes/002.fcs", [])
    with pytest.raises(FileError, match="'002' is empty"):
        read_bags("tubes")
    with pytest.raises(FileError, match=r"'001' holds NaN.*'CD19'"):
        read_bags("tubes", skip_empty=True)


def test_a_channel_that_only_names_the_file_is_no_feature():
    for number in range(3):
        write_fcs(f"tagged/{number}.fcs", [[1, number], [2, number]], {"CD3": "", "Tag": ""})
    with pytest.warns(SkippedWarning, match="'Tag'"):
        assert read_bags("tagged")[0].feature_names == ("CD3",)


def test_a_model_repeats_its_transform_and_refuses_another(tubes):
    run("fit tubes --labels sheet.csv --arcsinh 5 -m MeanLogistic -o model")
    assert "arcsinh(x / 5)" in run("info model").output
    model = load("model")
    bags, _ = read_bags("tubes", arcsinh=5)
    expected = model.predict_proba(bags)[:, 1]
    assert_allclose(table(run("predict model tubes").stdout)["probability_1"], expected)
    assert_array_equal(read_for(model, "tubes")[0].matrix, bags.matrix)
    assert "150.0 in place of 5.0" in run("predict model tubes --arcsinh 150", status=1).output

    raw, _ = read_bags("tubes", arcsinh=None)
    write_bags("raw.npz", raw)
    assert "None in place of 5.0" in run("predict model raw.npz", status=1).output
    with pytest.raises(ValueError, match=r"arcsinh None in place of 5\.0"):
        model.predict(raw)
    with pytest.warns(SkippedWarning, match="lacks the bags' recipe"):
        write_bags("cells.csv", bags)
    assert run("predict model cells.csv").output.count("cannot be checked") == 1


def test_files_that_are_transformed_already_are_not_transformed_again(tubes):
    run("fit tubes --labels sheet.csv --arcsinh 5 -m MeanLogistic -o model")
    run("predict model tubes/000.fcs")
    write_fcs("exported/a.fcs", np.arcsinh(tubes[1] / 5))
    assert "'transformed intensities' in place of" in run("predict model exported", status=1).output


@pytest.mark.parametrize("option", ["--arcsinh 0", "--layer counts", "--encoder tfidf"])
def test_an_option_that_cannot_apply_is_refused(tubes, option):
    assert option.split()[0][2:] in run(f"info tubes {option}", status=1).output


def test_a_split_is_not_the_label(tubes):
    sheet = pd.read_csv("sheet.csv").assign(dataset=["train", "test"] * 6)
    assert read_bags("tubes", labels=sheet)[1].tolist() == [1, 0] * 6
    assert read_bags("tubes", labels=sheet.drop(columns="cancer"))[1] is None


def test_the_real_files_read_as_flowio_reads_them(real_data):
    folder = find_file("native/aml/fcs_info.csv", "").parent
    bags, y = read_bags(folder, arcsinh=None)
    assert (len(bags), bags.feature_names[2], (y == "aml").sum()) == (20, "CD15-FITC", 10)
    assert_allclose(bags[0], flowio.FlowData(folder / bags.ids[0]).as_array(), rtol=1e-6)
    assert read_bags(folder)[0].recipe["arcsinh"] == 5


DETECTORS, MARKERS = ["FL1-A", "FL2-A", "FL3-A"], ["CD3", "CD4", "CD8"]
SPILL = np.array([[1, 0.25, 0.02], [0.1, 1, 0.15], [0, 0.3, 1]])
NUMBERS = np.random.default_rng(0).integers(100, 1000, (60, 3))


def data_set(values=NUMBERS, detectors=DETECTORS, markers=MARKERS, stored="<f4", **other):
    """The bytes of an FCS file. Keywords in `other` lack their $, and None leaves one out."""
    data = other.pop("data", None) or np.asarray(values).astype(stored).tobytes()
    version, tail = other.pop("version", "3.1"), other.pop("tail", b"")
    span = [2000, 1999 + len(data) + other.pop("late", 0)]
    header_span = other.pop("header", span)
    text = {"BEGINDATA": span[0], "ENDDATA": span[1], "TOT": len(values), "PAR": len(detectors)}
    text["BYTEORD"] = "1,2,3,4" if stored[0] == "<" else "4,3,2,1"
    text["DATATYPE"] = {"f4": "F", "f8": "D"}.get(stored[1:], "I")
    for n, (detector, marker) in enumerate(zip(detectors, markers, strict=True), 1):
        text |= {f"P{n}N": detector, f"P{n}S": marker, f"P{n}B": 8 * int(stored[2]), f"P{n}R": 1024}
    pairs = "".join(f"${k}/{v}/" for k, v in (text | other).items() if v is not None)
    pairs = f"/{pairs}".encode("latin-1")
    offsets = "".join(f"{at:8}" for at in (58, 57 + len(pairs), *header_span, 0, 0))
    return (f"FCS{version}    {offsets}".encode() + pairs).ljust(2000) + data + tail


def put(name, *arguments, **keywords):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(data_set(*arguments, **keywords))
    return name


def every(ending, value):
    return {f"P{n}{ending}": value for n in (1, 2, 3)}


def three_bytes(order):
    return b"".join(int(value).to_bytes(3, order) for value in NUMBERS.ravel())


def mixed(types):
    return np.rec.fromarrays(NUMBERS.T, formats=types).tobytes()


WAYS = {
    **{stored: {"stored": stored} for stored in (">f4", "<f8", ">f8", "<u2", ">u2", ">u4", "<u8")},
    "24 bits": {"stored": ">u4", "data": three_bytes("big"), **every("B", 24)},
    "24 bits, little": {"stored": "<u4", "data": three_bytes("little"), **every("B", 24)},
    "two widths": {"stored": ">u2", "data": mixed(">u2,>u4,>u2"), "P2B": 32, "BYTEORD": "2,1"},
    "three types": {"data": mixed("<u2,<f4,<f8"), "version": "3.2", "P1DATATYPE": "I", "P1B": 16}
    | {"P3DATATYPE": "D", "P3B": 64},
    "digits": {"data": b"%4d" * 180 % (*NUMBERS.ravel(),), "DATATYPE": "A", **every("B", 4)},
    "flags above the range": {"values": NUMBERS + 2**15, "stored": "<u2", "P1R": 1000},
    "floats with an amplifier": {"P1E": "4,1"},
    "doubles with an amplifier": {"P1E": "4,1", "stored": "<f8"},
    "gain": {"values": NUMBERS * [2.5, 1, 1], "P1G": "2,5", "P2G": 0, "P3G": " "},
    "one byte late": {"late": 1},
    "one byte early": {"late": -1},
    "offsets only in the text": {"header": [0, 0]},
    "wrong offsets in the header": {"header": [1000, 1100]},
    "wrong offsets in the text": {"BEGINDATA": 1000},
    "FCS 2.0": {"version": "2.0", "BEGINDATA": None, "ENDDATA": None, "TOT": None},
    "a next data set at the end": {"NEXTDATA": 2720, "tail": b"0" * 8},
    "odd values": {"COM": "", "SRC": "5 µl//well", "OP": "$me"},
    "more text": {"P3S": None, "tail": b"/$P3S/CD8/", "BEGINSTEXT": 2720, "ENDSTEXT": 2729},
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_store_the_events_reads_alike(way):
    bags, _ = read_bags(put("a.fcs", **WAYS[way]))
    assert bags.feature_names == tuple(MARKERS)
    assert_allclose(bags[0], NUMBERS, rtol=1e-6)


def test_an_amplifier_is_undone_and_takes_no_gain():
    put("a.fcs", [[512, 256, 8]], stored="<u2", P1E="4,0", P1G=5, P2E="4,0.1", P3G=2)
    assert_allclose(read_bags("a.fcs")[0][0], [[100, 1, 4]], rtol=1e-6)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"TOT": 59}, "59 events are not where"),
        ({"TOT": 0}, "0 events are not where"),
        ({"header": [1000, 1719]}, "60 events are not where"),
        ({"MODE": "U"}, "histograms"),
        ({"P1B": 64}, "type F and width 64"),
        ({"stored": "<u2", "P1B": 10}, "type I and width 10"),
        ({"BYTEORD": "3,4,1,2"}, "byte order"),
        ({"P2N": ""}, "channel 2 has no name"),
        ({"PAR": 10**9}, "does not describe its channels"),
        ({"NEXTDATA": 2720, "tail": data_set()}, "several data sets"),
    ],
)
def test_what_cannot_be_read_is_named(flaw, message):
    with pytest.raises(FileError, match=rf"a\.fcs.*{message}"):
        read_bags(put("a.fcs", **flaw))


def spill(names=DETECTORS, matrix=SPILL):
    return ",".join(map(str, [len(names), *names, *np.ravel(matrix)]))


def test_an_lmd_file_gives_its_full_events_under_its_first_names():
    full = data_set(NUMBERS @ SPILL, markers=[None] * 3, version="3.0", SPILLOVER=spill("123"))
    names = [f"FL{n} INT LOG" for n in (1, 2, 3)]
    put("tubes/a.LMD", NUMBERS // 4, names, stored="<u2", version="2.0", NEXTDATA=2360, tail=full)
    bags, y = read_bags("tubes", labels={"a.LMD": 1})
    assert (bags.feature_names, y.tolist()) == (tuple(MARKERS), [1])
    assert_allclose(bags[0], NUMBERS, rtol=1e-5)


def test_an_lmd_file_whose_second_set_has_no_matrix_gives_its_compensated_first():
    second = data_set(NUMBERS @ SPILL, version="3.0")
    put("a.lmd", stored="<u2", version="2.0", NEXTDATA=2360, DFC1TO2=25, tail=second)
    assert_array_equal(read_bags("a.lmd")[0][0], NUMBERS)


def test_compensation_by_the_electronics_is_not_repeated():
    put("a.fcs", version="3.0", COMP="3,0,-25,0,0,0,0,0,0,0")
    with pytest.warns(SkippedWarning, match=r"COMP of 'a\.fcs' was not applied"):
        assert_array_equal(read_bags("a.fcs")[0][0], NUMBERS)
    assert read_file("a.fcs", compensation="done").skipped == []


def test_a_file_with_any_byte_of_its_description_changed_is_read_or_named():
    whole = data_set(stored="<u2", P1E="4,1", P2G=2, CYT="LSRII", SPILLOVER=spill())
    random = np.random.default_rng(0)
    for place in range(0, whole.index(b"  " * 20), 3):
        Path("a.fcs").write_bytes(whole[:place] + bytes([random.choice([*b"/09-, x"])]))
        with pytest.raises(FileError, match=r"a\.fcs"):
            read_file("a.fcs")
        with Path("a.fcs").open("ab") as file:
            file.write(whole[place + 1 :])
        try:
            assert read_file("a.fcs").bags.n_instances == len(NUMBERS)
        except FileError as error:
            assert "a.fcs" in str(error)


def stained(seed=0, n=400):
    """Cells that have each marker or lack it."""
    random = np.random.default_rng(seed)
    bright = random.lognormal(9, 0.6, (n, 3)) * (random.random((n, 3)) < 0.3)
    return bright + random.normal(0, 50, (n, 3))


CELLS, COMP = stained(), [f"Comp-{name}" for name in DETECTORS]
RAW = {"values": CELLS @ SPILL, "SPILLOVER": spill()}
COMPENSATED = {
    "raw": RAW,
    "BD's keyword": RAW | {"SPILLOVER": None, "SPILL": spill()},
    "another order": RAW | {"SPILLOVER": spill(DETECTORS[::-1], SPILL[::-1, ::-1])},
    "by marker": RAW | {"SPILLOVER": spill(MARKERS)},
    "by R's names": RAW | {"detectors": ["FL1.A", "FL2.A", "FL3.A"]},
    "per cent": RAW | {"SPILLOVER": spill(matrix=100 * SPILL)},
    "after the gain": RAW | {"values": CELLS @ SPILL * [4, 1, 1], "P1G": 4},
    "FlowJo": RAW | {"values": CELLS, "detectors": COMP},
    "FlowJo 9": RAW | {"values": CELLS, "detectors": [f"<{name}>" for name in DETECTORS]},
    "both": RAW
    | {"values": np.c_[CELLS @ SPILL, CELLS], "detectors": DETECTORS + COMP}
    | {"markers": MARKERS * 2},
}


@pytest.mark.parametrize("way", COMPENSATED)
@pytest.mark.parametrize("held", [0, 2**28])
def test_cells_are_compensated_exactly_once(way, held, monkeypatch):
    monkeypatch.setattr(cytometry, "HELD_BYTES", held)
    put("tubes/a.fcs", **RAW)
    put("tubes/b.fcs", **COMPENSATED[way])
    reading = read_file("tubes", arcsinh=None)
    assert (reading.bags.feature_names, reading.skipped) == (tuple(MARKERS), [])
    assert_allclose(list(reading.bags), [CELLS, CELLS], atol=0.02)


def test_an_ignored_channel_still_spills_and_a_prefix_is_no_new_name():
    put("tubes/a.fcs", markers=[None] * 3, **RAW)
    put("tubes/b.fcs", CELLS, [f"FJComp-{name}" for name in DETECTORS], [None] * 3)
    bags, _ = read_bags("tubes", arcsinh=None, columns={"FL1-A": "ignore"})
    assert bags.feature_names == ("FL2-A", "FL3-A")
    assert_allclose(list(bags), [CELLS[:, 1:]] * 2, atol=0.02)


def follow(command, number=0):
    """Run a command that stops, and then again with one of the options that it advises."""
    advice = re.findall(r"\((--[^)]*)\)", " ".join(run(command, status=1).output.split()))
    return run(f"{command} {advice[number]}")


@pytest.mark.parametrize("values", [CELLS, np.arcsinh(CELLS / 150)])
def test_an_export_that_only_its_values_give_away_is_not_compensated_again(values):
    put("tubes/a.fcs", values, SPILLOVER=spill())
    with pytest.warns(SkippedWarning, match="compensated already"):
        assert_allclose(read_bags("tubes", arcsinh=None)[0][0], values, rtol=1e-6)
    again, _ = read_bags("tubes", arcsinh=None, compensation="apply")
    assert_allclose(again[0], values @ np.linalg.inv(SPILL), atol=0.02)
    put("tubes/b.fcs", **RAW)
    assert "'b.fcs' may not be" in run("info tubes", status=1).output


@pytest.mark.parametrize("factor", [0.5, 1, 1.5, 2])
def test_a_badly_set_matrix_is_not_taken_for_an_applied_one(factor):
    matrix = np.eye(3) + factor * (SPILL - np.eye(3))
    put("a.fcs", CELLS @ SPILL, SPILLOVER=spill(matrix=matrix))
    assert read_bags("a.fcs", arcsinh=None)[0].recipe["compensation"] == "applied"


@pytest.mark.parametrize(
    "text", [spill().replace(".", ","), spill(["FL1-A", "FL2-A", "X"]), spill(matrix=[1] * 9)]
)
def test_a_matrix_that_cannot_be_applied_stops_the_reading(text):
    put("a.fcs", SPILLOVER=text)
    assert "compensation done before" in follow("info a.fcs", 0).output
    assert "compensation skipped" in follow("info a.fcs", 1).output


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"SPILLOVER": spill()}, "no spillover matrix: 'a.fcs'; compensated: 'b.fcs'"),
        ({"values": np.arcsinh(NUMBERS / 150)}, "transformed intensities: 'b.fcs'"),
        ({"CYT": "Helios"}, "flow: 'a.fcs'; mass: 'b.fcs'"),
    ],
)
def test_files_that_were_not_made_alike_are_not_mixed(other, message):
    put("tubes/a.fcs", CYT="LSRII")
    put("tubes/b.fcs", **other)
    with pytest.raises(FileError, match=message):
        read_bags("tubes")
    follow("info tubes")


def study(folder, matrix=SPILL, **keywords):
    for n in range(8):
        values = (stained(n, 60) * [1 + n % 2, 1, 1]) @ matrix
        put(f"{folder}/{n}.fcs", values, **{"CYT": "LSRII"} | keywords)
    return folder


def test_a_model_keeps_its_compensation():
    labels = np.arange(8) % 2
    raw, exported = study("raw", SPILLOVER=spill()), study("exported", np.eye(3), detectors=COMP)
    bags, skipped = read_bags(raw)[0], read_bags(raw, compensation="skip")[0]
    MeanLogistic().fit(bags, labels).save("model")
    model = load("model")
    chances = model.predict_proba(read_for(model, exported)[0])
    assert_allclose(chances, model.predict_proba(bags), atol=1e-4)
    with pytest.raises(ValueError, match="compensation 'skipped' in place of 'applied'"):
        model.predict(skipped)
    assert run(f"predict model {study('silent')}").output.count("cannot be checked") == 1

    without = MeanLogistic().fit(skipped, labels)
    assert_array_equal(read_for(without, raw)[0].matrix, skipped.matrix)
    with pytest.raises(ValueError, match="'done before' in place of 'skipped'"):
        without.predict(read_for(without, exported)[0])

    MeanLogistic().fit(read_bags("silent")[0], labels).save("unsure")
    assert "--compensation skip" in run("predict unsure raw").output
    assert "cannot be checked" not in run("predict unsure raw --compensation skip").output


@pytest.mark.parametrize("name", make.STUDIES)
def test_a_released_model_reads_new_files_as_it_read_its_own(name):
    home = Path(make.__file__).with_name("version_1")
    expected = json.loads((home / "probabilities.json").read_text())[name]
    detectors, cofactor = make.STUDIES[name]
    model, folder = load(home / f"{name}.stablemil"), make.write_tubes(Path("tubes"), detectors)
    assert_allclose(model.predict_proba(read_for(model, folder)[0])[:, 1], expected, atol=1e-6)
    printed = table(run(f"predict {home / name}.stablemil tubes").stdout)
    assert_allclose(printed["probability_1"], expected, atol=1e-6)
    if name != "exported":
        with pytest.raises(ValueError, match="compensation 'applied' in place of 'skipped'"):
            model.predict(read_bags(folder, arcsinh=cofactor)[0])


TICKS = np.arange(400)
COUNTERS = {
    "running": TICKS * 0.01,
    "down": -TICKS,
    "wrapping": TICKS % 32,
    "coarse": TICKS // 150,
    "jittering": TICKS + np.random.default_rng(1).normal(0, 2, 400),
}


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_counter_is_found_by_its_values(counter, is_shuffled):
    order = np.random.default_rng(0).permutation(400) if is_shuffled else TICKS
    values = np.c_[TICKS, COUNTERS[counter], TICKS % 97 == 5, CELLS][order]
    names = ["Time", "Q", "Rare", *MARKERS]
    for name in "ab":
        put(f"tubes/{name}.fcs", values, names, names)
    with pytest.warns(SkippedWarning, match="'Q', for counting"):
        assert read_bags("tubes", arcsinh=5)[0].feature_names == ("Rare", *MARKERS)
    assert read_bags("tubes", arcsinh=5, columns={"Q": "feature"})[0].n_features == 5


def test_channels_that_say_what_they_are_need_no_warning():
    names = ["CD3", "TLSW", "Event Info", "HDR-V", "x_centroid", "y_centroid", "Well"]
    values = np.random.default_rng(0).random((5, 7))
    reading = read_file(put("a.fcs", values, names, names, P7TYPE="Classification"))
    assert (reading.bags.feature_names, reading.skipped) == (("CD3",), [])


@pytest.mark.parametrize(
    ("keywords", "cofactor"),
    [
        ({"CYT": "DVSSCIENCES-FLUIDIGM-CYTOF-7.0"}, 5),
        ({"detectors": ["Nd142Di", "(Sm147)Dd", "Y89Di"]}, 5),
        ({"markers": ["142Nd_CD19", "CD4", "CD8"]}, 5),
        ({"CYT": "Helios", "values": np.arcsinh(CELLS / 5)}, None),
        ({"CYT": "FACSCanto II", **every("R", 2**18)}, 150),
        ({"CYT": "Aurora", **every("R", 2**22)}, 3000),
        ({"CYT": "FACSCalibur", "values": NUMBERS, "stored": ">u2", **every("E", "4,1")}, 5),
        ({"CYT": "LSRII", "values": NUMBERS * [200, 0.01, 0.01], "P1N": "FSC-A"}, None),
    ],
)
def test_each_instrument_gets_its_transform(keywords, cofactor):
    reading = read_file(put("a.fcs", **{"values": CELLS} | keywords))
    linear = read_bags("a.fcs", arcsinh=None)[0][0]
    assert (reading.bags.recipe["arcsinh"], reading.skipped) == (cofactor, [])
    assert_allclose(reading.bags[0], np.arcsinh(linear / cofactor) if cofactor else linear, 1e-6)


def test_an_unknown_instrument_gets_a_question_whose_answers_work():
    said = " ".join(run(f"info {put('a.fcs', CELLS)}").output.split())
    answers = re.findall(r"\((--arcsinh \w+)\)", said.partition("name no instrument")[2])[:3]
    for answer, shown in zip(answers, ["arcsinh(x / 150)", "arcsinh(x / 5)", "none"], strict=True):
        said = " ".join(run(f"info a.fcs {answer}").output.split())
        assert f"transform {shown}" in said and "name no instrument" not in said
