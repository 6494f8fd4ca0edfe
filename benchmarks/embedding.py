"""`embed` beside its bare encoder, and its memory on a slide of 50,000 x 50,000 pixels.

STABLEMIL_DATA=... python benchmarks/embedding.py [speed] [tiled] [strips] [--device cpu]

The slides are written with tifffile from a real one, and have no smaller levels.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import tifffile

from stablemil.data.folder import find_file
from stablemil.images.reading import cut_out, open_image

ENCODER = "timm/resnet18.a1_in1k"
SIDE, BLOCK, TILE = 50_000, 256, 224
SCALE = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter", "photometric": "rgb"}


def real_slide():
    return find_file("native/CMU-1-Small-Region.svs", source="OpenSlide's test data")


def speed(device, rounds=3):
    """The two take turns, so that a busy machine slows both. Neither counts loading the network."""
    from stablemil.images.embedding import BATCH_SIZE, embed_all
    from stablemil.images.encoders import load_encoder

    settings = {"tile": TILE, "mpp": 0.5, "keep_blank": False, "cropped": False}
    encoder = load_encoder(ENCODER, device, settings)
    slides = {f"copy{number}": real_slide() for number in range(3)}
    batch = np.random.default_rng(0).integers(256, size=(BATCH_SIZE, 3, TILE, TILE), dtype=np.uint8)
    encoder.encode(batch)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            clocks = [(time.perf_counter(), time.process_time())]
            n = embed_all(slides, Path(folder), encoder, None, False, progress=False).n_tiles
            clocks.append((time.perf_counter(), time.process_time()))
        for start in range(0, n, BATCH_SIZE):
            encoder.encode(batch[: n - start])
        clocks.append((time.perf_counter(), time.process_time()))
        (whole, whole_cpu), (bare, bare_cpu) = np.diff(clocks, axis=0)
        print(
            f"{n} tiles: {n / whole:.1f} a second against {n / bare:.1f} bare, {bare / whole:.0%}"
            f" ({bare_cpu / whole_cpu:.0%} by processor time, as if nothing overlapped)",
            flush=True,
        )


def write_slide(path, layout):
    """Glass, with a block of real tissue at every 16th place in each direction."""
    piece = cut_out(open_image(real_slide()), (1000, 900), (BLOCK, BLOCK), (BLOCK, BLOCK))
    tissue, glass = np.asarray(piece), np.full((BLOCK, BLOCK, 3), 243, np.uint8)
    places = range(-(-SIDE // BLOCK))
    if layout == "tiled":
        packed = [zlib.compress(block.tobytes()) for block in (glass, tissue)]
        parts = (packed[row % 16 == column % 16 == 8] for row in places for column in places)
        options = {"tile": (BLOCK, BLOCK)}
    else:
        rows = [np.hstack([b if c % 16 == 8 else glass for c in places]) for b in (glass, tissue)]
        packed = [zlib.compress(row[:, :SIDE].tobytes()) for row in rows]
        parts = (packed[row % 16 == 8] for row in places)
        options = {"rowsperstrip": BLOCK}
    shape = (SIDE, SIDE, 3)
    tifffile.imwrite(path, parts, shape=shape, dtype="u1", compression="zlib", **options, **SCALE)


def memory(layout, device):
    with tempfile.TemporaryDirectory() as folder:
        write_slide(Path(folder) / "slide.tif", layout)
        command = [sys.executable, __file__, "--measure", folder, "--device", device]
        print(f"{layout}, {SIDE:,} pixels a side: ", end="", flush=True)
        subprocess.run(command, check=True)


def measure(folder, device):
    from stablemil.images import embed

    start = time.perf_counter()
    done = embed(folder / "slide.tif", folder / "out", ENCODER, device=device, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"{done} in {time.perf_counter() - start:.0f} s, at most {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tiled", "strips", "speed"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.measure:
        measure(asked.measure, asked.device)
    for part in [] if asked.measure else asked.parts:
        if part == "speed":
            speed(asked.device)
        else:
            memory(part, asked.device)
