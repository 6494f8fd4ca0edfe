"""On a real local Dask cluster, results equal the serial ones, although a worker dies midway."""

import _thread
import multiprocessing
import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from joblib import parallel_config
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from stablemil import StableMIL
from stablemil.core import parallel
from stablemil.data.slides import SlideBags
from stablemil.evaluation import cross_validate_bags
from stablemil.experiments import Method, Trial, read_results, run_trials

distributed = pytest.importorskip("distributed", reason="needs the dask extra")


@pytest.fixture(scope="module")
def client():
    import dask

    method = "spawn"
    if "forkserver" in multiprocessing.get_all_start_methods():  # so torch is imported only once
        from multiprocessing import forkserver

        method = "forkserver"
        forkserver.set_forkserver_preload(["distributed", "stablemil.experiments"])
        forkserver.ensure_running()
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": method}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=no_dashboard,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def on_cluster(client, tmp_path):
    """A block whose work must reach the workers. The first to start a second task dies."""
    died = tmp_path / "died"

    class Watcher(distributed.WorkerPlugin):
        count = 0

        def transition(self, key, start, finish, **_):
            if finish == "executing":
                self.count += 1
                if self.count == 2:
                    try:
                        died.touch(exist_ok=False)
                    except FileExistsError:
                        return
                    os._exit(9)

    @contextmanager
    def block():
        client.wait_for_workers(2)
        client.register_plugin(Watcher(), name="watcher")
        watchdog = threading.Timer(180, _thread.interrupt_main)  # a stall must not hang the suite
        watchdog.start()
        try:
            with parallel_config("dask"):
                yield
        except KeyboardInterrupt:
            if watchdog.is_alive():
                raise
            pytest.fail("The cluster stalled.")
        finally:
            watchdog.cancel()
        assert died.exists()

    return block


def cohort(folder, size):
    y = np.arange(150) % 2
    x = np.random.default_rng(0).normal(size=(150, size, 4)).astype(np.float16)
    x[y == 1, 7, 0] += 9
    for number, features in enumerate(x):
        np.save(folder / f"{number:03}.npy", features)
    return SlideBags(sorted(folder.iterdir())), y


def quick():
    return StableMIL(n_landmarks=30, n_starts=3, max_instances=6000, random_state=0)


def test_fitting_and_scoring_slides(on_cluster, tmp_path, monkeypatch):
    def answers():
        model = quick().fit(slides, y)
        return model.decision_function(slides), model.explain(slides[:60])

    slides, y = cohort(tmp_path, 200)
    monkeypatch.setattr(parallel, "_GROUP_ROWS", 6000)
    decisions, table = answers()
    with on_cluster():
        shared = answers()
    assert_array_equal(shared[0], decisions)
    assert_frame_equal(shared[1], table, check_exact=True)


def test_a_worker_keeps_its_slides_to_itself(client):
    assert client.submit(parallel._on_a_dask_worker).result() and not parallel._on_a_dask_worker()


def test_cross_validation(on_cluster, tmp_path):
    def scores(n_jobs):
        table = cross_validate_bags({"ours": quick()}, *data, n_folds=4, n_jobs=n_jobs)
        return table.drop(columns="seconds")

    data = cohort(tmp_path, 8)
    with on_cluster():
        shared = scores(-1)
    assert_frame_equal(shared, scores(1), check_exact=True)


def test_the_runner_builds_on_the_workers(on_cluster, tmp_path):
    def sample(seed):
        return lambda: (np.random.default_rng(seed).normal(size=1000), os.getpid())

    def measure(data, seed):
        return {"mean": data[0].mean(), "at_home": data[1] == home}

    home, methods = os.getpid(), [Method(name, measure) for name in "ab"]
    trials = [Trial("normal", seed, sample(seed), methods) for seed in range(6)]
    trials.append(Trial("unbuildable", 0, lambda: 1 / 0, methods))
    serial = run_trials(trials, tmp_path / "serial.tsv", progress=False)
    with on_cluster():
        shared = run_trials(trials, tmp_path / "shared.tsv", n_jobs=-1, progress=False)
    assert (shared.ran, sorted(shared.failures)) == (12, sorted(serial.failures))
    here, there = (
        read_results(tmp_path / name).set_index(["seed", "method"]).sort_index()
        for name in ("serial.tsv", "shared.tsv")
    )
    assert_frame_equal(there[["mean", "hardware"]], here[["mean", "hardware"]])
    assert here.at_home.all() and not there.at_home.any()
