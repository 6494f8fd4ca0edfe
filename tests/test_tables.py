"""Tables as people save them, and the role of each column."""

import bz2
import csv
import io
import lzma
import os
import re
import subprocess
import sys
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sample_files import CSV, FRAME, IDS, OWNERS, SIZES, X, Y, lines, saved, write
from scipy import sparse

from stablemil import read_bags
from stablemil.data.files import FileError, SkippedWarning, read_file
from stablemil.data.files.request import Request
from stablemil.data.files.tables import read_delimited


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: read_file(write(tmp_path, content), **options)


def assert_sample(reading, ids=IDS):
    assert reading.bags.ids.tolist() == ids
    assert reading.bags.sizes.tolist() == SIZES
    assert_array_equal(reading.bags.instances, X)
    assert_array_equal(reading.y, Y)


GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
HEADER, *ROWS = CSV.splitlines()
HABITS = {
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas in quotes": FRAME.to_csv(index=False, decimal=","),
    "pipes": CSV.replace(",", "|"),
    "spaces": CSV.replace(",", "   "),
    "spaces below a title with a comma": "Results, March\n" + CSV.replace(",", " "),
    "dos end mark": CSV + "\x1a",
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CSV.encode("utf-16-le"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CSV.replace("\n", "\r"),
    "separate accents": unicodedata.normalize("NFD", CSV),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Results, March\n\n" + CSV,
    "export details": "Export,,,,\nName,screen 7,,,\nRows,5,,,\n,,,,\n" + CSV,
    "group names": "Bag,Bag,Feature,Feature,Feature\n" + CSV,
    "units": "\n".join([HEADER, ",,mg,mm,s", *ROWS]),
    "comments": "\n".join(["# from 12, 13", HEADER, *ROWS[:2], "# the rest", *ROWS[2:]]),
    "commented header": "# " + CSV,
    "blank rows": "\n".join([HEADER, "", *ROWS[:2], " ", ",,,,", *ROWS[2:], ",,,,", ",,", ""]),
    "trailing columns": CSV.replace("\n", ",,\n"),
    "trailing separators in rows only": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "trailing separator in one row": CSV.replace("42.0", "42.0,"),
    "pandas index": FRAME.to_csv(),
    "pandas index, twice": pd.read_csv(io.StringIO(FRAME.to_csv()), dtype=str).to_csv(),
    "r row names": FRAME.to_csv(index_label=False),
    "letter case": CSV.replace("bag,label", " Bag ID ,CLASS"),
    "quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "quotes after spaces": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "typographic minus": CSV.replace(",-", ",\u2212"),
    "label on the first row only": CSV.replace("001,1,-", "001,,-"),
    "totals": CSV + "Total,,2.875,4.5,157\n",
    "rows apart": FRAME.iloc[[0, 2, 4, 1, 3]].to_csv(index=False),
    "label last": FRAME[["a", "b", "c", "label", "bag"]].to_csv(index=False),
}


@pytest.mark.parametrize("habit", HABITS)
def test_saving_habits_change_nothing(read, habit):
    reading = read(HABITS[habit])
    assert_sample(reading)
    assert reading.bags.feature_names == ("a", "b", "c")


@pytest.mark.parametrize("labels", [("active", "inactive"), ("case", "control"), ("target", "x")])
def test_a_first_row_is_not_a_header_because_of_its_label(read, tmp_path, labels):
    rows = "a,{0},0.5\nb,{1},0.25\nb,{1},2\n".format(*labels)
    assert read("bag,label,f\n" + rows).y.tolist() == list(labels)
    sheet = write(tmp_path, "slide,kind\na,{}\nb,{}\n".format(*labels), "sheet.csv")
    assert read("bag,f\na,1\nb,2\n", labels=sheet).y.tolist() == list(labels)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bag;f;g\na;1.234,5;1\na;1.000;2", [1234.5, 1000]),
        ("bag;f;g\na;1\u00a0234,5;1\na;7;2", [1234.5, 7]),
        ("bag;f;g\na;1.234;0,5\na;987;2", [1234, 987]),
        ("bag;f;g\na;1,234;0,5\na;987;2", [1.234, 987]),
        ('bag,f,g\na,"1,234",0.5\na,987,2', [1234, 987]),
        ('bag,f,g\na,"1,234,567",1\na,1\'000.5,2', [1234567, 1000.5]),
        ("bag,f,g\na,1.234,1\na,+1E3,2", [1.234, 1000]),
        ("bag,f,g\na,TRUE,1\na,FALSE,2", [1, 0]),
    ],
)
def test_numbers_as_people_write_them(read, text, expected):
    assert read(text).bags.instances[:, 0].tolist() == expected


@pytest.mark.parametrize("cell", ["1.234", "1,234"])
def test_an_ambiguous_number_asks_for_the_decimal_mark(read, cell):
    text = f"bag;f\na;{cell}\na;987\n"
    with pytest.raises(FileError, match=r"line 2, column 'f'.*--decimal ,"):
        read(text)
    values = {mark: read(text, decimal=mark).bags.instances[0, 0] for mark in ".,"}
    assert values.pop(cell[1]) == 1.234
    assert list(values.values()) == [1234]


@pytest.mark.parametrize(
    "cell", ["NaN", "-inf", "", "?", "#DIV/0!", "about 3", "3,5,", "10²", "1e999"]
)
def test_a_cell_that_is_no_number_is_located(read, cell):
    text = "title\n\n" + CSV.replace("3.5", f'"{cell}"').replace("\nM", "\n\nM", 1)
    with pytest.raises(FileError, match=r"Bag 'Müller' \(line 8\) has .* in column 'a'"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("3.5,", ""), "Line 5, in bag 'Müller', has 4 cells, but the header has 5"),
        (CSV.replace("3.5", "3,5"), "Line 5, in bag 'Müller', has 6 cells"),
        (CSV.replace("0,3.5", "1,3.5"), "'Müller' has two labels: 0 (line 4) and 1 (line 5)"),
        (CSV.replace("Müller,0,3", ",0,3"), "no bag id at line 5"),
        (CSV.replace("Müller,0", "Müller,NA"), "'Müller' (line 4) has no label"),
        (CSV.replace(",c", ",b"), "Two columns are called 'b'"),
        (CSV.replace("bag,", "thing,").replace("Müller", "2"), "--bag-column thing"),
        ("bag,label,f\na,Tumor,1\nb,tumor,2", "look like one label"),
        ("bag,site,f\na,Bern,1\nb,BERN,2", "look like one site"),
        ("bag,site,f\na,1,1\na,2,2", "has two sites"),
        ("bag,patient,f\na,P1,1\nb,,2", "'b' (line 3) has no patient"),
        ("bag,f\na,5 mg\nb,7 mg", "has '5 mg' in column 'f'"),
        ('bag,f,note\na,1,"oops\nb,2,x\nc,3,y\n', "Line 2 has a quote that is not closed"),
        ("bag,class,target,f\na,0,1,1\nb,1,1,2", "could be the label"),
        ("slide,molecule,f\na,m,1\na,n,2", "could be the bag"),
        ("patient,image,f\np,i,1\np,j,2", "could be the bag"),
        ("bag,patch_x,patch_y,f\na,1,2,1\na,oops,2,2", "'oops' (line 3, column 'patch_x')"),
        ("id,thing,f\n1,m,1\n2,m,2", "'id' differs in every row"),
        ("bag,label,f\na,1,1,2\nb,0,2,4", "Line 2, in bag 'a', has 4 cells"),
        ("bag,label\na,1", "no column of features"),
        (HEADER, "no rows of data"),
        (" \n", "It is empty"),
        (CSV.replace("42", "\0\0"), "Line 2 holds a zero byte"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(FileError, match=f"file.csv: .*{re.escape(message)}"):
        read(text)


@pytest.mark.parametrize(
    "labels",
    [["cancer", "normal"], [True, False], [-1, 1], ["01", "1"], ["None", "mild"], [0.5, 2]],
)
def test_labels_come_back_as_given(read, labels):
    frame = pd.DataFrame({"bag": ["a", "b"], "label": labels, "f": [1, 2]})
    for reading in (read(frame.to_csv(index=False)), read_file(frame)):
        assert reading.y.tolist() == labels
        assert type(reading.y.tolist()[0]) is type(labels[0])


def test_ids_stay_as_written(read):
    ids = ["001", "1", "1.0", "1e5", "NA", "#12", "a,b", 'say "x"', "<b>", "two\nlines"]
    frame = pd.DataFrame({"bag": ids, "f": range(len(ids)), "g": 0.5})
    assert read(frame.to_csv(index=False)).bags.ids.tolist() == ids


@pytest.mark.parametrize(("sep", "other"), [(",", ";"), (";", ","), ("\t", "|"), ("|", ",")])
def test_a_wide_table_may_have_another_separator_in_its_ids(read, sep, other):
    numbers = np.random.default_rng(0).normal(size=(30, 200))
    frame = pd.DataFrame(numbers).add_prefix("f")
    frame.insert(0, "bag", [f"a{other}{row // 2}" for row in range(30)])
    bags = read(frame.to_csv(index=False, sep=sep, decimal=".,"[sep == ";"])).bags
    assert bags.ids[1] == f"a{other}1"
    assert_array_equal(bags.instances, numbers)


def test_a_separator_in_doubt_can_be_stated(read):
    text = "a, left\t0\t2,5\na, left\t0\t1,7\n"
    with pytest.raises(FileError, match="Add a first line with sep="):
        read(text)
    assert read("sep=\t\n" + text).bags.instances.tolist() == [[2.5], [1.7]]


def test_an_empty_bag_is_skipped_only_on_request(read):
    text = CSV.replace("\nM", "\nvoid,1,,,\nM", 1)
    with pytest.raises(FileError, match=r"Bag 'void' \(line 4\) is empty.*--skip-empty"):
        read(text)
    reading = read(text, skip_empty=True)
    assert_sample(reading)
    assert reading.skipped == ["Skipped 1 empty bag: 'void'."]


@pytest.mark.parametrize("frame", [FRAME.drop(columns="label"), FRAME.assign(label=np.nan)])
def test_new_data_has_no_labels(read, frame):
    for reading in (read(frame.to_csv(index=False)), read_file(frame)):
        assert reading.y is None
        assert reading.bags.feature_names == ("a", "b", "c")


def test_details_travel_with_the_bags_and_are_no_features(read):
    details = {"Patient ID": [7, 7, 7, 7, 8], "hospital": [1, 1, 2, 2, 2], "tile": range(5)}
    details |= {"tile_label": [0, 1, 0, 0, 1], "x": [0, 1, 2, 3, 4], "y": [5, 6, 7, 8, 9]}
    frame = FRAME.assign(**details).iloc[[0, 2, 4, 1, 3]]
    reading = read(frame.to_csv(index=False))
    assert_sample(reading)
    bags = reading.bags
    assert (bags.patients.tolist(), bags.sites.tolist()) == (["7", "7", "8"], ["1", "2", "2"])
    assert bags.instance_ids.tolist() == list("01234")
    assert bags.instance_labels.tolist() == details["tile_label"]
    assert bags.coords.T.tolist() == [details["x"], details["y"]]
    assert all(any(repr(name) in note for note in reading.notes) for name in frame)


@pytest.mark.parametrize(
    ("extra", "features"),
    [
        ({"x": X[:, 0], "y": X[:, 1], "z": X[:, 2]}, "abcxyz"),
        ({"y": X[:, 1]}, "abcy"),
        ({"x": X[:, 0], "y": X[:, 1], "coord_x": 1.5, "coord_y": 2.5}, "abcxy"),
        (
            {"center": X[:, 0], "lipid": 1, "activity": X[:, 2]},
            [*"abc", "center", "lipid", "activity"],
        ),
    ],
)
def test_features_with_telling_names_stay_features(extra, features):
    assert read_file(FRAME.assign(**extra)).bags.feature_names == tuple(features)


def test_x_and_y(read):
    assert read("bag,label,x,y\na,1,1,2\na,1,3,4").bags.feature_names == ("x", "y")
    assert read("bag,x1,y\na,0.5,1\na,2,1\nb,1,0").y.tolist() == [1, 0]
    frame = FRAME.assign(x=X[:, 0], y=X[:, 1])
    with pytest.raises(FileError, match="--column x=feature --column y=feature"):
        read_file(frame)
    assert read_file(frame, columns={"x": "feature", "y": "feature"}).bags.n_features == 5
    assert_array_equal(read_file(frame, columns={"x": "x", "y": "y"}).bags.coords, X[:, :2])
    assert_array_equal(read_file(frame.rename(columns={"bag": "slide"})).bags.coords, X[:, :2])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("smiles", "CCO"),
        ("day", "01.02.2024"),
        ("remarks", ""),
        ("scanner_id", [1, 1, 2, 2, 1]),
        ("barcode", ["007", "007", "012", "012", "013"]),
        ("activity", Y[OWNERS] + 5.5),
        ("fold", [0, 0, 1, 1, 2]),
    ],
)
def test_a_column_that_is_left_out_gives_a_warning(tmp_path, name, values):
    path = write(tmp_path, FRAME.assign(**{name: values}).to_csv(index=False))
    with pytest.warns(SkippedWarning, match=name):
        bags, _ = read_bags(path)
    assert_array_equal(bags.instances, X)


def test_word_counts_may_be_called_anything():
    words = [f"w{i}" for i in range(15)]
    words = [*words, "site", "case", "image", "class", "x", "y", *(word + "s" for word in words)]
    counts = pd.DataFrame(np.eye(len(words), dtype=int), columns=words)
    frame = pd.concat([pd.DataFrame({"document": np.arange(len(words)) // 3}), counts], axis=1)
    assert read_file(frame).bags.feature_names == tuple(words)


def test_columns_can_be_named(read):
    text = CSV.replace("bag,label", "thing,smell")
    assert any("--label-column smell" in note for note in read(text).notes)
    assert_sample(read(text, bag_column="Thing", label_column="smell"))
    assert read(CSV, columns={"label": "ignore", "c": "ignore"}).bags.n_features == 2
    with pytest.raises(FileError, match=r"no column 'lable'\. Its columns are 'bag', 'label'"):
        read(CSV, label_column="lable")


def test_instance_labels_give_bag_labels_only_on_request(read):
    text = lines("{name},{mark},{x}")
    assert read("bag,instance_label,a,b,c\n" + text).y is None
    assert_sample(read("bag,label,a,b,c\n" + text, columns={"label": "instance_label"}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["café", "€", "½±", "Ã"])
@pytest.mark.parametrize("rows_before", [0, 60_000])
def test_one_accent_at_the_very_end_is_read_rightly(read, encoding, name, rows_before):
    text = "f,bag\n" + "1,a\n" * rows_before + f"2,{name}"
    assert read(text.encode(encoding)).bags.ids[-1] == name


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["一" * 12, "가" * 12, "Ā" * 12, "切片"])
def test_utf_16_without_a_mark_is_read_in_its_own_byte_order(read, encoding, name):
    text = "bag,f\n" + f"{name},1\n" * 30
    assert read(text.encode(encoding)).bags.ids.tolist() == [name]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_that_looks_like_the_other_byte_order_is_not_misread(read, encoding):
    name = "一\u3000最\u3000开" * 4
    content = ("bag,f\n" + f"{name},1\n" * 30).encode(encoding)
    with pytest.raises(FileError):
        read(content)
    assert read(content, encoding=encoding).bags.ids.tolist() == [name]


def test_another_encoding_can_be_named(read):
    assert read("bag,f\n切片,1".encode("utf-8-sig"), encoding="gbk").bags.ids.tolist() == ["切片"]
    assert read("bag,f\n切片,1".encode("gbk"), encoding="gbk").bags.ids.tolist() == ["切片"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (lines("{y};{bag};{x}", ";").replace(".", ","), {}),
        ("A title\n" + lines("{y},{bag},{x}"), {}),
        (",0,1,2,3,4\n" + lines("{row},{y},{bag},{x}"), {}),
        ("0,1,2,3,4\n" + lines("{y},{bag},{x}"), {}),
        ("bag,label,0,1,2\n" + lines("{bag},{y},{x}"), {}),
        ("bag,label,400.5,401,401.5\n" + lines("{bag},{y},{x}"), {}),
        (lines("{x},{bag},{y}"), {"bag_column": 4, "label_column": "last"}),
        (lines("{y},{bag},9,{x}"), {"layout": "label-first", "columns": {3: "ignore"}}),
    ],
)
def test_numbers_in_or_instead_of_a_header(read, text, options):
    assert_sample(read(text, **options), ids=["1", "2", "3"])


def test_headerless_tables_are_not_guessed_at(read):
    constant = lines("{y},{bag},{x},0")
    assert read(constant).bags.n_features == 4
    unlabelled = read(lines("{name},{x},0.5"))
    assert (unlabelled.y, unlabelled.bags.n_features, unlabelled.bags.feature_names) == (
        None,
        4,
        None,
    )
    for ambiguous in (lines("{name},{x},0"), lines("{bag},{y},{x},{y}")):
        with pytest.raises(FileError, match="--layout label-first"):
            read(ambiguous)
    assert read(lines("{name},{x},0"), layout="unlabelled").bags.n_features == 4
    with pytest.raises(FileError, match="'2' has two labels"):
        read(constant.replace("0,2,3.5", "1,2,3.5") + "1,3,1,1,1,0\n")


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1,a,1,2\n1,a,3,4\n0,b,5,6", [1, 0]),
        ("a,1,2,1\na,3,4,1\nb,5,6,0", [1, 0]),
        ("0,0,0.5\n0,0,0.1\n1,1,0.4", [0, 1]),
        ("1,1,0.5\n0,2,0.1\n1,3,0.4", [1, 0, 1]),
        ("pos,a,0.5\npos,a,0.1\nneg,b,0.4", ["pos", "neg"]),
        ("a,tumor,0.5\na,tumor,0.1\nb,normal,0.4", ["tumor", "normal"]),
    ],
)
def test_the_smallest_headerless_tables(read, text, labels):
    assert read(text).y.tolist() == labels


def test_a_whole_feature_is_not_taken_for_the_bag(read):
    with pytest.raises(FileError, match="'unlabelled'"):
        read("b1,5,1\nb1,1,2\nb2,4,7\nb2,4,9\n")


def test_many_classes_without_a_header(read):
    reading = read("".join(f"{row // 6},{row // 3},{row}.5\n" for row in range(150)))
    assert (len(reading.bags), len(set(reading.y))) == (50, 25)


UNLABELLED = FRAME.drop(columns="label")
SHEET = pd.DataFrame({"bag": IDS, "label": Y})[::-1]


@pytest.mark.parametrize(
    "labels",
    [
        SHEET.to_csv(index=False),
        SHEET.to_csv(index=False, header=False),
        SHEET.to_csv(sep=";", header=["Molecule", "Activity"]).encode("utf-16"),
        pd.concat([SHEET, SHEET]).assign(fold_0="train").to_csv(index=False),
        saved("to_excel", SHEET),
        saved("to_parquet", SHEET),
        SHEET,
        SHEET.set_index("bag")["label"],
        dict(zip(IDS, Y, strict=True)),
    ],
    ids=range(9),
)
def test_labels_in_a_second_file(tmp_path, labels):
    labels = write(tmp_path, labels) if isinstance(labels, str | bytes) else labels
    assert_sample(read_file(UNLABELLED, labels=labels))


def test_labels_that_do_not_match(tmp_path):
    with pytest.raises(FileError, match=r"no row for 1 bag: '001'. There is '1'.*--skip-missing"):
        read_file(UNLABELLED, labels=SHEET.replace("001", "1"))
    reading = read_file(UNLABELLED, labels=SHEET.replace("001", "1"), skip_missing=True)
    assert (reading.bags.ids.tolist(), reading.y.tolist()) == (IDS[1:], [0, 1])
    assert len(reading.skipped) == 2
    with pytest.raises(FileError, match=r"labels.csv: Bag '001' has two labels: 1 \(line 4\)"):
        read_file(
            UNLABELLED, labels=write(tmp_path, SHEET.to_csv(index=False) + "001,0", "labels.csv")
        )
    several = SHEET.rename(columns={"label": "er"}).assign(pr=5)
    with pytest.raises(FileError, match="--label-column er"):
        read_file(UNLABELLED, labels=several)
    assert_sample(read_file(FRAME.assign(label=0), labels=several, label_column="er"))


def test_labels_of_patients():
    frame = UNLABELLED.assign(patient=np.array([7, 8, 7])[OWNERS])
    assert_sample(read_file(frame, labels=pd.DataFrame({"patient": ["8", "7"], "label": [0, 1]})))


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def cells(frame):
    return [list(frame), *frame.to_numpy().tolist()]


def test_workbooks(read, tmp_path):
    shifted = [[None, "Title"], [], *([None, *row] for row in cells(FRAME))]
    assert_sample(read(workbook(notes=[["Read me"], ["version", 2]], data=shifted)))
    twice = workbook(train=cells(FRAME), test=cells(FRAME[:2]))
    with pytest.raises(FileError, match="--sheet train"):
        read(twice)
    assert len(read(twice, sheet="Test").bags) == 1
    both = write(tmp_path, workbook(labels=cells(SHEET), data=cells(UNLABELLED)), "both.xlsx")
    assert_sample(read_file(both, labels=both))
    mixed = workbook(data=[["bag", "f", "g"], [1, 1.125, "0,5"], [1, 2, "1,5"]])
    assert read(mixed).bags.instances.tolist() == [[1.125, 0.5], [2, 1.5]]


def test_data_frames(read):
    assert_sample(read_file(FRAME.set_index(["bag", "label"])))
    assert_sample(read_file(FRAME.astype({"bag": "category", "label": "Int8", "c": "uint8"})))
    assert_sample(read_file(FRAME.astype({"a": "float16", "b": object, "c": str})))
    vectors = FRAME[["bag", "label"]].assign(embedding=list(X.astype(np.float32)))
    for reading in (read_file(vectors), read(saved("to_parquet", vectors))):
        assert_sample(reading)
        assert reading.bags.instances.dtype == np.float32
    with pytest.raises(
        FileError, match=r"data frame: Bag 'Müller' \(row 4\) has NaN in column 'a'"
    ):
        read_file(FRAME.replace(3.5, np.nan))


def test_columns_of_other_types():
    others = {"day": pd.Timestamp(0), "box": [{"a": 1}] * 5, "mixed": ["a", 1, "b", "c", None]}
    reading = read_file(FRAME.assign(**others, a=pd.arrays.SparseArray(X[:, 0])))
    assert_sample(reading)
    assert reading.skipped == ["Left out 3 columns without numbers: 'day', 'box', 'mixed'."]
    for column, message in [(X[:, 0] * 1j, "complex"), ([[1]] * 4 + [[1, 2]], "but 2 in row 5")]:
        with pytest.raises(FileError, match=message):
            read_file(FRAME.assign(a=column))


def test_a_sparse_data_frame_stays_sparse():
    counts = sparse.eye(5, 300).toarray()
    frame = pd.DataFrame(counts).astype(pd.SparseDtype(float, 0)).assign(bag=OWNERS)
    bags = read_file(frame).bags
    assert bags.is_sparse
    assert_array_equal(bags.instances.toarray(), counts)


def test_a_bag_of_200_000_instances(read):
    reading = read("bag,label,f\n" + "a,1,0.5\n" * 200_000 + "b,0,2\n")
    assert reading.bags.sizes.tolist() == [200_000, 1]


def test_reading_imports_neither_torch_nor_scikit_learn(tmp_path):
    np.save(slide := tmp_path / "slide.npy", X)
    code = (
        "import sys, stablemil; [stablemil.read_bags(path) for path in sys.argv[1:]];"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(tmp_path, CSV), slide], check=True)


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_other_compression(read, compress):
    assert_sample(read(compress(CSV.encode())))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_pipe():
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(CSV.encode())
        pipe.close()
        assert_sample(read_file(f"/dev/fd/{reader}"))


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Cannot read .*absent\.csv"):
        read_bags(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    ("sep", "cell"),
    [("\t", "benign, NOS"), ("\t", "a.pt;b.pt"), (";", "T2,N1,M0"), (";", "Müller, Hans")],
)
def test_the_header_decides_between_two_separators(sep, cell):
    text = f"slide{sep}note\n" + "".join(f"E/2021/{n}{sep}{cell}\n" for n in range(48))
    table = read_delimited(text.encode(), Request())
    assert (table.names, table.values(1)[-1]) == (["slide", "note"], cell)
