import multiprocessing
import os

# Test processes run side by side, and threads that compete for cores slow them many times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from stablemil.data.folder import MissingDataError, find_file
from stablemil.data.shifts import toy_task

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Importing these takes longer than most notebooks do, so notebooks and workers fork from a process
# that has. One that is not installed is passed over.
PRELOADED = [
    *("nbdev.test", "torch", "torch._dynamo", "seaborn", "matplotlib.pyplot", "fastcore.test"),
    *("sklearn.model_selection", "sklearn.svm", "sklearn.cluster", "sklearn.datasets"),
    *("sklearn.ensemble", "distributed", "timm", "stablemil.stable.default"),
    *("stablemil.evaluation.audit", "stablemil.evaluation.out_of_fold"),
    *("stablemil.experiments.runner", "stablemil.images.embedding"),
]
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(PRELOADED)

REAL_FILES = (
    "classic/prtools/musk1.mat",
    "MNIST/raw/t10k-images-idx3-ubyte.gz",
    "FashionMNIST/raw/t10k-images-idx3-ubyte.gz",
    "KMNIST/raw/t10k-images-idx3-ubyte.gz",
    "colon_cancer/ColonCancer_img001-050.tar.xz",
    "colon_cancer/ColonCancer_img051-100.tar.xz",
    "newsgroups/20news-bydate.tar.gz",
    "cohorts/sources/mitdb.tar.xz",
    "cohorts/sources/hja_birdsong_features.txt.gz",
    "cohorts/reviews.npz",
    "tcga/lung.npz",
    "native/aml/fcs_info.csv",
    "native/Kidney_IgAN_G.h5ad",
)


def pytest_addoption(parser):
    parser.addoption("--jupyter", action="store_true", help="run every notebook in ipykernel too")


def missing_file():
    for name in REAL_FILES:
        try:
            find_file(name, source="its publisher", download=False)
        except MissingDataError:
            return name
    return None


@pytest.fixture(scope="session")
def has_real_data():
    return missing_file() is None


@pytest.fixture(scope="session")
def real_data():
    if name := missing_file():
        pytest.skip(f"needs the real data sets: set STABLEMIL_DATA to a folder with {name}")


@pytest.fixture(scope="session")
def task():
    """A small task with no shift, which every method can learn."""
    options = {"agreement": 0.5, "amount": 1, "bag_size": (3, 6), "n_train": 60, "n_test": 60}
    return toy_task(n_features=3, random_state=0, **options)
