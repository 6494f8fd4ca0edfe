"""Make the feature files that stand for those which users hold. Never remake a released folder.

Run it as `python make.py FOLDER`, from a place whose path may be published: the first release
stored where each image was.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from stablemil.images import embed
from stablemil.images.encoders import write_toy_encoder

if __name__ == "__main__":
    home = Path(sys.argv[1])
    (home / "images" / "tiles").mkdir(parents=True)
    colours = np.random.default_rng(0).integers(170, size=(2, 3, 3), dtype=np.uint8)
    pixels = colours.repeat(32, 0).repeat(32, 1)
    Image.fromarray(pixels).save(home / "images" / "whole.png")
    for x in (0, 32):
        Image.fromarray(pixels[:32, x : x + 32]).save(home / "images" / "tiles" / f"x{x}_y0.bmp")
    embed(home / "images", home / "features", write_toy_encoder(home / "encoder"), 32, None)
