"""What is written reads back the same, stays text, and never costs the old file."""

import csv
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from numpy.testing import assert_array_equal
from sample_files import BAGS, IDS, MARKS, X, Y
from scipy import sparse

from stablemil import Bags, read_bags, write_bags
from stablemil.data.files import read_file
from stablemil.data.files.patients import respelled
from stablemil.data.files.rows import tidy
from stablemil.data.files.writing import as_text, atomic, from_text, write_table
from stablemil.data.slides import SlideBags

DETAILS = ("ids", "patients", "sites", "instance_ids", "instance_labels", "coords", "feature_names")
ENDINGS = [".npz", ".parquet", ".csv", ".tsv.gz"]
AWKWARD = ["001", "1", "1.0", "NA", "=1+1", "'=a", "-", "#", "a,b", 'a"b', "a;b", "a\nb", "Total"]
AWKWARD += ["x", "y", "label", "site", "bag", "index", "feature:a", "scanner_id", "0", "é", "a:b:c"]
letters = st.characters(codec="utf-8", exclude_categories=["Cc"])
names = st.sampled_from(AWKWARD) | st.text(letters, min_size=1, max_size=5).filter(
    lambda name: tidy(as_text(name)) == name
)
CLASSES = [(0, 1), (-1, 1), (False, True), ("cancer", "normal", "=odd"), (0.5, 1.5)]


@st.composite
def labelled_bags(draw):
    def each(values, n, **options):
        return draw(st.lists(values, min_size=n, max_size=n, **options))

    def maybe(values):
        return values if draw(st.booleans()) else None

    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    n, width, bits = sum(sizes), draw(st.integers(1, 4)), draw(st.sampled_from([32, 64]))
    numbers = st.floats(allow_nan=False, allow_infinity=False, width=bits)
    matrix = draw(st_numpy.arrays(f"float{bits}", (n, width), elements=numbers))
    bags = Bags.from_sizes(
        sparse.csr_array(matrix) if draw(st.booleans()) else matrix,
        sizes,
        each(names, len(sizes), unique=True),
        patients=maybe(respelled(np.array(each(names, len(sizes)), object))),
        sites=maybe(each(st.sampled_from(["north", "01", "NA"]), len(sizes))),
        instance_ids=maybe(each(names, n)),
        instance_labels=maybe(each(st.integers(0, 1), n)),
        coords=maybe(np.reshape(each(numbers, 2 * n), (n, 2))),
        feature_names=each(names, width, unique=True),
    )
    return bags, maybe(each(st.sampled_from(draw(st.sampled_from(CLASSES))), len(sizes)))


def plain(values):
    return values.tolist() if isinstance(values, np.ndarray) else values


def assert_same(bags, expected):
    assert_array_equal(bags.sizes, expected.sizes)
    assert_array_equal(bags.take(slice(None)), expected.take(slice(None)))
    for name in DETAILS:
        assert plain(getattr(bags, name)) == plain(getattr(expected, name)), name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("written")


@pytest.mark.parametrize("ending", ENDINGS)
@given(labelled=labelled_bags())
def test_round_trip(folder, ending, labelled):
    bags, y = labelled
    write_bags(folder / f"bags{ending}", bags, y)
    reading = read_file(folder / f"bags{ending}")
    assert_same(reading.bags, bags)
    assert repr(plain(reading.y)) == repr(y)
    assert not reading.skipped
    if ending == ".npz":
        assert reading.bags.is_sparse == bags.is_sparse
        assert reading.bags.instances.dtype == bags.instances.dtype


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_last_bag_called_total_is_kept(folder, ending):
    write_bags(folder / f"total{ending}", Bags([[[1.0]], [[2.0]]], ["a", "Total"]))
    assert read_bags(folder / f"total{ending}")[0].ids.tolist() == ["a", "Total"]


def first_release(convert):
    """The bags in tests/saved_bags, which every later release must still read."""
    return Bags(
        [convert(bag) for bag in BAGS],
        IDS,
        patients=[7, "7", 8],
        sites=["north", "south", "north"],
        instance_ids=list("abcde"),
        instance_labels=MARKS,
        coords=np.arange(10).reshape(5, 2),
        feature_names=["x", "y", "mass"],
    )


@pytest.mark.parametrize(("kind", "convert"), [("dense", np.float32), ("sparse", sparse.csr_array)])
def test_files_of_version_1_still_read(kind, convert):
    bags, y = read_bags(Path(__file__).parent / "saved_bags" / f"version_1_{kind}.npz")
    assert_same(bags, first_release(convert))
    assert (y.tolist(), bags.is_sparse) == (["cancer", "normal", "cancer"], kind == "sparse")


@pytest.mark.parametrize("ending", ENDINGS)
def test_slides_are_written_piece_by_piece(tmp_path, ending):
    for name, bag in zip(IDS, BAGS, strict=True):
        np.save(tmp_path / f"{name}.npy", bag.astype(np.float16))
    write_bags(tmp_path / f"all{ending}", SlideBags([tmp_path / f"{name}.npy" for name in IDS]), Y)
    bags, y = read_bags(tmp_path / f"all{ending}")
    assert_array_equal(bags.instances, X)
    assert (bags.ids.tolist(), y.tolist()) == (IDS, Y.tolist())


@pytest.mark.filterwarnings("ignore::stablemil.SkippedWarning")
@pytest.mark.parametrize("ending", ENDINGS)
def test_bags_stay_marked_for_testing(tmp_path, ending):
    write_bags(tmp_path / f"bags{ending}", Bags(BAGS, IDS, is_test=[False, True, False]), Y)
    assert read_bags(tmp_path / f"bags{ending}")[0].is_test.tolist() == [False, True, False]


@pytest.mark.parametrize("bags", [Bags([np.ones((2, 1, 3, 3))] * 2), Bags([X, X], ["a", "a"])])
def test_what_a_table_cannot_hold_is_packed(tmp_path, bags):
    with pytest.raises(ValueError, match=r"write an \.npz"):
        write_bags(tmp_path / "bags.csv", bags)
    assert not list(tmp_path.iterdir())
    write_bags(tmp_path / "bags.npz", bags)
    assert_same(read_bags(tmp_path / "bags.npz")[0], bags)


@pytest.mark.parametrize(
    ("name", "y", "message"),
    [
        ("a.csv", [0, 1], "3 bags, but the labels have shape"),
        ("a.csv", [0, None, 1], "'Müller' has no label"),
        ("a.csv", pd.Series(Y, IDS[::-1]), "in another order"),
        ("a.arff", Y, r"end it in \.npz"),
    ],
)
def test_bad_arguments(tmp_path, name, y, message):
    with pytest.raises(ValueError, match=message):
        write_bags(tmp_path / name, Bags(BAGS, IDS), y)


@given(st.text("'=+-@\t\r\n 1a", max_size=4))
def test_protecting_a_cell_can_be_undone(cell):
    assert from_text(as_text(cell)) == cell


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_stay_text(tmp_path, dtype):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "a\r=1", "-1", "<b>"]
    write_table(pd.DataFrame({"=name": pd.Series(cells, dtype=dtype)}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        written = [cell for (cell,) in csv.reader(file)]
    assert written == [f"'{cell}" for cell in ["=name", *cells[:6]]] + cells[6:]


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_interrupted_write_leaves_the_old_file(tmp_path, ending):
    class Interrupted(Bags):
        def chunks(self, max_numbers=0):
            yield next(super().chunks(3))
            raise KeyboardInterrupt

    write_bags(path := tmp_path / f"bags{ending}", BAGS, Y)
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_bags(path, Interrupted(BAGS), 1 - Y)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_replacing_keeps_links_and_permissions(tmp_path):
    (target := tmp_path / "target").touch(mode=0o600)
    (link := tmp_path / "link").symlink_to(target)
    with atomic(link) as temporary:
        temporary.write_text("new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )
    with pytest.raises(FileNotFoundError, match="there is no folder"), atomic(tmp_path / "a/b"):
        pass
