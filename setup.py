"""Hand the requirements and console scripts in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

parser = ConfigParser()
parser.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))
settings = parser["DEFAULT"]
names = ("images", "cells", "text", "dask", "cohorts", "bench", "dev")
extras = {name: settings[f"{name}_requirements"].split() for name in names}
extras["all"] = extras["images"] + extras["cells"] + extras["text"] + extras["dask"]
extras["dev"] += extras["cohorts"] + extras["all"]

setup(
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
