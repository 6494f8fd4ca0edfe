"""On a real local Dask cluster, results equal the serial ones, although a worker dies midway."""

import _thread
import multiprocessing
import os
import signal
import threading
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from joblib import effective_n_jobs, parallel_config
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from PIL import Image
from sklearn import config_context, get_config
from typer.testing import CliRunner

from stablemil import StableMIL, read_bags, write_bags
from stablemil.cli import app
from stablemil.core import parallel
from stablemil.data.slides import SlideBags
from stablemil.evaluation import audit_model, cross_val_explain, cross_validate_bags, findings
from stablemil.experiments import Method, Trial, read_results, run_trials
from stablemil.images import embed
from stablemil.images.encoders import write_toy_encoder

distributed = pytest.importorskip("distributed", reason="needs the dask extra")


@pytest.fixture(scope="module")
def client():
    import dask

    method = "spawn"
    if "forkserver" in multiprocessing.get_all_start_methods():  # so torch is imported only once
        from multiprocessing import forkserver

        method = "forkserver"
        forkserver.ensure_running()  # before Dask chooses what it preloads
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    settings = {
        "distributed.worker.multiprocessing-method": method,
        # A cluster retires a worker that is absent this long after a death. At the usual 15 s, that
        # can catch one that came back and has just been killed again by a later test.
        "distributed.deploy.lost-worker-timeout": "1h",
    }
    with (
        dask.config.set(settings),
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


@contextmanager
def watched(client, patience=180):
    """A block on the cluster, which fails with the cluster's state if it stalls."""
    done, stalled = threading.Event(), threading.Event()

    def watch():
        # Counted in steps, so that time in which the whole machine stood still does not count.
        if not any(done.wait(1) for _ in range(patience)):
            stalled.set()
            _thread.interrupt_main()

    # A background job ignores SIGINT, and so would ignore the interruption.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        client.wait_for_workers(2)
        with parallel_config("dask"):
            yield
    except KeyboardInterrupt:
        if not stalled.is_set():
            raise
        scheduler = client.cluster.scheduler
        pytest.fail(f"The cluster stalled: {scheduler.workers}, {scheduler.tasks}")
    finally:
        done.set()
        signal.signal(signal.SIGINT, handler)


@pytest.fixture
def on_cluster(client, tmp_path):
    """A block whose work must reach the workers. The first to have two tasks in a state dies."""
    died = tmp_path / "died"

    class Watcher(distributed.WorkerPlugin):
        def __init__(self, state):
            self.state, self.count = state, 0

        def transition(self, key, start, finish, **_):
            if finish == self.state:
                self.count += 1
                if self.count == 2:
                    try:
                        died.touch(exist_ok=False)
                    except FileExistsError:
                        return
                    os._exit(9)

    @contextmanager
    def block(state="executing"):
        with watched(client):
            client.register_plugin(Watcher(state), name="watcher")
            yield
        assert died.exists()

    return block


def test_a_call_has_our_settings_and_its_warnings_come_home(on_cluster):
    def work(x):
        warnings.warn(f"Of {x[0]}.", UserWarning, stacklevel=1)
        return x.sum(), get_config()["working_memory"], effective_n_jobs(None), os.getpid() == home

    home, calls = os.getpid(), [(np.full(10_000, n),) for n in range(4)]  # joblib would scatter
    with on_cluster(), config_context(working_memory=7), pytest.warns(match="Of") as said:
        results = list(parallel.spread(work, calls))
    assert results == [(10_000 * n, 7, 1, False) for n in range(4)]
    assert [str(each.message) for each in said] == [f"Of {n}." for n in range(4)]


@pytest.mark.parametrize(
    ("function", "calls", "error"),
    [
        (str, [(threading.Lock(),)], TypeError),
        (str, [(0,)] * 9 + [(threading.Lock(),)], TypeError),
        (threading.Lock, [()], TypeError),
        (os._exit, [(9,)], ChildProcessError),
    ],
    ids=["unsendable call", "unsendable later call", "unsendable result", "kills every worker"],
)
def test_a_task_that_cannot_be_done_is_an_error_and_no_stall(client, function, calls, error):
    with watched(client), pytest.raises(error):
        list(parallel.spread(function, calls))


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


def test_out_of_fold_evidence(on_cluster, tmp_path, monkeypatch):
    def tables():
        found = cross_val_explain(quick(), *data, n_folds=3)
        assert all(model.screened_ for model in found.models)
        return found.predictions, found.metrics, found.instances

    data = cohort(tmp_path, 100)
    monkeypatch.setattr(findings, "PART_INSTANCES", 6000)
    serial = tables()
    with on_cluster():
        monkeypatch.setattr(StableMIL, "_margins", None)  # so that only workers can predict
        monkeypatch.setattr(StableMIL, "explain", None)
        shared = tables()
    for here, there in zip(serial, shared, strict=True):
        assert_frame_equal(there, here, check_exact=True)


def test_an_audit(on_cluster, tmp_path):
    class Marked(torch.nn.Module):
        def forward(self, bag):
            assert not self.training
            (tmp_path / f"asked by {os.getpid()}").touch()
            return bag[:, 1].max() - 4

    y = np.arange(80) % 2
    x = np.random.default_rng(0).normal(size=(80, 10, 4))
    x[:, 0, 0] += 7 * y
    x[y == (np.arange(80) < 68), 1, 1] += 7
    sites = np.arange(80) // 40
    serial = audit_model(Marked(), x, y, sites=sites)
    with on_cluster():
        shared = audit_model(Marked(), x, y, sites=sites)
    assert len(list(tmp_path.glob("asked by *"))) > 1 and len(shared.shortcuts) == 1
    assert shared.forecast_interval == serial.forecast_interval
    for name in ("concepts", "instances", "sites"):
        assert_frame_equal(getattr(shared, name), getattr(serial, name), check_exact=True)


def test_embedding_resumes_and_passes_over_a_damaged_slide(on_cluster, tmp_path, capsys):
    def run(output, **options):
        with pytest.warns(UserWarning, match="Passed over 'c'"):
            return embed(images, tmp_path / output, toy, 32, None, **options)

    pytest.importorskip("timm", reason="needs the images extra")
    (images := tmp_path / "images").mkdir()
    for seed, name in enumerate("abcdef"):
        pixels = np.random.default_rng(seed).integers(200, size=(64, 96, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(images / f"{name}.png")
    (images / "c.png").write_text("The copy failed.")
    toy = write_toy_encoder(tmp_path / "toy")
    serial = run("here", progress=False)
    embed(images / "f.png", tmp_path / "there", toy, 32, None, progress=False)
    with on_cluster("memory"):  # it dies with a file written, and the news of that unsent
        shared = run("there")
    assert (shared.kept, shared.failed) == (["f"], serial.failed)
    assert "6/6" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path / "there")) == [f"{name}.h5" for name in "abdef"]
    here, there = (read_bags(tmp_path / name)[0] for name in ("here", "there"))
    assert_array_equal(np.stack(list(there)), np.stack(list(here)))


def test_a_command_takes_a_scheduler(client, on_cluster, tmp_path):
    def calls(*flags):
        path = tmp_path / f"{len(flags)}.csv"
        words = ["evaluate", tmp_path / "bags.csv", "-m", "MeanLogistic", "--predictions", path]
        done = CliRunner().invoke(app, [*map(str, words), *flags])
        return done.exit_code, path.exists() and path.read_text()

    slides, y = cohort(tmp_path, 8)
    write_bags(tmp_path / "bags.csv", slides, y)
    address = client.scheduler.address
    with on_cluster(), parallel_config("sequential"):
        shared = calls("--scheduler", address)
    assert shared == calls() and shared[0] == 0
    assert calls("--scheduler", address, "--jobs", "2") == (2, False)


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
