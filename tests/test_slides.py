"""Slides on disk give the numbers that were written, or an error that names the slide."""

import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from stablemil import Bags
from stablemil.data import slides as module
from stablemil.data.slides import Slide, SlideBags

VALUES = np.random.default_rng(0).integers(-100, 100, size=(50, 6)) / 4  # exact in bfloat16
PLACES = np.arange(100).reshape(50, 2)


def write_h5(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def write_as_clam(path, x):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=x, chunks=(1, *x.shape[1:]), compression="gzip")


def write_after_a_header(path, x):
    with h5py.File(path, "w", userblock_size=1024) as file:
        file["features"] = x


WRITERS = {
    "header.h5": write_after_a_header,
    "plain.h5": lambda path, x: write_h5(path, features=x),
    "chunked.h5": write_as_clam,
    "swapped.h5": lambda path, x: write_h5(path, features=x.astype(x.dtype.newbyteorder())),
    "plain.npy": np.save,
    "columns.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "tensor.pt": lambda path, x: torch.save(torch.tensor(x, requires_grad=True), path),
    "array.pt": lambda path, x: torch.save(x, path),
    "dict.pt": lambda path, x: torch.save({"features": torch.tensor(x), "name": "a"}, path),
    "bfloat.pt": lambda path, x: torch.save(torch.tensor(x).bfloat16(), path),
    "legacy.pt": lambda path, x: torch.save(
        torch.tensor(x), path, _use_new_zipfile_serialization=False
    ),
}
every_format = pytest.mark.parametrize("name", WRITERS)


def written(folder, name, x):
    WRITERS[name](folder / name, x)
    return folder / name


@every_format
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_format_and_shape_reads_back(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(module, "_REOPEN_AFTER", 100)
    rows = [99, 3, 3, 50, -1, 48]
    for shape in [(50, 6), (1, 50, 6), (50, 1, 6), (50, 6, 1, 1)]:
        path = written(tmp_path, name, VALUES.astype(dtype).reshape(shape))
        slides, both = SlideBags([path, path]), np.r_[VALUES, VALUES]
        assert Slide.at(path).shape == (50, 6)
        assert_array_equal(slides[1], VALUES)
        assert_array_equal(slides.take(rows), both[rows])
        chunks = list(slides.chunks(45))
        assert_array_equal(np.concatenate([chunk for _, chunk in chunks]), both)
        assert all(chunk.size <= 45 and (chunk == both[at]).all() for at, chunk in chunks)
        assert all(chunk.flags.writeable for _, chunk in chunks)


def test_no_digits_are_lost(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[2**24 + 1]], np.int32))
    np.save(tmp_path / "b.npy", np.array([[0.5]], np.float16))
    assert SlideBags(sorted(tmp_path.iterdir())).take([0, 1]).tolist() == [[2**24 + 1], [0.5]]
    assert SlideBags([tmp_path / "b.npy"])[0].dtype == np.float32


def test_rows_out_of_range_are_refused(tmp_path):
    slides = SlideBags([written(tmp_path, "plain.npy", VALUES)])
    assert slides.take([]).shape == (0, 6)
    for rows in ([50], [-51], [0.5]):
        with pytest.raises(IndexError):
            slides.take(rows)


@pytest.mark.parametrize("name", ["plain.h5", "plain.npy", "tensor.pt", "array.pt"])
@pytest.mark.parametrize("shape", [(0, 6), (0,)])
def test_empty_slides_are_named(tmp_path, name, shape):
    full = written(tmp_path, "chunked.h5", VALUES)
    empty = written(tmp_path, name, np.zeros(shape, np.float32))
    assert Slide.at(empty).shape[0] == 0
    with pytest.raises(ValueError, match="Bag 'glass' is empty"):
        SlideBags([empty, full], ids=["glass", "tissue"])


def test_the_slide_of_another_width_is_named(tmp_path):
    odd = written(tmp_path, "plain.npy", VALUES[:, :4])
    usual = written(tmp_path, "dict.pt", VALUES)
    with pytest.raises(ValueError, match="Bag 'plain' has 4 features, but bag 'dict' has 6"):
        SlideBags([odd, usual, usual])


@every_format
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_value_is_located_when_read(tmp_path, name, value, word):
    x = VALUES.astype(np.float16)
    x[41, 2] = value
    slides = SlideBags([written(tmp_path, name, x)], ids=["007"])
    for read in (lambda: list(slides.chunks(60)), lambda: slides.take([2, 41])):
        with pytest.raises(ValueError, match=f"Bag '007' holds {word} at instance 41, feature 2"):
            read()


def test_subsets_and_pickles_read_nothing(tmp_path):
    paths = [write_h5(tmp_path / f"{n}.h5", features=VALUES[:n]) for n in (2, 3, 4)]
    slides = SlideBags(paths, patients=list("aab"), sites=[1, 2, 3], instance_labels=np.arange(9))
    assert_array_equal(Bags(slides[::-1]).instance_labels, [5, 6, 7, 8, 2, 3, 4, 0, 1])
    for path in paths:
        path.unlink()
    subset = pickle.loads(pickle.dumps(slides[[2, 0]]))
    assert subset.ids.tolist() == ["4", "2"] and subset.sizes.tolist() == [4, 2]
    assert subset.patients.tolist() == ["b", "a"] and subset.sites.tolist() == [3, 1]
    with pytest.raises(ValueError, match=r"There is no file .*4\.h5"):
        subset[0]


def test_a_change_during_a_pass_is_noticed(tmp_path):
    path = written(tmp_path, "plain.npy", VALUES)
    chunks = SlideBags([path]).chunks(60)
    next(chunks)
    os.utime(path, ns=(0, 0))
    with pytest.raises(ValueError, match="has changed since it was opened"):
        list(chunks)


@every_format
def test_a_cut_file_is_refused(tmp_path, name):
    path = written(tmp_path, name, VALUES)
    whole = path.read_bytes()
    for length in (0, 20, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=name):
            SlideBags([path])[0]


def test_no_code_in_a_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    boxed, allowed = np.array([[Trap()]]), torch.serialization.get_safe_globals()
    for held in (Trap(), {"features": torch.ones(2, 2), "extra": Trap()}, boxed):
        torch.save(held, tmp_path / "a.pt")
        with pytest.raises(ValueError, match=r"a\.pt .* could run code"):
            Slide.at(tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", boxed)
    with pytest.raises(ValueError, match=r"a\.npy"):
        Slide.at(tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"coords": PLACES}, r"has no 'features'. It holds \['coords'\]"),
        ({"features": VALUES[0]}, r"has shape \(6,\)"),
        ({"features": VALUES.reshape(2, 25, 6)}, r"has shape \(2, 25, 6\)"),
        ({"features": VALUES.astype("S4")}, "not an array of real numbers"),
        ({"features": h5py.ExternalLink("other.h5", "features")}, "is a link"),
    ],
)
def test_other_contents_are_refused(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        Slide.at(write_h5(tmp_path / "a.h5", **arrays))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**12, 6), "limit"), ((6, 10**9), "limit"), ((50, 6), "not written to the end")],
)
def test_declared_shapes_are_not_believed(tmp_path, shape, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", shape, "f4", chunks=(1, 6))[0, :6] = 1
    with pytest.raises(ValueError, match=message):
        Slide.at(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("features", "coords"),
    [
        ("pt_files/a.b.pt", "h5_files/a.b.h5"),
        ("features_uni/a.b.pt", "patches/a.b_patches.h5"),
        ("features/a.b.npy", "coords/a.b.npy"),
        ("features/features_uni/a.b.npy", "coords/a.b.npy"),
    ],
)
def test_coordinates_are_found_beside_the_features(tmp_path, features, coords):
    features, coords = tmp_path / features, tmp_path / coords
    features.parent.mkdir(parents=True)
    coords.parent.mkdir()
    WRITERS["array.pt" if features.suffix == ".pt" else "plain.npy"](features, VALUES)
    write = np.save if coords.suffix == ".npy" else lambda path, xy: write_h5(path, coords=xy)
    slides = SlideBags([features])
    assert slides.coords is None
    write(coords, PLACES)
    assert_array_equal(slides.coords, PLACES)
    write(coords, PLACES[1:])
    with pytest.warns(UserWarning, match=r"shape \(49, 2\), but the slide has 50"):
        assert slides.coords is None


def test_a_slide_without_coordinates_gets_nan(tmp_path):
    placed = write_h5(tmp_path / "a.h5", features=VALUES[None], coords=PLACES[None])
    coords = SlideBags([written(tmp_path, "plain.npy", VALUES), placed]).coords
    assert np.isnan(coords[:50]).all() and (coords[50:] == PLACES).all()


def test_torch_is_not_imported_for_other_formats(tmp_path):
    paths = [str(written(tmp_path, name, VALUES)) for name in ("plain.h5", "plain.npy")]
    code = (
        "import sys; from stablemil.data.slides import SlideBags;"
        f"list(SlideBags({paths}).chunks()); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
