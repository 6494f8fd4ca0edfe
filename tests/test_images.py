"""Images as people have them become features, and the evidence leads back to their pixels."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from test_report import HOSTILE, Page, cohort, fitted
from typer.testing import CliRunner

from stablemil import Bags, StableMIL, load, read_bags, read_for
from stablemil.cli import app
from stablemil.data.slides import SlideBags, pool_patients
from stablemil.evaluation import cross_val_explain, pictures, write_report
from stablemil.images import bags_for, embed, embedding, holds_images, reading, write_geojson
from stablemil.images.encoders import DEFAULT_ENCODER, load_encoder, write_toy_encoder
from stablemil.images.tiling import tile_image

for _package in ("timm", "openslide"):
    pytest.importorskip(_package, reason='needs pip install "stablemil[images]"')
tifffile = pytest.importorskip("tifffile")

QUICK = {"n_starts": 3, "n_landmarks": 40, "pos_label": "tumour", "random_state": 0}
PINK, PURPLE, GREEN = (225, 150, 190), (70, 20, 120), (40, 150, 60)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    import huggingface_hub.constants  # noqa: F401  it fixes its own cache's place when imported

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy_encoder(tmp_path_factory.mktemp("encoder") / "toy")


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def run(images, toy):
    def call(**options):
        usual = {"folder": images, "encoder": toy, "tile": 32, "mpp": None, "progress": False}
        return embed(output=images.parent / "features", **usual | options)

    return call


def noise(seed=0, shape=(64, 96, 3)):
    return np.random.default_rng(seed).integers(170, size=shape, dtype=np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def save_slide(path, pixels, mpp, **options):
    scale = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, **{"tile": (32, 32), **scale, **options})


def stored(path, key="features"):
    with h5py.File(path) as file:
        return file[key][:]


def test_the_same_picture_gives_the_same_features_in_every_format(images, run):
    grey = noise(shape=(64, 96))
    rgb = np.dstack([grey] * 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    save(images / "rgb.png", rgb)
    save(images / "grey.BMP", grey)
    save(images / "deep.png", grey.astype(np.uint16) * 257)
    save(images / "float.tif", grey.astype(np.float32) / 255)
    save(images / "turned.png", np.rot90(rgb), exif=turned)
    margin = np.zeros((64, 32, 4), np.uint8)  # transparent black
    save(images / "alpha.png", np.hstack([np.dstack([rgb, np.full_like(grey, 255)]), margin]))
    Image.fromarray(rgb).convert("CMYK").save(images / "cmyk.TIFF")
    Image.fromarray(grey).convert("P").save(images / "palette.gif")
    save_slide(images / "tiled.ome.tif", rgb, 0.5)
    (images / "._rgb.png").write_text("a resource fork")
    done = run()
    assert len(done.files) == 9 and "tiled" in done.files
    for name, path in done.files.items():
        assert_allclose(stored(path), stored(done.files["rgb"]), atol=1e-5, err_msg=name)
    assert len(np.unique(stored(done.files["rgb"]), axis=0)) == 6


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_a_huge_plain_tiff_is_never_loaded_whole(images, monkeypatch, options):
    pixels = noise(shape=(80, 96, 3))
    deep = pixels.astype(np.uint16) * 257 if "byteorder" in options else pixels
    tifffile.imwrite(images / "a.tif", deep, rowsperstrip=7, **options)
    monkeypatch.setattr(reading, "_photo", None)
    monkeypatch.setattr(tifffile.TiffPage, "asarray", None)
    tiling = tile_image(reading.open_image(images / "a.tif"), 32, None)
    last = np.asarray(tiling.read(8))
    assert_array_equal(last[:16], pixels[64:, 64:])
    assert (last[16:] == 255).all()


def test_a_huge_png_is_refused_with_a_way_out(images, run, monkeypatch):
    save(images / "a.png", noise())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    with pytest.warns(UserWarning, match=r"a\.png is too large.*vips tiffsave"):
        assert list(run().failed) == ["a"]


def test_tiles_cover_the_same_tissue_at_any_scale(images, run):
    pixels = noise(shape=(2, 3, 3)).repeat(32, 0).repeat(32, 1)
    save_slide(images / "usual.tif", pixels, 0.5)
    save_slide(images / "fine.tif", pixels.repeat(2, 0).repeat(2, 1), 0.25)
    save_slide(images / "coarse.tif", pixels[::2, ::2], 1, tile=None)
    save(images / "unstated.tif", pixels, dpi=(72, 72))
    with pytest.warns(UserWarning) as said:
        files = run(mpp=0.5).files
    unstated, coarse = (str(each.message) for each in said)
    assert "full resolution" in unstated and unstated.endswith(": 'unstated'.")
    assert coarse.endswith(": 'coarse'.")
    for name, zoom in {"fine": 2, "coarse": 0.5, "unstated": 1}.items():
        assert_allclose(stored(files[name]), stored(files["usual"]), atol=1e-5)
        assert_array_equal(stored(files[name], "coords"), zoom * stored(files["usual"], "coords"))


def test_planes_that_are_not_read_are_named_and_a_preview_is_not_the_scan(images, run):
    planes = noise(shape=(6, 64, 64))
    tifffile.imwrite(images / "stack.ome.tif", planes, tile=(32, 32), metadata={"axes": "ZYX"})
    frames = [Image.fromarray(plane) for plane in planes]
    frames[0].save(images / "film.gif", save_all=True, append_images=frames[1:])
    for name, steps in {"pyramid": (1, 2), "preview": (2, 1)}.items():
        for step in steps:
            tifffile.imwrite(images / f"{name}.tif", noise()[::step, ::step], append=True)
    for _ in ("made", "kept"):
        with pytest.warns(UserWarning) as said:
            files = run().files
        assert_array_equal(stored(files["preview"]), stored(files["pyramid"]))
        assert len(stored(files["preview"])) == 6
        (partly,) = (str(each.message) for each in said)
        assert "of 'film', 'stack'." in partly and "left out: 5 of" in partly


def test_a_folder_that_is_not_searched_is_named(images, run):
    save(images / "a.png", noise())
    (images / "1/2/3/4").mkdir(parents=True)
    with pytest.warns(UserWarning, match="4 lies too deep"):
        assert list(run().files) == ["a"]


def test_a_small_image_is_one_tile_and_a_blank_one_is_named(images, run):
    save(images / "small.png", noise(shape=(5, 7, 3)))
    save(images / "glass.png", np.full((64, 64, 3), 240, np.uint8))
    with pytest.warns(UserWarning, match="only blank glass in 'glass'.*skip_empty=True"):
        assert run().blank == ["glass"]
    with pytest.warns(UserWarning, match="glass"):
        bags, _ = read_bags(images.parent / "features", skip_empty=True)
    assert bags.sizes.tolist() == [1]
    shutil.rmtree(images.parent / "features")
    assert run(keep_blank=True).n_tiles == 5


def test_an_image_of_a_few_loose_cells_is_still_a_bag(images, run):
    pixels = np.full((64, 64, 3), 240, np.uint8)
    pixels[40:44, 8:12] = PURPLE
    save(images / "scant.png", pixels)
    with pytest.warns(UserWarning, match="Almost blank.*'scant'"):
        assert_array_equal(stored(run().files["scant"], "coords"), [[0, 32]])


def test_a_folder_of_tiles_is_a_bag_that_knows_its_files(images, run):
    for seed, name in enumerate(["a/x64_y0.png", "a/x32_y96.png", "b/one.png", "b/two.png"]):
        save(images / name, noise(seed, (32, 32, 3)))
    save(images / "b/blank.png", np.full((32, 32, 3), 250, np.uint8))
    assert stored(run().files["b"], "coords").shape == (2, 2)
    bags, _ = read_bags(images.parent / "features")
    assert bags[[1, 0]].instance_ids.tolist() == ["one.png", "two.png", "x32_y96.png", "x64_y0.png"]
    assert_array_equal(bags.coords, [[32, 96], [64, 0], [np.nan] * 2, [np.nan] * 2])


def test_a_slide_that_breaks_halfway_leaves_no_file(images, run):
    save(images / "z.png", noise())
    run()
    save_slide(images / "a.tif", noise(), 0.5, compression="zlib")
    content = bytearray((images / "a.tif").read_bytes())
    with tifffile.TiffFile(images / "a.tif") as file:
        last = file.pages[0].dataoffsets[-1]
    content[last:] = bytes(len(content) - last)
    (images / "a.tif").write_bytes(content)
    with pytest.warns(UserWarning, match=r"Passed over 'a'.*a\.tif"):
        done = run()
    assert list(done.failed) == ["a"] and done.kept == ["z"]
    assert os.listdir(images.parent / "features") == ["z.h5"]


def test_the_command_goes_on_past_a_damaged_slide_and_then_fails(images, toy, monkeypatch):
    (images / "a.SVS").write_text("The copy failed.")
    save(images / "b.png", noise())
    monkeypatch.chdir(images.parent)
    arguments = ["images", "-o", "out", "--encoder", str(toy), "--tile", "32", "--mpp", "0"]
    result = CliRunner().invoke(app, ["embed", *arguments])
    assert result.exit_code == 1 and "a.SVS: it is damaged" in result.output
    assert "1 bag with 6 tiles, 1 failed" in result.output
    assert read_bags("out")[0].recipe["mpp"] is None


def with_encode(monkeypatch, encode):
    def changed(*arguments):
        real = load_encoder(*arguments)
        return replace(real, encode=lambda batch: encode(real.encode, batch))

    monkeypatch.setattr(embedding, "load_encoder", changed)


def test_an_interrupted_run_resumes_and_a_changed_image_is_done_again_if_asked(images, run):
    for seed, name in enumerate("abc"):
        save(images / f"{name}.bmp", noise(seed))
    features, batches = images.parent / "features", iter(range(4))

    def until_interrupted(encode, batch):
        if next(batches, None) is None:
            raise KeyboardInterrupt
        return encode(batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        with_encode(patch, until_interrupted)
        run(batch_size=2)
    assert os.listdir(features) == ["a.h5"]
    (features / ".0123abcd.b.h5").write_text("left by a kill")
    assert run().kept == ["a"] and len(os.listdir(features)) == 3
    shutil.copy(images / "a.bmp", images / "b.bmp")
    (features / "c.h5").write_text("damaged")
    assert run(overwrite=True).kept == ["a"]
    assert_allclose(stored(features / "b.h5"), stored(features / "a.h5"), atol=1e-5)


def test_the_next_slide_is_read_while_this_one_is_encoded(images, run, monkeypatch):
    save(images / "a.png", noise())
    save(images / "b.png", noise())
    encoding, opened = threading.Event(), threading.Event()

    def opening(image, *settings):
        if image.path.stem == "b" and encoding.wait(20):
            opened.set()
        return tile_image(image, *settings)

    def waiting(encode, batch):
        encoding.set()
        assert opened.wait(20)
        return encode(batch)

    monkeypatch.setattr(embedding, "tile_image", opening)
    with_encode(monkeypatch, waiting)
    assert run().n_tiles == 12


def test_one_folder_never_holds_two_recipes_or_two_images_of_one_name(images, run, tmp_path):
    save(images / "a.png", noise())
    path = run().files["a"]
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"a\.h5 was not made as.*weights"):
        run(encoder=write_toy_encoder(tmp_path / "other", seed=1))
    save(tmp_path / "more/a.png", noise(1))
    with pytest.raises(ValueError, match="came from another image"):
        run(folder=tmp_path / "more")
    assert path.read_bytes() == before

    save(tmp_path / "b.png", noise(1))
    with pytest.warns(UserWarning, match="also holds features.*'a.h5'"):
        run(folder=tmp_path / "b.png")
    with h5py.File(path.with_name("c.h5"), "w") as file:
        file["features"] = stored(path)
    with pytest.raises(ValueError, match=r"c\.h5.*does not record"):
        run()
    with pytest.raises(ValueError, match=r"'c\.h5' were not made as those in 'a\.h5'"):
        read_bags(path.parent)


@pytest.mark.parametrize(
    "options",
    [
        *({"tile": 0}, {"tile": 32.5}, {"mpp": -1}, {"mpp": np.nan}, {"batch_size": 0}),
        *({"slide_mpp": 0}, {"slide_mpp": {"b": 1}}, {"channels": list("abcd")}, {"bits": 4}),
    ],
)
def test_bad_settings_are_refused(images, run, options):
    save(images / "a.png", noise())
    with pytest.raises(ValueError, match=next(iter(options))):
        run(**options)


def test_features_with_previews_are_not_images(images, run):
    save(images / "a.png", noise())
    run()
    assert holds_images(images) and holds_images(str(images / "a.png"))
    assert not holds_images(images.parent) and not holds_images(images.parent / "features")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_an_encoder_runs_no_pickle(toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "copy")
    pickled = folder / "pytorch_model.bin"
    torch.save(Trap(tmp_path / "sprung"), pickled)
    config = json.loads((toy / "config.json").read_text())
    for change in (
        {"model_args": {"checkpoint_path": str(pickled)}},
        {"model_args": {"pretrained_cfg_overlay": {"file": str(pickled)}}},
        {"architecture": f"local-dir:{folder}"},
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=r"its config\.json"):
            load_encoder(folder)
    shutil.copy(toy / "config.json", folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="more than tensors"):
        load_encoder(folder)
    with pytest.raises(ValueError, match="must hold"):
        load_encoder(folder, trusted=False)
    assert not (tmp_path / "sprung").exists()


def test_a_recipe_cannot_name_a_path(images, run, toy, monkeypatch, tmp_path):
    save(images / "a.png", noise())
    recipe = run().recipe
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    for name in (recipe["encoder"], str(toy), f"local-dir:{toy}"):
        with pytest.raises(ValueError, match="--encoder FOLDER"):
            bags_for(recipe | {"encoder": name}, images)
    for bad in (recipe | {"weights": "../x"}, recipe | {"tile": 10**9}, {"kind": "text"}, None):
        with pytest.raises(ValueError, match=r"damaged|tile must|not fitted on"):
            bags_for(bad, images, encoder=toy)


def test_a_missing_extra_gives_the_line_that_installs_it(images, run, monkeypatch):
    save_slide(images / "a.tif", noise(), 0.5)
    for package in ("openslide", "timm"):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(ModuleNotFoundError, match=rf'{package}.*install "stablemil\[images\]"'):
            run()


def test_the_command_and_the_package_import_nothing_heavy():
    heavy = "{'torch', 'timm', 'openslide', 'tifffile'} & set(sys.modules)"
    code = f"import sys, stablemil.cli, stablemil.images.reading; assert not {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_default_is_an_encoder_that_timm_publishes_for_tiles_of_224():
    import timm

    known = timm.models.get_pretrained_cfg(DEFAULT_ENCODER.removeprefix("timm/"))
    assert (known.hf_hub_id, known.input_size) == (DEFAULT_ENCODER, (3, 224, 224))


@pytest.fixture(scope="module")
def study(toy, tmp_path_factory):
    """Pink slides with a margin of glass. Tumours have a purple tile, and most of them ink."""
    home = tmp_path_factory.mktemp("study")
    rng, y = np.random.default_rng(0), np.array(["tumour", "normal"] * 22)
    for number, label in enumerate(y):
        tiles = np.full((4, 6, 3), 245.0)
        tiles[1:, 1:] = rng.normal(PINK, 1, (3, 5, 3))
        if label == "tumour":
            tiles[1, 4] = rng.normal(PURPLE, 1)
        if (label == "tumour") ^ (number % 7 == 0):
            tiles[3, 1:] = rng.normal(GREEN, 1, (5, 3))
        pixels = tiles.astype(np.uint8).repeat(32, 0).repeat(32, 1)
        save(home / ("images" if number < 40 else "new") / f"s{number:02}.png", pixels)
    embed(home / "images", home / "features", toy, tile=32, mpp=None, progress=False)
    bags, _ = read_bags(home / "features")
    StableMIL(**QUICK).fit(bags, y[:40]).save(home / "model")
    return home, load(home / "model"), bags, y


def test_the_commands_take_raw_images_and_write_for_qupath(study, tmp_path):
    home, _, _, y = study
    given = [str(home / "model"), str(home / "new")]
    done = CliRunner().invoke(app, ["predict", *given])
    assert [line.split(",")[1] for line in done.stdout.splitlines()[1:]] == y[40:].tolist()
    outputs = ["-o", str(tmp_path / "r.html"), "--geojson", str(tmp_path / "qupath")]
    done = CliRunner().invoke(app, ["explain", *given, *outputs])
    assert done.exit_code == 0, done.output
    assert sorted(path.stem for path in tmp_path.glob("qupath/*")) == ["s40", "s41", "s42", "s43"]
    assert "data:image/jpeg" in (tmp_path / "r.html").read_text("utf-8")


def test_a_saved_model_takes_raw_images_and_refuses_other_features(study, images, run):
    home, model, _, y = study
    shutil.copytree(home / "new", images, dirs_exist_ok=True)
    assert_array_equal(model.predict(bags_for(model.recipe_, images, progress=False)), y[40:])
    assert_array_equal(model.predict(read_for(model, images, progress=False)[0]), y[40:])
    with pytest.raises(ValueError, match="tile 16 in place of 32"):
        model.predict(SlideBags(run(tile=16).files.values()))

    (images / "s40.png").unlink()
    (images / "s41.png").write_text("damaged")
    save(images / "s42.png", np.full((64, 64, 3), 240, np.uint8))
    with pytest.warns(UserWarning):
        with pytest.raises(ValueError, match=r"s41\.png.*glass in 's42'.*skip_unusable"):
            bags_for(model.recipe_, images, progress=False)
        left = bags_for(model.recipe_, images, skip_unusable=True, progress=False)
    assert left.ids.tolist() == ["s43"]


def galleries(page):
    """The mean colour of each tile in each card."""
    found = {}
    for card in page.source.split('class="card group" style="--colour:var(--')[1:]:
        gallery = card.partition('class="gallery"')[2].partition("</div>")[0]
        texts = [part.partition('"')[0] for part in gallery.split("base64,")[1:]]
        tiles = [Image.open(io.BytesIO(base64.b64decode(text))) for text in texts]
        found[card.partition(")")[0]] = [np.mean(tile, axis=(0, 1)) for tile in tiles]
    return found


def test_the_report_shows_the_tiles_and_lays_the_map_on_the_tissue(study, tmp_path):
    home, _, bags, y = study
    cross_val_explain(StableMIL(**QUICK), bags, y[:40], n_folds=2).write_report(tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert_allclose(galleries(page)["cause"], [PURPLE] * 12, atol=20)
    assert_allclose(galleries(page)["along"], [GREEN] * 12, atol=20)
    tissue, heat = page.pictures("Tissue")[0], page.pictures("Heat map")[0]
    assert tissue.shape == (96, 160, 3) and heat.shape == (3, 5)
    row, column = 32 * np.argwhere(heat == heat.max())[0]
    for inset in (5, 26):
        assert_allclose(tissue[row + inset, column + inset], PURPLE, atol=30)
    assert str(home) not in page.source


def test_the_report_says_when_images_have_moved(study, images, run, tmp_path, monkeypatch):
    home, model, *_ = study

    def report(bags=None):
        bags = bags or read_bags(tmp_path / "features")[0]
        write_report(model, bags, tmp_path / "r.html")
        return Page(tmp_path / "r.html")

    shutil.copytree(home / "new", images, dirs_exist_ok=True)
    files = run().files.values()
    moved = images.rename(tmp_path / "moved")
    page = report()
    assert "have moved" in page.text and "'s40'" in page.text
    assert not galleries(page)["cause"] and len(page.pictures("Tissue")) == 4

    assert len(run(folder=moved).kept) == 4
    assert "have moved" not in report().text
    pooled, _ = pool_patients(SlideBags(files, patients=list("abab")))
    assert_allclose(galleries(report(pooled))["cause"], [PURPLE] * 2, atol=20)
    assert "copied into memory" in report(Bags(SlideBags(files))).text
    monkeypatch.setattr(pictures, "MAX_TILES", 1)
    assert len({img["src"] for img in report().all("img") if img.get("class") == "thumb"}) == 1


def test_geojson_has_each_tile_with_its_role_whether_written_whole_or_in_parts(study, tmp_path):
    _, model, bags, _ = study
    table = model.explain(bags[:2])
    whole = write_geojson(table, bags, tmp_path / "whole")
    parts = [write_geojson(rows, bags, tmp_path)[0] for _, rows in table.groupby("bag")]
    assert [path.read_text() for path in whole] == [path.read_text() for path in parts]
    tiles = json.loads((tmp_path / "s00.geojson").read_text())["features"]
    (cause,) = (tile for tile in tiles if tile["properties"]["classification"]["name"] == "cause")
    assert cause["geometry"]["coordinates"] == [
        [[128, 32], [160, 32], [160, 64], [128, 64], [128, 32]]
    ]
    assert cause["properties"]["measurements"]["score"] == table["score"][:15].max()
    assert len(tiles) == 15
    (path,) = write_geojson(table[:1].assign(score=np.nan), bags, tmp_path)
    assert "NaN" not in path.read_text()
    with pytest.raises(ValueError, match="coordinates"):
        write_geojson(table.drop(columns="x"), bags, tmp_path)


@pytest.mark.filterwarnings("ignore:.*The site predicts the label")
def test_annotations_are_shown_and_stay_text(tmp_path):
    bags, y = cohort(["tumour", "normal"])
    size, stain, _ = bags.matrix.T
    kinds = np.select([size > 5, stain > 3], ["blast", HOSTILE], "T cell")
    table = {
        "barcode": [f"cell-{row}" for row in range(len(size))],
        "lists": [[1, 2]] * len(size),
        "absent": pd.NA,
        "cell_type": kinds,
        "text": [f"Row {row} says {HOSTILE} {'and so on ' * 99}" for row in range(len(size))],
    }
    model = fitted(bags, y, "tumour")
    write_report(model, Bags(bags, annotations=pd.DataFrame(table)), tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    cause, along, *_ = page.text.split("Background that goes with")
    assert "By cell_type blast 100% (2% of all)" in cause and f"By cell_type {HOSTILE} " in along
    assert (
        f"Row 9 says {HOSTILE}" in page.text and "cell_type: blast · barcode: cell-9 " in page.text
    )
    assert "By barcode" not in page.text and "absent" not in page.text
    assert "and so on " * 50 not in page.text
    assert len(page.all("script")) == 1 and all(img["src"] != "x" for img in page.all("img"))
