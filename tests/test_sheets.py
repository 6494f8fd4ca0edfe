"""Each file of a folder gets its own label, or the reader says what is in doubt."""

import re

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

from stablemil import FileError, read_bags
from stablemil.cli import app
from stablemil.data.files import read_file

X = np.arange(20, dtype="f4").reshape(5, 4)
PLACES = np.arange(10).reshape(5, 2)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def put(tmp_path):
    """Write text, an array or a dictionary of arrays to each of the named files."""

    def write(names, content=X, **attributes):
        for name in names.split():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            elif path.suffix == ".h5":
                with h5py.File(path, "w") as file:
                    file.update(content)
                    for owner, values in attributes.items():
                        file.get(owner, file).attrs.update(values)
            else:
                torch.save(content, path) if path.suffix == ".pt" else np.save(path, content)
        return name

    return write


def labelled(reading):
    files = ["/".join(path.with_suffix("").parts[-2:]) for path in reading.bags.paths]
    return dict(zip(files, reading.y.tolist(), strict=True))


@pytest.mark.parametrize(
    "header",
    [
        "train,train_label,test,test_label",
        "slide_train,y_train,slide_test,y_test",
        "Berlin ID,Berlin status,Leeds ID,Leeds status",
        "slide_id,label,slide_id.1,label.1",
    ],
)
def test_splits_side_by_side(put, header):
    put("all/a.npy all/b.npy all/c.npy all/d.npy all/e.npy all/f.npy all/g.npy first/a.npy")
    sheet = put("fold.csv", f",{header}\n0,a,0,e,1\n1,b,1,f,0\n2,c,0,g,1\n3,d,1,,\n")
    _, first, _, second = header.split(",")
    reading = read_file("all", labels=sheet, label_column=second)
    assert labelled(reading) == {"all/e": 1, "all/f": 0, "all/g": 1}
    assert read_file("all", labels=sheet, label_column=first).bags.ids.tolist() == list("abcd")
    with pytest.raises(FileError, match="no file for 3 slides"):
        read_file("first", labels=sheet, label_column=second, skip_missing=True)


def test_advice_on_splits_leads_to_the_right_labels(put):
    put("f/a.npy f/b.npy f/c.npy f/d.npy")
    options = {"labels": put("fold.csv", "train,test,test_label,train_label\na,c,1,0\nb,d,0,1\n")}
    for _ in range(2):
        with pytest.raises(FileError) as error:
            read_file("f", **options)
        options.update(re.findall(r"(\w+_column)='(\w+)'", str(error.value)))
    assert labelled(read_file("f", **options)) == {"f/a": 0, "f/b": 1}


def test_the_ids_are_the_column_that_matches_the_files(put):
    put("f/T-1.npy f/T-2.npy")
    sheet = put("s.csv", "uuid,patient_id,er,barcode\nu,1,yes,T-2\nv,2,no,T-1\n")
    assert labelled(read_file("f", labels=sheet, label_column="er")) == {
        "f/T-2": "yes",
        "f/T-1": "no",
    }
    with pytest.raises(FileError, match="'left', 'right' could be the bag"):
        read_file("f", labels=put("s.csv", "left,right,label\nT-1,T-2,0\nT-2,T-1,1\n"))


@pytest.mark.parametrize("column", [2, "2"])
@pytest.mark.parametrize("last", ["IDC", "7"])
def test_a_sheet_without_a_header_takes_numbers(put, column, last):
    put("f/s1.npy f/s2.npy")
    sheet = put("s.csv", f"s1.tif,Tumor,{last}\ns2.tif,Normal,None\n")
    with pytest.raises(FileError, match="--label-column 2"):
        read_file("f", labels=sheet)
    assert read_file("f", labels=sheet, label_column=column).y.tolist() == ["Tumor", "Normal"]


@pytest.mark.parametrize(
    "cell", ["f/a.npy;f/b.npy", "a.svs b.svs", "/d/a.svs, /d/b.svs", "['a', 'b']", "a,b", "a|b"]
)
def test_several_files_in_a_cell(put, cell):
    put("f/a.npy f/b.npy f/c,d.npy")
    reading = read_file("f", labels=pd.DataFrame({"scans": [cell, "c,d"], "label": [1, 0]}))
    assert labelled(reading) == {"f/a": 1, "f/b": 1, "f/c,d": 0}
    assert pd.factorize(reading.bags.patients)[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("form", ["{}/1.npy", "f/{}/1.npy", "/old/{}/1.svs", "C:\\{}\\1.pt"])
def test_the_folders_of_a_path_count(put, form):
    put("f/x/1.npy f/y/1.npy")
    labels = {form.format("y"): 1, form.format("x"): 0}
    assert labelled(read_file("f", labels=labels)) == {"y/1": 1, "x/1": 0}
    with pytest.raises(FileError, match=r"'1' could be 'x/1.npy', 'y/1.npy'"):
        read_file("f", labels={"1": 0})


def test_a_path_is_not_swapped_for_another_file(put):
    put("f/x/1.npy f/y/2.npy g/1.npy")
    assert labelled(read_file("f", labels={"g/1.npy": 1})) == {"g/1": 1}
    assert "There is no 'h/1.npy'" in read_file("f", labels={"h/1.npy": 1}).skipped[0]
    with pytest.raises(FileError, match="no file for 1 slide"):
        read_file("f", labels={"y/1.npy": 1})
    with pytest.raises(FileError, match="'slide_id', 'path' could be the bag"):
        read_file("f", labels=put("s.csv", "slide_id,path,label\n1,g/1.npy,0\n"))


def test_two_rows_do_not_silently_share_a_file(put):
    put("f/a.npy f/b.npy")
    with pytest.raises(FileError, match=r"'x/a.svs', 'y/a.svs' in the sheet are both"):
        read_file("f", labels={"x/a.svs": 1, "y/a.svs": 1, "b": 0})
    reading = read_file("f", labels=put("s.csv", "slide,label\na,1\nb,0\na,1\n"))
    assert reading.skipped == ["Several rows name 'a'. Each file is read once."]


@pytest.mark.parametrize(
    "sheets",
    [
        ["PATIENT,msi\nP10,no\nP1,yes\nP3,no\n"],
        ["submitter,msi\nP10,no\nP1,yes\n"],
        ["P10,no\nP1,yes\n"],
        ["PATIENT,msi\nP10,no\nP1,yes\nP3,no\n", "PATIENT,FILENAME\nP1,P1-a\nP1,P1-b\nP10,P10.c\n"],
        ["file,who\nP1-a.svs,P1\nP1-b.svs,P1\nP10.c.svs,P10\n", "barcode,msi\nP10,no\nP1,yes\n"],
        ["case,slide,msi\nP1,P1-a,yes\nP1,P1-b,yes\n", "msi,slide,case\nno,P10.c,P10\n"],
    ],
)
def test_labels_reach_each_slide_of_a_patient(put, sheets):
    put("f/P1-a.npy f/P1-b.npy f/P10.c.npy")
    put("long.csv", "bag,size\nP1-a,1\nP1-b,2\nP10.c,3\n")
    labels = [put(f"{number}.csv", text.replace(".svs", "")) for number, text in enumerate(sheets)]
    for source in ("f", "long.csv"):
        reading = read_file(
            source, labels=labels, label_column="msi" if "msi" in str(sheets) else None
        )
        found = sorted(zip(reading.bags.ids, reading.bags.patients, reading.y, strict=True))
        assert found == [("P1-a", "P1", "yes"), ("P1-b", "P1", "yes"), ("P10.c", "P10", "no")]


def test_linked_sheets_with_gaps_and_clashes(put):
    put("f/a.npy f/b.npy f/c.npy")
    slides = pd.DataFrame({"case": [7, 8, 9], "slide": list("abc")})
    clinical = put("c.csv", "case,label\n8,0\n7,1\n7,1\n")
    with pytest.raises(FileError, match=r"'c' has no label.*--skip-missing"):
        read_file("f", labels=[clinical, slides])
    reading = read_file("f", labels=[clinical, slides], skip_missing=True)
    assert labelled(reading) == {"f/a": 1, "f/b": 0}
    with pytest.raises(FileError, match="'a' has two labels"):
        read_file("f", labels=[put("c.csv", "case,label\n7,0\n7,1\n"), slides])
    with pytest.raises(FileError, match="No ids link"):
        read_file("f", labels=[put("c.csv", "case,label\n1,0\n"), slides])
    put("c.csv", "case,label\n7,0\n8,1\n9,1\n")
    slides.to_csv("s.csv", index=False)
    done = CliRunner().invoke(app, "info f --labels c.csv --labels s.csv")
    assert done.exit_code == 0 and "linked by 'case'" in done.output


def test_one_folder_a_class(put):
    put("f/train/no/a.npy f/train/yes/b.npy f/test/no/c.npy f/test/yes/d.npy")
    with pytest.warns(UserWarning, match="--label-column folder"):
        bags, y = read_bags("f")
    assert dict(zip(bags.ids, y, strict=True)) == {"a": "no", "b": "yes", "c": "no", "d": "yes"}
    put("f/train/no/b.npy")
    with pytest.raises(FileError, match="--label-column folder"):
        read_file("f")
    reading = read_file("f", label_column="folder")
    assert not reading.skipped and len(reading.y) == 5
    assert [path.parent.name for path in reading.bags.paths] == reading.y.tolist()
    put("g/train/a.npy g/train/b.npy g/test/c.npy")
    assert read_file("g").y is None


@pytest.mark.parametrize("options", [{}, {"index": False}, {"index": False, "header": False}])
@pytest.mark.parametrize("columns", [None, list("pqrs")])
def test_one_table_a_bag(put, options, columns):
    put("f/labels.csv f/bags/.keep", "bag,label\n002,1\n001,0\n")
    for name, values in (("001", X + 0.5), ("002", X[:3] / 8)):
        pd.DataFrame(values, columns=columns).to_csv(f"f/bags/{name}.csv", **options)
    reading = read_file("f")
    assert (reading.bags.ids.tolist(), reading.y.tolist()) == (["002", "001"], [1, 0])
    assert_array_equal(reading.bags.instances, np.r_[X[:3] / 8, X + 0.5])


def test_tables_of_bags_are_matched_by_column_name(put):
    put("f/a.csv", "p,q,label\n1,2,yes\n3,4,yes\n")
    put("f/b.csv", "label,q,p\nno,6,5\n")
    reading = read_file("f")
    assert reading.bags.instances.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert reading.y.tolist() == ["yes", "no"]
    put("f/meta.csv", "file,label\na.csv,1\nb.csv,0\n")
    with pytest.raises(FileError, match=r"--labels f/meta\.csv"):
        read_file("f")
    assert read_file("f", labels="f/meta.csv").y.tolist() == [1, 0]
    put("g/train.csv g/test.csv", "bag,label,p\na,1,2\nb,0,3\n")
    with pytest.raises(FileError, match="Give one of the files"):
        read_file("g")


def test_h5_files_do_not_hide_pt_files(put):
    put("pt_files/a.pt pt_files/b.pt pt_files/c.pt", torch.tensor(X))
    put("h5_files/a.h5", {"features": X, "coords": PLACES})
    put("h5_files/b.h5", {"coords": PLACES})
    reading = read_file(".")
    assert [path.name for path in reading.bags.paths] == ["a.h5", "b.pt", "c.pt"]
    assert_array_equal(reading.bags.coords[5:10], PLACES)
    assert reading.y is None


@pytest.mark.parametrize("name", ["f/a.h5", "f/a.pt"])
def test_a_matrix_under_any_key(put, name):
    put(name, {"tile_embeds": X, "xy": PLACES, "whole": X[:1]})
    assert_array_equal(read_bags("f")[0][0], X)
    put(name, {"conch": X, "uni": -X})
    with pytest.raises(FileError, match=r"'conch', 'uni'.*--layer conch"):
        read_file("f")
    assert_array_equal(read_bags("f", layer="uni")[0][0], -X)
    put(name, {"features": X, "uni": -X})
    with pytest.warns(UserWarning, match="--layer uni"):
        assert_array_equal(read_bags("f")[0][0], X)


@pytest.mark.parametrize("folder", ["inst_labels", "slice_labels", "frame_labels"])
def test_torchmil_instance_labels(put, folder):
    put("features/features_UNI/a.npy")
    put(f"{folder}/a.npy", [0, 1, 0, 0, 1])
    assert read_bags(".")[0].instance_labels.tolist() == [0, 1, 0, 0, 1]


def test_slideflow_coordinates(put):
    put("f/a.pt f/b.pt", torch.tensor(X))
    np.savez("f/a.index.npz", PLACES)
    np.save("f/b.index.npy", -PLACES)
    assert_array_equal(read_bags("f")[0].coords, np.r_[PLACES, -PLACES])


@pytest.mark.parametrize(
    ("owner", "name", "values"),
    [
        ("file", "extractor", ("ctranspath", "uni")),
        ("file", "tile_size_um", (256, 128)),
        ("feats", "encoder", ("uni_v1", "conch_v15")),
        ("coords", "target_magnification", (20, 40)),
    ],
)
def test_slides_that_were_made_differently(put, owner, name, values):
    for slide, value in zip(("f/a.h5", "f/b.h5"), values, strict=True):
        put(slide, {"feats": X, "coords": PLACES}, **{owner: {name: value}})
    with pytest.raises(FileError, match="'{}' in 'a.h5'; '{}' in 'b.h5'".format(*values)):
        read_bags("f")


def test_all_damaged_files_are_named_and_can_be_skipped(put):
    put("f/a.npy f/d.npy")
    put("f/b.npy f/c.h5", "cut short")
    labels = {"a": 0, "b": 0, "c": 0, "d": 1}
    with pytest.raises(FileError, match=r"2 files: 'b.npy', 'c.h5'.*--skip-unusable"):
        read_file("f", labels=labels)
    reading = read_file("f", labels=labels, skip_unusable=True)
    assert labelled(reading) == {"f/a": 0, "f/d": 1}
    assert "'b.npy', 'c.h5'" in reading.skipped[0]


def test_damaged_fcs_files_can_be_skipped(put):
    flowio = pytest.importorskip("flowio")
    put("f/a.fcs f/c.fcs", "cut short")
    with open("f/b.fcs", "wb") as file:
        flowio.create_fcs(file, [1, 2, 3, 4], ["CD3", "CD4"])
    labels = {"a.fcs": 0, "b.fcs": 1, "c.fcs": 0}
    with pytest.raises(FileError, match=r"'a.fcs', 'c.fcs'.*--skip-unusable"):
        read_file("f", labels=labels)
    reading = read_file("f", labels=labels, skip_unusable=True)
    assert (reading.y.tolist(), reading.bags[0].tolist()) == ([1], [[1, 2], [3, 4]])


@pytest.mark.parametrize("between", [",", " ", ", "])
def test_sparse_rows_with_commas(put, between):
    reading = read_file(put("rows.txt", f"0,a,1,1:0.5{between}3:2\n1,a,1,2:1\n2,b,0\n"))
    assert reading.bags.instances.tolist() == [[0.5, 0, 2], [0, 1, 0], [0, 0, 0]]
    assert (reading.bags.ids.tolist(), reading.y.tolist()) == (["a", "b"], [1, 0])
    times = read_file(put("times.csv", "bag,label,p,from,to\na,1,2,9:30,9:45\n"))
    assert times.layout.startswith("long table")
