"""Features that took hours are never lost unasked, give away no path, and outlive their release."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from stablemil import load, read_bags
from stablemil.data.slides import Slide
from stablemil.images import bags_for, embed, embedding, tiling
from stablemil.images.tiling import find_source, read_tiles

pytest.importorskip("timm", reason='needs pip install "stablemil[images]"')

RELEASED = Path(__file__).parent / "saved_features" / "version_1"
CROPPED = RELEASED.with_name("cropped")
BOTH = ["whole", "tiles"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def run(images, features="features", **options):
    return embed(images, features, RELEASED / "encoder", 32, None, progress=False, **options)


def batch(folder, seed=0):
    """An image and a folder of tiles, whose names and sizes do not depend on the seed."""
    Path(folder, "tiles").mkdir(parents=True)
    for number, name in enumerate(["whole.bmp", "tiles/x0_y0.bmp", "tiles/x32_y0.bmp"]):
        colour = np.random.default_rng([seed, number]).integers(170, size=3)
        Image.new("RGB", (32, 32), tuple(colour.tolist())).save(Path(folder, name))
        os.utime(Path(folder, name), (1, 1))  # as some archives unpack them
    return Path(folder)


def contents(folder="features"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def sources(folder="features"):
    found = [find_source(Slide.at(Path(folder, f"{name}.h5"))) for name in BOTH]
    return {path and path.resolve().parent for path in found}


def test_features_of_the_first_release_open_whole():
    bags, _ = read_bags(RELEASED / "features")
    assert (bags.ids.tolist(), bags.sizes.tolist()) == (["tiles", "whole"], [2, 6])
    assert_array_equal(bags.coords[:5], [[0, 0], [32, 0], [0, 0], [32, 0], [64, 0]])
    again = bags_for(bags.recipe, RELEASED / "images", encoder=RELEASED / "encoder", progress=False)
    assert_allclose(again.take(slice(None)), bags.take(slice(None)), atol=1e-5)
    (tile,) = read_tiles(Slide.at(RELEASED / "features" / "whole.h5"), [1], 32)
    assert_array_equal(tile, Image.open(RELEASED / "images" / "tiles" / "x32_y0.bmp"))


def test_a_model_of_cropped_tiles_gets_cropped_tiles_and_refuses_whole_ones():
    model = load(CROPPED / "model.stablemil")
    margins = json.loads((CROPPED / "margins.json").read_text())
    raw = bags_for(model.recipe_, CROPPED / "images", encoder=RELEASED / "encoder", progress=False)
    for bags in (raw, read_bags(CROPPED / "features")[0]):
        assert_allclose(model.decision_function(bags), margins, rtol=1e-3)
    run(CROPPED / "images")
    whole, _ = read_bags("features")
    assert not np.allclose(whole[0], raw[0], atol=1e-4)
    with pytest.raises(ValueError, match="cropped False in place of True"):
        model.predict(whole)
    with pytest.raises(ValueError, match="cropped True in place of False"):
        model.fit(whole, [0, 1, 0, 1]).predict(raw)


def test_a_folder_of_cropped_features_is_finished_as_it_was_begun():
    shutil.copytree(CROPPED, ".", dirs_exist_ok=True)
    Path("features/s3.h5").unlink()
    with pytest.warns(UserWarning, match="without the margin of each tile"):
        assert run("images").kept == ["s0", "s1", "s2"]
    now, before = read_bags("features")[0], read_bags(CROPPED / "features")[0]
    assert now.recipe == before.recipe
    assert_allclose(now[3], before[3], atol=1e-5)


def test_a_recipe_of_flattened_maps_stays_flattened():
    encoder = shutil.copytree(RELEASED / "encoder", "encoder")
    shutil.copyfile(CROPPED / "unpooled" / "config.json", "encoder/config.json")
    before, _ = read_bags(CROPPED / "flattened")
    again = bags_for(before.recipe, CROPPED / "images/s0.png", encoder=encoder, progress=False)
    assert_allclose(again[0], before[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*without the margin")
def test_features_of_the_first_release_are_finished_work_and_lose_their_path_in_a_move():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    before = read_bags("features")[0].take(slice(None))
    assert b"/study/images" in contents()["whole.h5"]
    with pytest.raises(ValueError, match=r"'tiles\.h5' came from another image"):
        run(batch("other"))
    assert run("images").kept == BOTH
    assert run(Path("images").rename("moved")).kept == BOTH
    assert_array_equal(read_bags("features")[0].take(slice(None)), before)
    assert not any(b"/study" in content for content in contents().values())
    assert sources() == {Path("moved").resolve()}


@pytest.mark.skipif(os.name != "posix", reason="needs links")
@pytest.mark.parametrize("overwrite", [False, True])
def test_features_stay_while_their_slides_are_offline(overwrite):
    Path("cohort").mkdir()
    for path in batch("drive").iterdir():
        Path("cohort", path.name).symlink_to(path.resolve())
    run("cohort")
    before = contents()
    Path("drive").rename("unplugged")
    with pytest.warns(UserWarning) as said:
        assert list(run("cohort", overwrite=overwrite).failed) == BOTH
    assert "whole.h5 is kept" in str(said[0].message) and contents() == before
    Path("unplugged").rename("drive")
    assert run("cohort").kept == BOTH


def test_a_second_batch_of_the_same_names_stops_before_any_work():
    run(batch("first"))
    before = contents()
    shutil.rmtree("first")
    shutil.copy(batch("second", seed=1) / "whole.bmp", "second/a_new_one.bmp")
    with pytest.raises(ValueError, match=r"'whole\.h5', 'tiles\.h5'.*--overwrite"):
        run("second")
    assert contents() == before
    assert run("second", overwrite=True).kept == []
    assert sources() == {Path("second").resolve()}


def test_a_damaged_successor_does_not_cost_the_features():
    run(batch("images"))
    before = contents()
    Path("images/whole.bmp").write_text("The copy failed.")
    with pytest.warns(UserWarning, match="Passed over 'whole'.* is kept"):
        run("images", overwrite=True)
    assert contents() == before


def test_other_settings_replace_nothing_even_when_asked():
    run(batch("images"))
    before = contents()
    with pytest.raises(ValueError, match="keep_blank False against True"):
        run("images", keep_blank=True, overwrite=True)
    assert contents() == before


def test_a_copy_is_known_by_its_bytes_and_an_edit_between_the_samples_too(monkeypatch):
    monkeypatch.setattr(tiling, "_SAMPLES", 1)
    monkeypatch.setattr(tiling, "_SAMPLE_BYTES", 8)
    run(batch("images"))
    monkeypatch.setattr(embedding, "_tiling_of", None)
    shutil.copytree("images", "copy", copy_function=shutil.copyfile)
    assert run("copy").kept == BOTH
    Path("copy/whole.bmp").write_bytes(Path("images/whole.bmp").read_bytes()[:-1] + b"\xff")
    with pytest.raises(ValueError, match=r"'whole\.h5' came from another"):
        run("copy")


@pytest.mark.parametrize("features", ["jane/study/features", "scratch/features"])
def test_files_name_no_folder_and_still_lead_to_their_images(features, tmp_path, monkeypatch):
    run(batch(tmp_path / "home/jane/study/scans"), f"home/{features}")
    for content in contents(f"home/{features}").values():
        assert not any(word.encode() in content for word in (tmp_path.name, "jane", "scans"))
    shutil.copytree(f"home/{features}", "alone")
    assert sources("alone") == {tmp_path / "home/jane/study/scans"}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    Path("home").rename("elsewhere")
    assert sources(f"elsewhere/{features}") == {tmp_path / "elsewhere/jane/study/scans"}
    assert sources("alone") == {None}


def test_other_tiles_of_the_same_names_and_sizes_are_not_shown():
    run(batch("images"))
    Image.new("RGB", (32, 32)).save("images/tiles/x0_y0.bmp")
    assert find_source(Slide.at("features/tiles.h5")) is None


def test_a_move_keeps_what_others_added_to_a_file():
    run(batch("images"))
    with h5py.File("features/whole.h5", "r+") as file:
        file["notes/grade"], file.attrs["by"] = 3, "a pathologist"
    run(Path("images").rename("moved"))
    with h5py.File("features/whole.h5") as file:
        assert (file["notes/grade"][()], file.attrs["by"]) == (3, "a pathologist")
        assert file["coords"].attrs["patch_size"] == 32


def test_a_refused_prediction_keeps_the_cached_features():
    recipe = run(batch("images")).recipe | {"read_with": {"pool_patients": True}}
    folder = bags_for(recipe, "images", progress=False).paths[0].parent
    before = contents(folder)
    Path("images/whole.bmp").write_text("")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="skip_unusable"):
        bags_for(recipe, "images", progress=False)
    assert contents(folder) == before
