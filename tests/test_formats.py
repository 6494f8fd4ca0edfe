"""Each format as its publishers write it, and the published files themselves."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import struct

import h5py
import numpy as np
import pytest
import sample_files as sample
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import BAGS, MARKS, OWNERS, SIZES, X, Y, cell_array, lines, matlab, write
from scipy import sparse
from scipy.io import loadmat
from scipy.io.matlab import MatlabObject

from stablemil import read_bags
from stablemil.data.files import FileError, read_file
from stablemil.data.files.classic_formats import read_variables
from stablemil.data.files.rows import objects
from stablemil.data.folder import find_file
from stablemil.data.slides import SlideBags

SAMPLES = sample.samples()


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: read_file(write(tmp_path, content, "file"), **options)


def is_positive(y):
    return y == max(y)


def assert_sample(reading):
    assert reading.bags.sizes.tolist() == SIZES
    assert_array_equal(reading.bags.take(slice(None)), X)
    assert_array_equal(is_positive(reading.y), Y)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_reads_without_options_whatever_its_name(read, name):
    content = SAMPLES[name]
    for packed in (content, gzip.compress(content))[: 2 - name.endswith("gz")]:
        reading = read(packed)
        assert_sample(reading)
        assert not reading.skipped
    marks = reading.bags.instance_labels
    assert (marks is not None) == name.startswith(("spaced", "cells", "compressed"))
    assert marks is None or marks.tolist() == MARKS.tolist()


@pytest.mark.parametrize(
    ("end", "pack"),
    [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)],
)
def test_c45_names_describe_the_columns(tmp_path, end, pack):
    names = "no, yes. | classes\nmolecule: 1, 2,\n 3.\nshape: 0,1,2,3,4.\nring: open, shut.\n"
    write(tmp_path, names + "a: continuous.\nb: ignore.\nc: continuous.\n", "set.names")
    rows = lines("{bag},{row},shut,{x},{y}.").replace("1.\n", "yes.\n").replace("0.\n", "no.\n")
    (path := tmp_path / f"set.data{end}").write_bytes(pack(rows.encode()))
    bags, y = read_bags(path)
    assert y.tolist() == ["yes", "no", "yes"]
    assert bags.feature_names == ("ring=shut", "a", "c")
    assert bags.instance_ids.tolist() == list("01234")


def test_c45_without_names_takes_a_counter_for_instance_ids(read):
    bags = read("".join(f"{row // 3},{row % 3 + 1},0.5,{row // 6}.\n" for row in range(12))).bags
    assert (len(bags), bags.n_features, bags.instance_ids[-1]) == (4, 1, "3")


def test_arff_quotes_escapes_and_weights(read):
    text = r"""@relation x
@attribute 'the id' string
@attribute bag relational
  @attribute "shape\tof it" {'dark red','it\'s',plain}
  @attribute remark string
  @attribute site real
@end bag
@attribute patient_id numeric
@attribute class {'a, b',c} % remark
@data
'50% "of" a,b','\'dark red\',x,1\n\'it\\\'s\',\'y z\',2',7,'a, b',{0.5}
b "plain x 3" 7 c
"""
    reading = read(text)
    assert reading.bags.ids.tolist() == ['50% "of" a,b', "b"]
    assert reading.bags.instances.tolist() == [[1, 0, 0, 1], [0, 1, 0, 2], [0, 0, 1, 3]]
    assert (reading.y.tolist(), reading.bags.patients.tolist()) == (["a, b", "c"], ["7", "7"])
    assert [("weights" in note, "remark" in note) for note in reading.skipped] == [(1, 0), (0, 1)]


def test_arff_with_several_labels_or_none(read):
    several = sample.RELATIONAL.replace("class {0,1}", "bird {0,1}\n@attribute frog {0,1}")
    several = several.replace(",0\n", ",0,0\n").replace(",1\n", ",1,0\n")
    with pytest.raises(FileError, match="--label-column bird"):
        read(several)
    assert_sample(read(several, label_column="bird"))
    assert read(sample.FLAT + lines("{bag},{x},?")).y is None
    unlabelled = read(sample.FLAT.replace("@attribute class {0,1}\n", "") + lines("{bag},{x}"))
    assert (unlabelled.y, unlabelled.bags.n_features) == (None, 3)


def test_a_class_inside_an_arff_bag_is_no_feature(read):
    text = sample.RELATIONAL.replace("c numeric", "label {0,37,38,40,42}")
    bags = read(text).bags
    assert (bags.feature_names, bags.instance_labels.tolist()) == (("a", "b"), X[:, 2].tolist())


def test_an_arff_class_may_stand_before_the_bag(read):
    text = "@attribute id string\n@attribute class {0,1}\n@attribute bag relational\n"
    text += "@attribute f real\n@end bag\n@attribute age real\n@data\na,1,'2',50\nb,0,'3',60\n"
    assert read(text).y.tolist() == [1, 0]


def test_keel_uses_only_its_inputs(read):
    text = sample.KEEL.replace("a, b, c", "a, c") + lines("{bag},{x},{y}")
    assert read(text).bags.feature_names == ("a", "c")


def test_arff_instance_names_are_no_features(read):
    header = sample.FLAT.replace(
        "@attribute a", "@attribute conformation_name {0,1,2,3,4}\n@attribute a"
    )
    assert_sample(read(header + lines("{bag},{row},{x},{y}")))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5,40", "?,40", r"Bag '1' \(line 12, instance 2\) has '\?' in column 'b'"),
        ("0.5,40", "40", "Expected 3 values at line 12, instance 2 of bag '1', not 2"),
        ("'{1 2.5,2 37}'", "''", "Bag '3' is empty"),
        ("'{1 2.5,2 37}'", "?", "Bag '3' is empty"),
        ("2 37", "1000000000000 37", "past the limit"),
        ("\n3,", "\n2,", "Bag '2' is listed again at line 14"),
        ('40"', "40", "quote is not closed at line 12"),
        ("@end bag\n", "", "cannot have '@data'"),
    ],
)
def test_arff_faults(read, old, new, message):
    with pytest.raises(FileError, match=message):
        read(sample.RELATIONAL.replace(old, new))


def test_wide_files_stay_sparse(read):
    attributes = "".join(f"@attribute w{i} {{0,1}}\n" for i in range(500))
    arff = sample.FLAT.replace(sample.ATTRIBUTES, attributes) + "{500 1}\n{0 2,1 1,501 1}\n"
    wide = sparse.csr_array(([1, 1], ([0, 1], [499, 0])))
    files = [
        arff,
        "1:1:0 500:1\n2:2:1 1:1\n",
        matlab({"features": wide, "bag_ids": [1, 2], "labels": [0, 1]}),
    ]
    for reading in map(
        read, [*files, matlab({"data": cell_array([wide[[0]], wide[[1]]], [0, 1])})]
    ):
        assert reading.bags.is_sparse
        assert (reading.bags.instances != wide).nnz == 0
        assert reading.y.tolist() == [0, 1]


def test_svmlight(read):
    assert read("0:a:1 0:5 2:1\n").bags.instances.tolist() == [[5, 0, 1]]
    assert read("0:a:1 1:5\n", n_features=3).bags.instances.tolist() == [[5, 0, 0]]
    marked = lines("{row}:{bag}:{mark} {pairs}")
    assert_sample(read(marked, columns={"label": "instance_label"}))
    faults = {
        marked: "'1' has two labels.*--column label=instance_label",
        "0:a:1 1:5\n1:a:1 2:nan\n": r"Bag 'a' \(line 2\) has NaN in feature 2",
        "0:a:1 1:5 1:6\n": "lists the index 1 twice",
        "0:a:1 1:5 2:1 3\n": "has '3', not index:value",
        "+1 1:5 2:1\n": "not with instance:bag:label",
    }
    for text, message in faults.items():
        with pytest.raises(FileError, match=message):
            read(text)


def as_object(fields):
    record = np.array([[tuple(fields.values())]], [(name, object) for name in fields])
    return MatlabObject(record, "prdataset")


SEVERAL_LISTS = {
    "lablist": cell_array([np.array(["z"]), np.array(["no ", "yes"]), "names"], [0, 2, 2], [0] * 3),
    "nlab": np.column_stack([np.ones(5), Y[OWNERS] + 1]),
}


@pytest.mark.parametrize(
    "variables",
    [
        {"features": X.T, "bag_ids": OWNERS[:, None], "labels": Y.astype(bool)},
        {"set": {"features": X, "bag_ids": objects(list("aabbc")), "labels": Y[OWNERS]}},
        {"a": as_object(sample.PRTOOLS | SEVERAL_LISTS)},
        {"x": sample.PRTOOLS | {"nlab": MARKS + 1}},
        {"x": sample.PRTOOLS | {"ident": np.array([(b,) for b in OWNERS], [("milbag", object)])}},
        {"data": cell_array(BAGS, ["yes", "no", "yes"]).T},
        {"data": cell_array(BAGS, np.split(Y[OWNERS], [2, 4]))},
        {"bags": objects(BAGS), "labels": Y},
    ],
    ids=range(8),
)
def test_matlab_variations(read, variables):
    assert_sample(read(matlab(variables)))


@pytest.mark.parametrize("save", [matlab, sample.matlab_hdf5])
def test_a_bag_of_one_instance_or_one_feature_keeps_its_shape(read, save):
    for bags in ([X[:1], X[1:2], X[2:3]], [X[:3, :1], X[2:, :1], X[1:4, :1]]):
        reading = read(save({"data": cell_array(bags, Y)}))
        assert [bag.tolist() for bag in reading.bags] == [bag.tolist() for bag in bags]


def test_an_empty_cell_of_version_7_3_is_an_empty_bag(read):
    def empty(file):
        node = file["#refs#"].create_dataset("a", data=np.zeros(2, np.uint64))
        node.attrs.update(MATLAB_class=np.bytes_("canonical empty"), MATLAB_empty=np.uint8(1))
        file["data"][0, 1] = node.ref

    with pytest.raises(FileError, match="Bag 2 is empty"):
        read(sample.matlab_hdf5({"data": sample.CELLS}, empty))


def test_matlab_ids_lose_their_padding(read):
    assert read(SAMPLES["prtools.mat"]).bags.ids.tolist() == sample.IDS
    assert read(SAMPLES["prtools73.mat"]).bags.ids.tolist() == sample.IDS


@pytest.mark.parametrize("thirds", [["a.jpg", "bc", "d"], [7, 8, 9], BAGS])
def test_a_third_entry_is_instance_labels_only_by_its_shape(read, thirds):
    reading = read(matlab({"data": cell_array(BAGS, Y, thirds)}))
    assert reading.bags.instance_labels is None
    assert "third entry" in reading.skipped[0]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"data": cell_array([X, X[:, :2], X], Y)}, "Bag 2 has 2 features, but most bags have 3"),
        ({"data": cell_array([X, X[:0], X], Y)}, "Bag 2 is empty"),
        ({"data": cell_array([X, X, X * [1, np.nan, 1]], Y)}, r"Bag 3 \(instance 1\) has NaN"),
        (sample.ANDREWS | {"labels": MARKS}, "Bag 1 has two labels"),
        (sample.ANDREWS | {"bag_ids": 3 - OWNERS, "labels": Y}, "3 labels for 5 instances"),
        ({"weights": X}, "It holds 'weights'"),
    ],
)
def test_matlab_faults(read, variables, message):
    with pytest.raises(FileError, match=message):
        read(matlab(variables))


@settings(max_examples=10)  # each starts a process
@given(
    st_numpy.arrays(
        st.sampled_from(["f8", "f4", "i1", "u2", "i4", "i8", "?"]),
        st_numpy.array_shapes(min_dims=2, max_dims=3, min_side=0, max_side=3),
    ),
    st.text(st.characters(min_codepoint=33, codec="utf-8"), min_size=1),
    st.booleans(),
)
def test_mat_files_read_as_in_scipy(array, text, compress):
    content = matlab({"a": array, "s": {"t": text}}, do_compression=compress)
    ours, theirs = read_variables(content), loadmat(io.BytesIO(content))
    assert_array_equal(ours["a"], theirs["a"])
    assert ours["s"]["t"].tolist() == [text]


def element(kind, content):
    return struct.pack("<2I", kind, len(content)) + content + bytes(-len(content) % 8)


def stored_text(name, kind, content, length, n_rows=1):
    """Rows of characters, stored in a type that `savemat` does not use."""
    head = element(6, struct.pack("<2I", 4, 0)) + element(5, struct.pack("<2i", n_rows, length))
    return element(14, head + element(1, name) + element(kind, content))


def test_matlabs_own_characters_keep_their_accents():
    content = matlab({}) + stored_text(b"a", 4, "Müller切".encode("utf-16-le"), 7)
    assert read_variables(content)["a"].tolist() == ["Müller切"]


@pytest.mark.parametrize("kind", [4, 17], ids=["uint16", "utf16"])
def test_ids_and_labels_may_hold_any_character(read, kind):
    def column(name, rows):
        units = np.array([np.frombuffer(row.encode("utf-16-le"), "<u2") for row in rows])
        return stored_text(name, kind, units.tobytes("F"), units.shape[1], len(rows))

    ids, labels = ["é😀", "𠮷ü"], ["bénin", "mal😀"]
    content = matlab({"features": X[:2]}) + column(b"bag_ids", ids) + column(b"labels", labels)
    reading = read(content)
    assert (reading.bags.ids.tolist(), reading.y.tolist()) == (ids, labels)


def test_a_big_endian_emoji():
    array = struct.pack(">4I4I2H4s2H", 6, 8, 4, 0, 5, 8, 1, 2, 1, 1, b"a", 4, 4)
    array += "😀".encode("utf-16-be")
    content = bytes(124) + b"\1\0MI" + struct.pack(">2I", 14, len(array)) + array
    assert read_variables(content)["a"].tolist() == ["😀"]


def test_savemat_may_put_an_accent_in_a_variables_name():
    assert read_variables(matlab({"données": "é😀"}))["données"].tolist() == ["é😀"]


def test_names_that_cannot_be_decoded_are_refused(read):
    content = matlab({"features": X[:1]}) + stored_text(b"bag_ids", 2, b"M\xfc", 2)
    with pytest.raises(FileError, match="characters in bag_ids cannot be decoded"):
        read(content)


def test_labels_in_a_string_array_are_not_passed_over(read):
    names = b"".join(element(1, name) for name in (b"labels", b"MCOS", b"string"))
    opaque = element(6, struct.pack("<2I", 17, 0)) + names + matlab({"a": 1})[128:]
    with pytest.raises(FileError, match=r"Expected labels .* cellstr"):
        read(matlab({"features": X, "bag_ids": OWNERS}) + element(14, opaque))


def test_logicals_stay_and_complex_numbers_are_not_made_real():
    variables = read_variables(matlab({"s": {"z": 1 + 2j, "x": 3.0}, "flag": True}))
    assert variables["s"] == {"z": None, "x": 3}
    assert variables["flag"].dtype == bool


def test_a_big_endian_mat_file():
    array = struct.pack(">4I4I2H4s2I2d", 6, 8, 6, 0, 5, 8, 1, 2, 1, 1, b"a", 9, 16, 1.5, -2)
    content = bytes(124) + b"\1\0MI" + struct.pack(">2I", 14, len(array)) + array
    assert read_variables(content)["a"].tolist() == [[1.5, -2]]


SHEET = "case_id,slide_id,label\n" + "".join(
    f"p{y},{n},{y}\n" for n, y in zip(sample.IDS, Y, strict=True)
)


def write_slides(folder, suffix=".h5", slides=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, bag in (slides or dict(zip(sample.IDS, BAGS, strict=True))).items():
        if suffix == ".npy":
            np.save(folder / f"{name}.npy", bag)
        else:
            with h5py.File(folder / f"{name}{suffix}", "w") as file:
                file["features"], file["coords"] = bag, np.zeros((len(bag), 2), int)
    return folder


@pytest.mark.parametrize(
    ("features", "beside"),
    [
        (".", "thumbnails"),
        ("h5_files", "pt_files"),
        ("20x_256px_0px_overlap/features_uni_v1", "20x_256px_0px_overlap/patches"),
    ],
)
def test_a_folder_of_slides(tmp_path, features, beside):
    write_slides(tmp_path / features)
    write_slides(tmp_path / beside, ".npy", {"other": X})
    write(tmp_path, "junk", "._001.h5")
    write(tmp_path, SHEET.replace(",", "\t"), "sheet.tsv")
    reading = read_file(tmp_path)
    assert_sample(reading)
    assert isinstance(reading.bags, SlideBags)
    assert (reading.bags.ids.tolist(), reading.bags.patients.tolist()) == (
        sample.IDS,
        ["p1", "p0", "p1"],
    )
    assert reading.bags.coords.shape == (5, 2)


def test_a_compressed_sheet_in_the_folder_is_found(tmp_path):
    write_slides(tmp_path)
    (tmp_path / "sheet.csv.xz").write_bytes(lzma.compress(SHEET.encode()))
    assert_sample(read_file(tmp_path))


def test_torchmil_keeps_labels_in_folders(tmp_path):
    root = tmp_path / "patches_512"
    parts = {"features/features_UNI": BAGS, "labels": Y, "patch_labels": np.split(MARKS, [2, 4])}
    for name, values in parts.items():
        write_slides(root / name, ".npy", dict(zip("abc", values, strict=True)))
    write(tmp_path, "bag_name,split\na,train\nb,train\nc,test\n", "splits.csv")
    reading = read_file(tmp_path)
    assert_sample(reading)
    assert_array_equal(reading.bags.instance_labels, MARKS)
    write_slides(root / "features/features_resnet50", ".npy")
    with pytest.raises(FileError, match="Give one of these folders"):
        read_file(tmp_path)


def test_slides_and_sheet_that_differ(tmp_path):
    folder = write_slides(tmp_path / "slides")
    assert read_bags(folder)[1] is None
    assert read_bags(folder / "001.h5")[0].ids.tolist() == ["001"]
    scans = SHEET.replace("5f3c", "5f3c.svs").replace("001", "C:\\scans\\001.ome.TIFF")
    assert_sample(read_file(folder, labels=write(tmp_path, scans)))

    write_slides(folder, slides={"extra": X, "void": X[:0], "flat": np.zeros(0)})
    sheet = write(tmp_path, SHEET + "p2,void,0\np2,flat,0\np3,lost,1\np4,,\n")
    with pytest.raises(
        FileError, match=r"no file for 1 slide of the sheet: 'lost'.*--skip-missing"
    ):
        read_file(folder, labels=sheet)
    with pytest.raises(FileError, match=r"Bag 'void' is empty, like 'flat'.*--skip-empty"):
        read_file(folder, labels=sheet, skip_missing=True)
    reading = read_file(folder, labels=sheet, skip_missing=True, skip_empty=True)
    assert_sample(reading)
    assert [note.split(": ")[1] for note in reading.skipped] == [
        "'lost'.",
        "'extra.h5'.",
        "'void', 'flat'.",
    ]

    write_slides(folder, slides={"001": X[:, :2]})
    with pytest.raises(FileError, match="Bag '001' has 2 features"):
        read_file(folder, labels=write(tmp_path, SHEET))


def test_pt_slides_are_read_but_never_run(tmp_path):
    torch = pytest.importorskip("torch")
    folder, trace = tmp_path / "pt_files", tmp_path / "trace"
    folder.mkdir()
    for name, bag in zip(sample.IDS, [torch.tensor(BAGS[0]), *BAGS[1:]], strict=True):
        torch.save(bag, folder / f"{name}.pt")
    assert_sample(read_file(tmp_path, labels=write(tmp_path, SHEET)))

    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(trace),)

    torch.save(Runs(), folder / "001.pt")
    for path in (folder, write(tmp_path, pickle.dumps(Runs()), "bags.pkl")):
        with pytest.raises(FileError, match="could run code"):
            read_file(path)
    assert not trace.exists()


def published(name):
    return read_bags(find_file(name, source="its publisher", download=False))


CLASSIC = {  # bags, positive bags, instances, features; copies besides that of PRTools
    "musk1": (92, 47, 476, 166, "uci/clean1.data", "csv/musk1.csv.gz", "weka/musk1.arff"),
    "musk2": (102, 39, 6598, 166, "csv/musk2.csv.gz"),
    "elephant": (200, 100, 1391, 230, "andrews/elephant_100x100_matlab.mat", "csv/elephant.csv.gz"),
    "fox": (200, 100, 1320, 230, "andrews/fox_100x100_matlab.mat"),
    "tiger": (200, 100, 1220, 230, "andrews/tiger_100x100_matlab.mat"),
}
NEWSGROUPS = {
    "alt.atheism": 5443, "comp.graphics": 3094, "comp.os.ms-windows.misc": 5175,
    "comp.sys.ibm.pc.hardware": 4827, "comp.sys.mac.hardware": 4473, "comp.windows.x": 3110,
    "misc.forsale": 5306, "rec.autos": 3458, "rec.motorcycles": 4730, "rec.sport.baseball": 3358,
    "rec.sport.hockey": 1982, "sci.crypt": 4284, "sci.electronics": 3192, "sci.med": 3045,
    "sci.space": 3655, "soc.religion.christian": 4677, "talk.politics.guns": 3558,
    "talk.politics.mideast": 3376, "talk.politics.misc": 4788, "talk.religion.misc": 4606,
}  # fmt: skip


def counts(bags, y):
    return len(bags), is_positive(y).sum(), bags.n_instances, bags.n_features


def assert_copies(first, second):
    assert_array_equal(first[0].sizes, second[0].sizes)
    assert_array_equal(first[0].instances, second[0].instances)
    assert_array_equal(is_positive(first[1]), is_positive(second[1]))


@pytest.mark.parametrize("name", CLASSIC)
def test_copies_of_a_classic_set_agree(real_data, name):
    reference = published(f"classic/prtools/{name}.mat")
    assert counts(*reference) == CLASSIC[name][:4]
    for copy in CLASSIC[name][4:]:
        assert_copies(other := published(f"classic/{copy}"), reference)
        assert other[0].instance_labels is None


def test_andrews_musk_is_the_standardised_musk(real_data):
    raw, _ = published("classic/prtools/musk1.mat")
    scaled, y = published("classic/andrews/musk1norm_matlab.mat")
    assert counts(scaled, y) == CLASSIC["musk1"][:4]
    centred = raw.instances - raw.instances.mean(axis=0)
    assert_allclose(scaled.instances, centred / centred.std(axis=0), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("name", NEWSGROUPS)
def test_newsgroups(real_data, name):
    assert counts(*published(f"newsgroups/mil_csv/{name}.csv.gz")) == (
        100,
        50,
        NEWSGROUPS[name],
        200,
    )


@pytest.mark.parametrize(
    ("name", "file", "positives"),
    [("alt.atheism", "alt.atheism.mat", 73), ("rec.sport.hockey", "rec_sport_hockey.txt.gz", 67)],
)
def test_newsgroups_with_instance_labels(real_data, name, file, positives):
    labelled = published(f"newsgroups/mil_instance_labels/{file}")
    assert_copies(labelled, published(f"newsgroups/mil_csv/{name}.csv.gz"))
    assert labelled[0].instance_labels.sum() == positives
