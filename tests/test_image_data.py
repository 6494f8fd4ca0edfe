import gzip
import os
import struct
import tarfile

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from stablemil.data import (
    MissingDataError,
    benchmarks,
    coloured_bags,
    load_colon_cancer,
    load_colon_tissue,
    load_image_pools,
    witness_bags,
)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("STABLEMIL_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("stablemil.data.folder._download", lambda *_: pytest.fail("a download"))
    return tmp_path / "data"


def write_split(folder, prefix, numbers):
    """Each image is filled with its number, whose last digit is its class."""
    folder.mkdir(parents=True, exist_ok=True)
    images = np.broadcast_to(numbers[:, None, None], (len(numbers), 28, 28))
    for kind, array in {"images-idx3": images, "labels-idx1": numbers % 10}.items():
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        content = gzip.compress(header + array.astype(np.uint8).tobytes())
        (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(content)


def numbers_in(pool):
    numbers = np.rint(255 * pool[0][:, 0, 0, 0]).astype(int)
    assert (numbers % 10 == pool[1]).all()
    return numbers.tolist()


def test_pools_are_cut_from_the_test_split_only_when_there_is_no_other(data):
    write_split(data / "KMNIST/raw", "t10k", np.arange(100))
    pools = load_image_pools("kuzushiji", download=False)
    assert pools.from_test_split
    assert sorted(numbers_in(pools.train) + numbers_in(pools.test)) == list(range(100))
    assert np.bincount(pools.test[1]).tolist() == [2] * 10

    write_split(data / "KMNIST/raw", "train", np.arange(100, 250))
    pools = load_image_pools("kuzushiji", download=False)
    assert not pools.from_test_split
    assert numbers_in(pools.test) + numbers_in(pools.train) == list(range(250))

    (data / "KMNIST/raw/train-images-idx3-ubyte.gz").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="not a whole"):
        load_image_pools("kuzushiji", download=False)
    with pytest.raises(MissingDataError, match="STABLEMIL_DATA"):
        load_image_pools("mnist", download=False)


NUMBERS = np.arange(200)


@pytest.mark.parametrize(("reuse", "n_positive", "uses"), [(False, 5, 1), (True, 30, 6)])
def test_witness_bags_hold_what_was_asked(reuse, n_positive, uses):
    options = {"n_positive": 30, "n_negative": 40, "bag_size": 9, "n_witnesses": 4}
    options |= {"reuse_witnesses": reuse, "random_state": 0}
    sample = witness_bags(NUMBERS[:, None], NUMBERS % 10, 7, **options)
    drawn = sample.bags.instances.reshape(-1, 9).astype(int)
    assert np.bincount(sample.y).tolist() == [40, n_positive]
    assert np.array_equal(drawn.ravel(), sample.bags.instance_ids)
    assert np.array_equal(drawn % 10, sample.instance_classes)
    assert np.array_equal(drawn % 10 == 7, sample.instance_labels)
    assert np.array_equal((drawn % 10 == 7).sum(axis=1), 4 * sample.y)
    assert all(len(set(bag)) == 9 for bag in drawn)
    assert set(np.bincount(drawn.ravel())[7::10]) == {uses}
    assert (drawn % 10 == 7).any(axis=0).sum() > 4, "witnesses keep their places"
    assert np.abs(np.diff(sample.y)).sum() > 1, "bags are sorted by label"
    again = witness_bags(NUMBERS[:, None], NUMBERS % 10, 7, **options)
    assert np.array_equal(again.bags.instances, sample.bags.instances)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "7"}, "has 0 instances"),
        ({"n_witnesses": 31}, "bag_size must be"),
        ({"n_witnesses": 0.1}, "n_witnesses must be"),
        ({"n_negative": -1}, "n_negative must be"),
        ({"bag_size": 181}, "needs 181"),
        ({"classes": NUMBERS[1:]}, "classes has shape"),
    ],
)
def test_impossible_witness_bags_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        witness_bags(NUMBERS[:, None], **{"classes": NUMBERS % 10, "target": 7, **options})


@pytest.mark.parametrize("labels", ["clean", "noisy"])
def test_coloured_test_images_are_new_and_only_their_colour_shifts(labels):
    numbers = np.arange(1, 3001)
    task = coloured_bags(numbers[:, None, None], numbers % 10, labels=labels, random_state=0)
    samples = task.train, task.test, task.unshifted
    train, test, unshifted = (s.bags.instances.sum(axis=1).ravel() for s in samples)
    assert not set(train) & set(test)
    assert np.array_equal(test, unshifted)
    for sample in samples:
        assert np.array_equal(sample.y, np.any(sample.instance_labels, axis=1))
        assert ((sample.bags.instances > 0).sum(axis=1) == 1).all()
    agree = [np.mean((s.bags.instances[:, 0, 0, 0] > 0) == s.bags.instance_labels) for s in samples]
    assert agree[2] == pytest.approx(agree[0], abs=0.05)
    assert agree[1] < 0.35


@pytest.mark.parametrize(
    ("shape", "classes", "labels", "message"),
    [
        ((200, 3, 2, 2), NUMBERS % 10, "clean", "grey images"),
        ((200, 4), NUMBERS % 10, "clean", "grey images"),
        ((200, 2, 2), NUMBERS % 11, "clean", "from 0 to 9"),
        ((200, 2, 2), NUMBERS % 10, "usual", "'clean' or 'noisy'"),
    ],
)
def test_what_cannot_be_coloured_is_refused(shape, classes, labels, message):
    with pytest.raises(ValueError, match=message):
        coloured_bags(np.ones(shape), classes, labels=labels)


def write_tissue(root):
    """Red is a pixel's column, green its row and blue the image. Even images are positive."""
    rows, columns = np.indices((30, 40))
    for n in range(1, 5):
        (folder := root / f"img{n}").mkdir(parents=True)
        pixels = np.dstack([columns, rows, np.full_like(rows, n)]).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"img{n}.bmp")
        marks = {"epithelial": [] if n % 2 else [[35.5, 9.5]], "others": [[40, 30], [0.2, 1.5]]}
        for kind in benchmarks._NUCLEI:
            centres = np.reshape(marks.get(kind, []), (-1, 2))
            savemat(folder / f"img{n}_{kind}.mat", {"detection": centres})
    return root


@pytest.fixture
def unpacked(data, monkeypatch):
    monkeypatch.setattr(benchmarks, "_COLON_IMAGES", 4)
    return write_tissue(data / "colon_cancer/CRCHistoPhenotypes_2016_04_28/Classification")


@pytest.fixture
def packed(data, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "_COLON_IMAGES", 4)
    root = write_tissue(tmp_path / "loose")
    (data / "colon_cancer").mkdir(parents=True)
    paths = [data / "colon_cancer" / name for name in benchmarks._COLON_ARCHIVES]
    for path, numbers in zip(paths, [(2, 1), (3, 4)], strict=True):
        with tarfile.open(path, "w:xz", preset=0) as archive:
            for n in numbers:
                archive.add(root / f"img{n}", f"ColonCancer/img{n}")
    return paths


@pytest.mark.parametrize("layout", ["unpacked", "packed"])
def test_colon_patches_are_centred_on_their_nuclei(layout, request):
    request.getfixturevalue(layout)
    bags, y = load_colon_cancer(4)
    assert (bags.ids.tolist(), y.tolist()) == (["img1", "img2", "img3", "img4"], [0, 1, 0, 1])
    second = bags[[1]]
    assert second.coords.tolist() == [[0.2, 1.5], [35.5, 9.5], [40, 30]]
    assert second.instance_labels.tolist() == [False, True, False]
    centres = np.rint(255 * second.instances[:, :, 13, 13])
    assert centres.tolist() == [[0, 1, 2], [35, 9, 2], [39, 29, 2]]
    assert load_colon_tissue(4)[:, 0, 0, 2].tolist() == [1, 2, 3, 4]


def test_the_colon_cache_is_used_mended_and_not_trusted_for_other_archives(
    packed, tmp_path, monkeypatch
):
    calls, unpack = [], benchmarks._unpack
    monkeypatch.setattr(benchmarks, "_unpack", lambda *given: calls.append(1) or unpack(*given))
    load_colon_cancer(2)
    assert not (tmp_path / "cache").exists()
    first = load_colon_tissue(4)
    assert np.array_equal(load_colon_tissue(4), first)
    assert len(calls) == 2
    (kept,) = (tmp_path / "cache/stablemil").iterdir()
    kept.write_bytes(kept.read_bytes()[:500])
    assert np.array_equal(load_colon_tissue(4), first)
    assert np.array_equal(load_colon_tissue(4), first)
    assert len(calls) == 3
    os.utime(packed[0], (0, 0))
    load_colon_tissue(4)
    assert len(calls) == 4


def test_colon_loads_where_no_cache_can_be_written(packed, tmp_path):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert len(load_colon_tissue(4)) == 4


def test_absent_colon_data_says_where_to_get_it(data):
    with pytest.raises(MissingDataError, match=r"warwick\.ac\.uk.*STABLEMIL_DATA"):
        load_colon_cancer()


def test_a_cut_archive_is_named(packed):
    packed[1].write_bytes(packed[1].read_bytes()[:300])
    with pytest.raises(ValueError, match=r"img051-100\.tar\.xz is not a whole"):
        load_colon_cancer(4)


def test_a_missing_or_damaged_colon_file_is_named(unpacked):
    marks = unpacked / "img3/img3_others.mat"
    savemat(marks, {"detection": np.array([[10.0, 90.0]])})
    with pytest.raises(ValueError, match=r"img3_others\.mat.*outside the image"):
        load_colon_cancer(4)
    marks.write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"img3_others\.mat could not be read"):
        load_colon_cancer(4)
    marks.unlink()
    with pytest.raises(ValueError, match=r"no img3_others\.mat"):
        load_colon_cancer(4)
