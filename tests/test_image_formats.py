"""However a scanner or a microscope stores a picture, it reads as that picture or is refused."""

import re
import shlex
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from typer.testing import CliRunner

from stablemil import read_bags
from stablemil.baselines import MeanLogistic
from stablemil.cli import app
from stablemil.data.slides import Slide
from stablemil.images import bags_for, embed
from stablemil.images.encoders import write_toy_encoder
from stablemil.images.reading import ImageError, cut_out, find_images, open_image
from stablemil.images.tiling import read_tiles, tile_image

imagecodecs, pydicom, tifffile, _ = (
    pytest.importorskip(name, reason='needs pip install "stablemil[images]"')
    for name in ("imagecodecs", "pydicom", "tifffile", "openslide")
)

TILED = {"tile": (32, 32)}
GREY = {"photometric": "minisblack"}
DOTS = np.random.default_rng(0).random((16, 24, 1)) < 0.3
TISSUE = np.where(DOTS, (100, 50, 150), (235, 140, 190)).astype(np.uint8).repeat(4, 0).repeat(4, 1)
PLANES = np.moveaxis(TISSUE, 2, 0)
RED, GREEN, BLUE = -16776961, 16711935, 65535  # as OME writes them


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def read(path, *options):
    image = open_image(Path(path), *options)
    return np.asarray(cut_out(image, (0, 0), image.size, image.size))


def mean_colour(tiles):
    return 255 * tiles.mean((2, 3))


def run(output="out", **options):
    return embed("in", output, mean_colour, 32, **{"mpp": None, "progress": False} | options)


def deep(pixels, bits=12):
    return np.round(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def ome(axes, **more):
    return {"ome": True, "metadata": {"axes": axes, **more}}


def lut(channel):
    return np.outer(np.eye(3)[channel], np.arange(256)).astype(np.uint8)


def at(across, down=None):
    return {"resolution": (1e4 / across, 1e4 / (down or across)), "resolutionunit": "centimeter"}


LAYOUTS = {
    "planes": (PLANES, GREY | TILED | ome("CYX")),
    "named planes": (PLANES[::-1], GREY | ome("CYX", Channel={"Name": ["Blue", "G", "red"]})),
    "coloured planes": (PLANES[::-1], GREY | ome("CYX", Channel={"Color": [BLUE, GREEN, RED]})),
    "separate samples": (PLANES, {"photometric": "rgb", "planarconfig": "separate", **TILED}),
    "separate strips": (PLANES, {"photometric": "rgb", "planarconfig": 2, "compression": "lzw"}),
    "grey samples": (TISSUE, GREY | TILED | {"planarconfig": "contig"}),
    "ImageJ": (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "ImageJ, one directory": (
        PLANES,
        {"imagej": True, "truncate": True, "metadata": {"axes": "CYX"}},
    ),
    "ImageJ tables": (PLANES[::-1], {"imagej": True, "metadata": {"LUTs": [*map(lut, (2, 1, 0))]}}),
    "depths": (np.stack([PLANES, 0 * PLANES]), GREY | ome("ZCYX")),
    "depths within channels": (np.stack([PLANES, 0 * PLANES], 1), GREY | ome("CZYX")),
    "JPEG 2000": (TISSUE, TILED | {"compression": "jpeg2000", "compressionargs": {"level": 0}}),
    "alpha": (np.dstack([deep(TISSUE), np.full((64, 96), 2**16 - 1, np.uint16)]), {}),
    "a fourth sample": (np.dstack([TISSUE, 0 * TISSUE[..., 0]]), {"extrasamples": [0]}),
    "floats": (TISSUE / np.float32(255), {"photometric": "rgb"}),
    **{f"{bits} bits": (deep(TISSUE, bits), {"byteorder": ">"}) for bits in (8, 10, 12, 14, 16)},
    "12 bits in tiles": (deep(TISSUE), TILED | {"compression": "zlib", "predictor": True}),
    "12 bits in planes": (deep(PLANES), GREY | ome("CYX")),
}
LAYOUTS["8 bits"] = TISSUE.astype(np.uint16), {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_tiff_gives_the_picture(layout):
    values, options = LAYOUTS[layout]
    tifffile.imwrite("a.tif", values, **options)
    assert_array_equal(read("a.tif"), TISSUE)
    assert open_image(Path("a.tif")).unread_planes == layout.startswith(("depths", "a fourth"))


@pytest.mark.parametrize("suffix", ["png", "jp2", "tif"])
@pytest.mark.parametrize("pixels", [TISSUE, TISSUE[..., 0]], ids=["colour", "grey"])
def test_twelve_bits_read_alike_everywhere_and_a_hot_pixel_changes_no_other(suffix, pixels):
    values = deep(pixels)
    values[-1, -1] = 60_000
    imagecodecs.imwrite(f"a.{suffix}", values)
    assert_array_equal(
        read(f"a.{suffix}")[:-1], np.broadcast_to(np.atleast_3d(pixels), TISSUE.shape)[:-1]
    )


def test_stated_bits_overrule_the_look_of_a_dim_image():
    tifffile.imwrite("in/dim.tif", deep(TISSUE), **ome("YXS", SignificantBits=14))
    assert_allclose(read("in/dim.tif"), TISSUE / 4, atol=0.6)
    tifffile.imwrite("in/other.tif", deep(TISSUE))
    with pytest.warns(UserWarning, match="12 in 'other', 14 in 'dim'.*--bits 14"):
        run()
    run("alike", bits=14)
    bags, _ = read_bags("alike")
    assert_array_equal(bags[0], bags[1])


def test_the_tiles_of_a_folder_share_one_range():
    Path("in/bag").mkdir()
    for name, level in {"a": 3000, "b": 30_000}.items():
        tifffile.imwrite(f"in/bag/{name}.tif", np.full((32, 32, 3), level, np.uint16))
    run(keep_blank=True)
    assert_allclose(read_bags("out")[0][0][:, 0], [12, 117], atol=1e-3)


def test_a_last_strip_that_is_filled_up_is_read():
    strips = np.pad(TISSUE, [(0, 16), (0, 0), (0, 0)]).reshape(2, -1)
    layout = {"shape": TISSUE.shape, "dtype": "u1", "compression": "zlib", "rowsperstrip": 40}
    tifffile.imwrite("a.tif", map(zlib.compress, strips), **layout)
    assert_array_equal(read("a.tif"), TISSUE)


def test_a_palette_is_applied_and_a_negative_is_turned():
    tifffile.imwrite("a.tif", ~deep(PLANES[0], 16), photometric="miniswhite")
    assert_array_equal(read("a.tif")[..., 1], PLANES[0])
    Image.fromarray(TISSUE).quantize(2).save("a.tif")
    assert_array_equal(read("a.tif"), TISSUE)


def test_the_scan_is_found_among_its_companions_with_its_own_scale_and_levels():
    scan = {"Name": "20x", "PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(
            np.zeros((200, 200, 3), np.uint8), metadata={"Name": "macro image", "PhysicalSizeX": 8}
        )
        file.write(TISSUE, subifds=1, metadata=scan, **TILED)
        file.write(np.full((16, 24, 3), 7, np.uint8), subfiletype=1, **TILED)
    image = open_image(Path("a.ome.tif"))
    assert (image.mpp, image.downsamples, image.unread_planes) == (0.5, (1, 4), 0)
    assert_array_equal(read("a.ome.tif"), TISSUE)
    assert cut_out(image, (32, 32), (32, 32), (8, 8)).getpixel((7, 7)) == (7, 7, 7)


def test_an_ome_tiff_finds_its_channels_in_other_files_or_says_that_they_are_missing():
    planes = "".join(
        f'<TiffData FirstC="{n}" IFD="0" PlaneCount="1"><UUID FileName="{n}.ome.tif">urn:uuid:{n}'
        "</UUID></TiffData>"
        for n in range(3)
    )
    sizes = 'SizeX="96" SizeY="64" SizeC="3" SizeZ="1" SizeT="1" DimensionOrder="XYCZT"'
    for n, plane in enumerate(PLANES):
        text = f'<OME UUID="urn:uuid:{n}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(f"{n}.ome.tif", plane, description=text, metadata=None)
    assert_array_equal(read("1.ome.tif"), TISSUE)
    Path("2.ome.tif").unlink()
    with pytest.raises(ImageError, match="planes are missing"):
        read("1.ome.tif")


def test_a_second_region_is_said_to_be_left_out():
    with tifffile.TiffWriter("in/a.ome.tif") as file:
        file.write(TISSUE[:, :32])
        file.write(TISSUE)
    with pytest.warns(UserWarning, match="regions are left out: 1 of 'a'"):
        assert run().n_tiles == 6


def test_channels_are_chosen_by_name_in_any_order_as_the_message_advises():
    names, planes = ["DAPI", "CD3 (FITC)", "CD8", "CK"], np.stack([*PLANES, 255 - PLANES[0]])
    tifffile.imwrite("in/a.tif", planes, **GREY | ome("CYX", Channel={"Name": names}))
    labelled = {"axes": "CYX", "Labels": names[::-1]}
    tifffile.imwrite("in/b.tif", planes[::-1], imagej=True, metadata=labelled)
    with pytest.warns(UserWarning, match="has the channels"):
        advice = re.search(r"\((--channel .*)\)\.$", run().failed["a"])[1]
    command = ["embed", "in", "-o", "out", "--tile", "32", "--mpp", "0", *shlex.split(advice)]
    done = CliRunner().invoke(app, [*command, "--encoder", str(write_toy_encoder(Path("toy")))])
    assert done.exit_code == 0, done.output
    bags, _ = read_bags("out")
    assert_array_equal(bags[0], bags[1])
    assert_array_equal(bags_for(bags.recipe, "in", progress=False)[1], bags[1])
    assert_array_equal(read_tiles(Slide.at(Path("out/b.h5")), [0], 32)[0], TISSUE[:32, :32])
    assert_array_equal(read("in/a.tif", ["cd8", "DAPI"]), TISSUE[..., [2, 0, 0]] * [1, 1, 0])
    with pytest.raises(ImageError, match="not exactly one each of 'CD4'"):
        read("in/a.tif", ["CD4"])


@pytest.mark.parametrize(
    "options", [ome("CYX", Channel={"Name": ["DAPI", "CD3", "CK"]}), {"metadata": None}]
)
def test_three_markers_or_three_unexplained_pages_are_not_taken_for_colours(options):
    tifffile.imwrite("a.tif", PLANES, **GREY | options)
    with pytest.raises(ImageError, match="Choose up to three"):
        read("a.tif")


def test_four_channels_that_are_tagged_as_rgba_in_planes_are_not_blended():
    tifffile.imwrite("a.tif", np.stack([*PLANES, PLANES[0]]), photometric="rgb", planarconfig=2)
    with pytest.raises(ImageError, match="Choose up to three"):
        read("a.tif")
    assert_array_equal(read("a.tif", ["1", "2", "3"]), TISSUE)


def test_a_qptiff_names_its_channels():
    root = "PerkinElmer-QPI-ImageDescription"
    with tifffile.TiffWriter("a.qptiff") as file:
        for name, plane in zip(["DAPI", "Opal 570", "Opal 690"], PLANES, strict=True):
            text = f"<{root}><Name>{name}</Name></{root}>"
            file.write(plane, description=text, software="PerkinElmer-QPI", metadata=None, **TILED)
    assert_array_equal(read("a.qptiff", ["Opal 690", "Opal 570", "DAPI"]), TISSUE[..., ::-1])


@pytest.mark.parametrize("edge", [128, 130, 141, 150, 159])
@pytest.mark.parametrize("fill", [0, 6])
def test_unscanned_black_is_no_tissue_wherever_its_edge_falls(edge, fill, monkeypatch):
    monkeypatch.setattr("stablemil.images.tiling.THUMBNAIL", 16)  # as small as for a real slide
    pixels = np.full((224, 256, 3), fill, np.uint8)
    pixels[:edge, 256 - edge - 32 :] = 243
    pixels[:64, 160:] = TISSUE
    Image.fromarray(pixels).save("a.png")
    coords = tile_image(open_image(Path("a.png")), 32, None).coords
    assert coords.tolist() == [[x, y] for y in (0, 32) for x in (160, 192, 224)]


def test_single_cells_on_the_black_of_a_fluorescence_image_are_kept():
    pixels = np.zeros((64, 96), np.uint8)
    pixels[10:14, 10:14], pixels[40:44, 70:74] = 255, 40
    Image.fromarray(pixels).save("a.png")
    assert tile_image(open_image(Path("a.png")), 32, None).coords.tolist() == [[0, 0], [64, 32]]


def aperio(facts):
    return TILED | {"description": f"Aperio Image Library v12\n96x64|{facts}", "metadata": None}


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        (aperio("AppMag = 40"), 0.25),
        (aperio("AppMag = 40|MPP = 0.2471"), 0.2471),
        (ome("YXS", PhysicalSizeX=0.0005, PhysicalSizeXUnit="mm"), 0.5),
        ({"imagej": True, "resolution": (0.004, 0.004), "metadata": {"unit": "nm"}}, 0.25),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}}, 0.5),
        (TILED | {"resolution": (96, 96), "resolutionunit": "inch"}, None),
    ],
)
def test_the_scale_is_read_where_each_format_keeps_it(options, mpp):
    tifffile.imwrite("a.tif", TISSUE, **options)
    assert open_image(Path("a.tif")).mpp == pytest.approx(mpp)


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        (at(0.027), "finer than a light microscope"),
        (at(0.0005) | TILED, "finer than a light microscope"),
        (at(0.5, 0.25) | TILED, "not square"),
        (ome("YXS", PhysicalSizeX=0.5, PhysicalSizeY=1), "not square"),
        (aperio("AppMag = 20|MPP = 5"), "cannot be at 20x"),
    ],
)
def test_a_scale_in_doubt_is_refused_until_the_user_states_one(options, doubt):
    tifffile.imwrite("in/a.tif", TISSUE, **options)
    with pytest.warns(UserWarning, match=f"{doubt}.*--slide-mpp a=0.25"):
        assert list(run(mpp=0.5).failed) == ["a"]
    assert run(mpp=0.5, slide_mpp={"a": 0.5}).n_tiles == 6


def test_a_stated_scale_redoes_what_lacked_one_and_asks_before_it_replaces_another():
    for name in "ab":
        Image.fromarray(TISSUE).save(f"in/{name}.png")
    with pytest.warns(UserWarning, match="No scale.*--slide-mpp a=0.25"):
        run(mpp=0.5)
    assert run(mpp=0.5, slide_mpp=0.25).n_tiles == 4
    assert run(mpp=0.5).kept == ["a", "b"]
    with pytest.raises(ValueError, match=r"'b' were made for another scale.*--overwrite"):
        run(mpp=0.5, slide_mpp={"a": 0.25, "b": 0.5})
    assert run(mpp=0.5, slide_mpp={"b": 0.5}, overwrite=True).n_tiles == 8


def test_the_commands_take_a_scale():
    for number in range(4):
        Image.fromarray(TISSUE // (1 + number)).save(f"in/s{number}.png")
    toy = str(write_toy_encoder(Path("toy")))
    command = ["embed", "in", "-o", "out", "--encoder", toy, "--tile", "32", "--slide-mpp"]
    assert "4 bags with 8 tiles" in CliRunner().invoke(app, [*command, "0.25"]).output
    assert CliRunner().invoke(app, [*command, "s0=fine"]).exit_code == 2
    MeanLogistic(pos_label=1).fit(read_bags("out")[0], [0, 1, 0, 1]).save("model")
    done = CliRunner().invoke(app, ["predict", "model", "in/s0.png", "--slide-mpp", "s0=0.25"])
    assert done.exit_code == 0 and "1 bag with 2 instances" in done.output


def write_dicom(path, pixels, series, mpp, role="ORIGINAL"):
    """One level of a whole-slide image, in uncompressed frames of 32 pixels."""
    image, measures, shared = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    height, width, _ = pixels.shape
    frames = pixels.reshape(height // 32, 32, width // 32, 32, 3).swapaxes(1, 2)
    measures.PixelSpacing = [mpp / 1000] * 2
    shared.PixelMeasuresSequence = [measures]
    image.update(
        {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": f"1.2.{series}.{width}",
            "SeriesInstanceUID": f"1.2.{series}",
            "ImageType": [role, "PRIMARY", "VOLUME", "NONE" if role == "ORIGINAL" else "RESAMPLED"],
            "DimensionOrganizationType": "TILED_FULL",
            "SharedFunctionalGroupsSequence": [shared],
            "TotalPixelMatrixColumns": width,
            "TotalPixelMatrixRows": height,
        }
    )
    image.set_pixel_data(frames.reshape(-1, 32, 32, 3), "RGB", 8, generate_instance_uid=False)
    Path(path).parent.mkdir(exist_ok=True)
    image.save_as(path, enforce_file_format=True)


def test_a_dicom_series_is_one_bag_however_its_files_are_named():
    fine = TISSUE.repeat(2, 0).repeat(2, 1)
    levels = [("case/level-1.dcm", "case/level-0.dcm"), ("bare/DCM_0", "bare/1.2.3.4")]
    for series, (small, large) in enumerate([*levels, ("a1.dcm", "a.dcm"), ("b1.dcm", "b.DCM")]):
        write_dicom(f"in/{small}", TISSUE, series + 1, 0.5, "DERIVED")
        write_dicom(f"in/{large}", fine, series + 1, 0.25)
    Image.fromarray(TISSUE).save("in/case/preview.jpg")
    Path("in/damaged.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.warns(UserWarning, match="Passed over 'damaged'"):
        assert sorted(run(mpp=0.5).files) == ["a", "b", "bare", "case"]
    for bag in read_bags("out")[0]:
        assert_allclose(bag, TISSUE.reshape(2, 32, 3, 32, 3).mean((1, 3)).reshape(6, 3), atol=1e-3)
    assert list(find_images(Path("in/bare"))) == ["bare"]


@pytest.mark.parametrize("folder", ["in", "in/delivery"])
def test_a_vms_slide_owns_its_jpegs(folder):
    Path(folder).mkdir(exist_ok=True)
    whole = Image.fromarray(np.tile(TISSUE[:, :64], (4, 4, 1)))
    for name, side in {"case": 256, "case_map2": 64, "case_macro": 32}.items():
        options = {"restart_marker_blocks": 4, "subsampling": 0}
        whole.resize((side, side)).save(f"{folder}/{name}.jpg", **options)
    Path(folder, "case.vms").write_bytes(
        b"[Virtual Microscope Specimen]\r\nNoLayers=1\r\nNoJpegColumns=1\r\nNoJpegRows=1\r\n"
        b"ImageFile=case.jpg\r\nMapFile=case_map2.jpg\r\nMacroImage=case_macro.jpg\r\n"
    )
    done = run()
    assert (list(done.files), done.n_tiles) == (["case"], 64)


def test_large_photographs_are_bags_and_large_placed_tiles_are_tiles():
    photos = ["visit/IMG_0001", "visit/IMG_0002", "single/IMG_0001", "cut/x0_y0", "cut/x1100_y0"]
    for name in photos:
        Path("in", name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (1100, 1100 if "cut" in name else 800)).save(f"in/{name}.jpg")
    with pytest.warns(UserWarning, match="visit are too large to be tiles"):
        found = find_images(Path("in"))
    assert {name: path.is_dir() for name, path in found.items()} == {
        "cut": True,
        "single": False,
        "IMG_0001": False,
        "IMG_0002": False,
    }
