"""Damaged files give the right values or our error, and oversized ones are refused unread."""

import gzip
import io
import json
import re
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sample_files as sample
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_files import BAGS, OWNERS, X, Y, matlab, matlab_hdf5, write
from scipy import sparse

from stablemil import Bags, read_bags, write_bags
from stablemil.data.files import FileError, read_file

SAMPLES = sample.samples()
SPLICES = [b"", b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 4, b"9" * 30, b"nan", b"e999"]
SPLICES += [bytes([byte]) for byte in b",;:\n\t \"'{}?#%\\.-"]
damages = st.lists(
    st.tuples(
        st.integers(0, 2**32).map(lambda seed: np.random.default_rng(seed).random()),
        st.sampled_from([0, 1, 1, 4, 12, 10**9]),
        st.sampled_from(SPLICES) | st.binary(min_size=1, max_size=1),
    ),
    min_size=1,
    max_size=3,
)


def damage(content, cuts):
    for share, length, splice in cuts:
        at = int(share * len(content))
        content = content[:at] + splice + content[at + length :]
    return content


def rezipped(content, changes):
    with zipfile.ZipFile(io.BytesIO(content)) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name, member in members.items():
            new.writestr(name, changes.get(name, bytes)(member))
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.fixture(scope="module")
def packed(folder):
    write_bags(folder / "dense.npz", BAGS, Y)
    write_bags(folder / "sparse.npz", [sparse.csr_array(bag) for bag in BAGS], Y)
    return {kind: (folder / f"{kind}.npz").read_bytes() for kind in ("dense", "sparse")}


def read_or_refuse(path, **options):
    """The reading, or None after our error. Any other error fails the test."""
    try:
        return read_file(path, **options)
    except FileError as error:
        assert re.search(r"(file\.csv|The data frame): \S+ \S+", str(error))


def rows_of(reading):
    """Each instance's bag, label and features, comparable between formats."""
    bags = reading.bags
    y = [None] * len(bags) if reading.y is None else reading.y.tolist()
    labels = [None if label is None else label in (1, "+1", "positive") for label in y]
    rows = zip(bags.owners.tolist(), bags.take(slice(None)).tolist(), strict=True)
    return [(bag, labels[bag], row) for bag, row in rows]


ROWS = [(bag, Y[bag] == 1, row) for bag, row in zip(OWNERS.tolist(), X.tolist(), strict=True)]
TEXTS = [name for name in SAMPLES if not name.endswith((".gz", ".parquet", ".xlsx", ".mat"))]


def assert_right_or_refused(folder, content):
    reading = read_or_refuse(write(folder, content))
    assert reading is None or rows_of(reading) == ROWS, content


@pytest.mark.parametrize("name", ["dense", "sparse", "long.csv.gz", "long.xlsx"])
@settings(max_examples=100)
@given(cuts=damages)
def test_a_file_with_a_checksum_is_right_or_refused(folder, packed, name, cuts):
    assert_right_or_refused(folder, damage((SAMPLES | packed)[name], cuts))


@settings(max_examples=10)  # each starts a process
@given(cuts=damages)
def test_a_compressed_mat_file_is_right_or_refused(folder, cuts):
    assert_right_or_refused(folder, damage(SAMPLES["compressed.mat"], cuts))


def test_a_changed_number_in_our_parquet_file_is_refused(folder):
    write_bags(folder / "bags.parquet", [np.random.default_rng(0).random((50, 1))])
    content = (folder / "bags.parquet").read_bytes()
    number = read_bags(folder / "bags.parquet")[0].instances[20].tobytes()
    with pytest.raises(FileError, match="damaged"):
        read_bags(write(folder, content.replace(number, number[::-1])))


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "garbled", ["{}x", "{}.1.", "{}\0", '"{}', "{}\n1", "{0} {0},{0}", "?", ""]
)
def test_a_garbled_number_is_never_read_as_another(folder, name, garbled):
    for number in ("-2.25", "0.125", "3.5", "2.5"):
        damaged = SAMPLES[name].replace(number.encode(), garbled.format(number).encode())
        assert damaged != SAMPLES[name]
        assert_right_or_refused(folder, damaged)


@pytest.mark.parametrize("name", TEXTS)
def test_text_that_is_cut_short_keeps_its_whole_rows(folder, name):
    content = SAMPLES[name]
    for end in range(content.index(b"3.5"), len(content)):
        if reading := read_or_refuse(write(folder, content[:end])):
            whole = rows_of(reading)[:-1]  # nothing shows that the last number was longer
            assert len(whole) >= 2 and whole == ROWS[: len(whole)], content[:end]


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in TEXTS])
def test_a_binary_file_that_is_cut_short_is_refused(folder, name):
    with pytest.raises(FileError, match="damaged or cut short"):
        read_bags(write(folder, SAMPLES[name][:-9]))


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "compressed.mat"])
def test_random_damage_raises_no_other_error(folder, name):
    """Without a checksum, damage can make another valid file, so no values are expected."""

    @settings(max_examples=8 if name.endswith(".mat") else 25)
    @given(cuts=damages)
    def check(cuts):
        reading = read_or_refuse(write(folder, damage(SAMPLES[name], cuts)))
        assert reading is None or np.isfinite(reading.bags.take(slice(None))).all()

    check()


@given(cuts=damages)
def test_a_damaged_sheet_leaves_the_features_alone(folder, cuts):
    sheet = sample.FRAME[["bag", "label"]].to_csv(index=False).encode()
    reading = read_or_refuse(sample.FRAME, labels=write(folder, damage(sheet, cuts)))
    assert reading is None or np.array_equal(reading.bags.instances, X)


@given(cuts=damages, member=st.sampled_from(["bags.json", "indices.npy", "indptr.npy", "y.npy"]))
def test_damage_inside_an_archive_raises_no_other_error(folder, packed, cuts, member):
    changes = dict.fromkeys([member, "xl/worksheets/sheet1.xml"], lambda old: damage(old, cuts))
    for content in (packed["sparse"], SAMPLES["long.xlsx"]):
        reading = read_or_refuse(write(folder, rezipped(content, changes)))
        assert reading is None or np.isfinite(reading.bags.take(slice(None))).all()


def test_a_damaged_parquet_footer_does_not_end_the_process(folder):
    optional, unknown = b"%\x02\x18\x01c", b"%\n\x18\x01c"  # how the schema says column c repeats
    assert optional in SAMPLES["long.parquet"]
    assert_right_or_refused(folder, SAMPLES["long.parquet"].replace(optional, unknown))


@pytest.mark.parametrize("kind", [0, 8, 200])
def test_an_unknown_type_in_a_mat_file_does_not_end_the_process(folder, kind):
    content = bytearray(matlab({"data": X}))
    content[176] = kind
    with pytest.raises(FileError, match=r"unknown\.mat: It is damaged"):
        read_bags(write(folder, bytes(content), "unknown.mat"))


def test_a_newer_packed_file_is_refused(folder, packed):
    newer = {"bags.json": lambda old: old.replace(b'"version": 1', b'"version": 4')}
    with pytest.raises(FileError, match=r"version 4 .* Upgrade"):
        read_bags(write(folder, rezipped(packed["dense"], newer)))


def test_a_packed_file_holds_no_pickle(folder, packed):
    np.save(pickled := io.BytesIO(), np.array([{}, {}, {}]))
    content = rezipped(packed["dense"], {"y.npy": lambda old: pickled.getvalue()})
    with pytest.raises(FileError, match="y is not the array it claims"):
        read_bags(write(folder, content))
    with pytest.raises(ValueError, match="Only strings and numbers"):
        write_bags(folder / "objects.npz", Bags(BAGS, sites=[{}, {}, {}]))


def test_a_mat_file_cannot_point_to_other_files(folder):
    other = write(folder, X.tobytes(), "other")

    def link(file):
        del file["features"]
        file.create_dataset("features", (3, 5), float, external=[(str(other), 0, X.nbytes)])

    with pytest.raises(FileError, match="another file"):
        read_bags(write(folder, matlab_hdf5(sample.ANDREWS, link)))


def reshaped(variable, rows, columns):
    """A MAT-file whose only variable claims this shape."""
    content = matlab({"data": variable})
    return content[:160] + struct.pack("<2i", rows, columns) + content[168:]


def oversized(packed):
    def vast(file):
        file.create_dataset("vast", (10**6, 10**6), float, chunks=(10, 10))

    def circular(file):
        loop = file.create_dataset("loop", (1, 1), h5py.ref_dtype)
        loop[0, 0], loop.attrs["MATLAB_class"] = loop.ref, np.bytes_("cell")

    def sheet(rows):
        change = {
            "xl/worksheets/sheet1.xml": lambda old: old.replace(
                b"</sheetData>", rows + b"</sheetData>"
            )
        }
        return rezipped(SAMPLES["long.xlsx"], change)

    def parquet(column):
        pq.write_table(pa.table({"bag": column}), file := io.BytesIO(), store_schema=False)
        return file.getvalue()

    def wide(old):
        return json.dumps(json.loads(old) | {"shape": [5, 10**12]}).encode()

    inflates = zlib.compress(struct.pack("<2I", 14, 2**32 - 8) + bytes(10**6))
    repeated = pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), ["x" * 10**5])
    return {
        "index.svm": b"0:a:1 1000000000000:1\n",
        "index.arff": (sample.FLAT + "{1000000000000 1}\n").encode(),
        "columns.csv": b"bag" + b",1" * 10**6,
        "bomb.csv.gz": gzip.compress(b"a,1,0\n" * 10**6) * 1000,
        "bomb.xlsx": sheet(b" " * 10**8),
        "columns.xlsx": sheet(
            b"".join(b'<row r="%d"><c r="XFD%d"/></row>' % (r, r) for r in range(7, 1999))
        ),
        "rows.xlsx": sheet(b'<row r="1000000000000"/>'),
        "cells.mat": reshaped(sample.CELLS, 2**31 - 1, 3),
        "sparse.mat": reshaped(sparse.csc_array(X), 2**31 - 1, 3),
        "bomb.mat": matlab({})[:128] + struct.pack("<2I", 15, len(inflates)) + inflates,
        "vast73.mat": matlab_hdf5({}, vast),
        "circular73.mat": matlab_hdf5({}, circular),
        "rows.parquet": parquet(pa.nulls(2 * 10**7)),
        "text.parquet": parquet(repeated),
        "wide.npz": rezipped(packed["sparse"], {"bags.json": wide}),
    }


UNDER_A_CAP = """
import resource, sys
from stablemil import read_bags
import h5py, openpyxl, pyarrow.parquet
pages = int(open("/proc/self/statm").read().split()[5])
resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        read_bags(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_oversized_files_are_refused_within_256_mib(folder, packed):
    paths = [write(folder, content, name) for name, content in oversized(packed).items()]
    with (folder / "long.csv").open("wb") as file:
        file.truncate(9 * 2**30)  # a hole, which takes no space
    paths.append(folder / "long.csv")
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True
    )
    paths[-1].unlink()
    assert done.returncode == 0, done.stderr
    for path, message in zip(paths, done.stdout.splitlines(), strict=True):
        assert "limit" in message.removeprefix(str(path)), message
