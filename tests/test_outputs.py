"""No command loses work: not an earlier file, not an hour's fit, not to a signal."""

import errno
import io
import os
import shlex
import signal
import threading
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from stablemil import Bags, write_bags
from stablemil.baselines import MILES, MiFV
from stablemil.cli import app, commands

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")

# Each flag, and the one kind of file that it may replace. The inputs cannot be read, so a refusal
# that came after the start of the work would have the status 1.
FLAGS = {
    "fit in.h5ad -o": "model",
    "predict in.model in.h5ad -o": "results",
    "explain in.model in.h5ad -o": "results",
    "explain in.model in.h5ad --report": "report",
    "explain in.model in.h5ad --obs": "scored cells",
    "evaluate in.h5ad -o": "results",
    "evaluate in.h5ad --predictions": "results",
    "evaluate in.h5ad --report": "report",
    "evaluate in.h5ad --obs": "scored cells",
    "audit in.model in.h5ad -o": "results",
    "audit in.model in.h5ad --instances": "results",
    "audit in.model in.h5ad --report": "report",
    "validate in.model in.h5ad -o": "model",
    "validate in.model in.h5ad --predictions": "results",
    "validate in.model in.h5ad --report": "report",
    "demo -o": "picture",
    "explain in.model in.h5ad --geojson": "folder",
    "embed . -o": "folder",
    "reproduce --results": "folder",
}


def run(command, status=0):
    done = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(command):
    before = contents()
    message = run(command, 2).stderr.splitlines()[-1]
    assert contents() == before
    return message


def name_for(command):
    return "out.h5ad" if command.endswith("--obs") else "out"


@pytest.fixture(scope="module")
def kinds(task, tmp_path_factory):
    """The bytes of a file of each kind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("kinds"))
        coords = np.arange(2 * task.train.bags.n_instances).reshape(-1, 2)
        bags = Bags(list(task.train.bags), coords=coords)
        for name in ("bags.csv", "bags.csv.gz", "bags.npz", "bags.parquet"):
            write_bags(name, bags, task.train.y)
        run("fit bags.csv -m MILES -o model")
        write_bags("new.npz", task.test.bags, task.test.y)
        run("explain model bags.csv -o results --report report")
        pd.DataFrame({"slide": ["a"], "label": [1]}).to_excel("sheet.xlsx")
        Path("headerless").write_text("1,a,0.5\n0,b,0.7\n")
        Path("note").write_text("Ask the laboratory about slide 7.")
        Path("page").write_text("<!doctype html>\n<title>My own page</title>")
        Path("clinical").write_text("bag,risk,stage\na,high,2\n")
        Image.new("RGB", (2, 2)).save("picture", "PNG")
        with h5py.File("slide", "w") as file:
            file["features"] = np.ones((2, 2))
        for name, column in (("cells", "sample"), ("scored cells", "stablemil_score")):
            anndata.AnnData(obs=pd.DataFrame({column: [1.0]}, ["a"])).write_h5ad("a.h5ad")
            Path("a.h5ad").rename(name)
        return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(autouse=True)
def folder(kinds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bags.csv", "new.npz", "model"):
        Path(name).write_bytes(kinds[name])
    for name in ("in.h5ad", "in.model"):
        Path(name).touch()


@pytest.mark.parametrize("command", FLAGS)
def test_a_file_of_another_kind_is_refused(kinds, command):
    for kind in kinds.keys() - {FLAGS[command]}:
        Path(name_for(command)).write_bytes(kinds[kind])
        message = refused(f"{command} {name_for(command)}")
        assert ("is a file" if FLAGS[command] == "folder" else " holds ") in message, kind


@pytest.mark.parametrize("command", [each for each, kind in FLAGS.items() if "in." in each])
def test_an_input_is_refused(command):
    assert "in.h5ad" in refused(f"{command} ./in.h5ad")


@pytest.mark.parametrize("command", [each for each in FLAGS if each.endswith("--obs")])
def test_scored_cells_pass_the_check(kinds, command):
    Path("out.h5ad").write_bytes(kinds["scored cells"])
    assert "out.h5ad" not in run(f"{command} out.h5ad", 1).stderr


@pytest.mark.parametrize(
    "command",
    [
        "fit bags.csv -m MILES -o a",
        "predict model bags.csv -o a.tsv.gz",
        "explain model bags.csv -o a --report b --geojson c/d",
        "evaluate bags.csv -m MeanLogistic --folds 2 -o a --predictions b --report c",
        "audit model bags.csv -o a --instances b --report c",
        "validate model new.npz -o a --predictions b --report c",
    ],
)
def test_a_command_replaces_an_empty_file_and_then_its_own(command):
    Path("a").touch()
    run(command)
    names = set(contents())
    run(command)
    assert set(contents()) == names


@pytest.mark.parametrize(
    ("command", "column"),
    [
        ("predict model new.npz -o", "prediction"),
        ("explain model new.npz -o", "score"),
        ("evaluate bags.csv -m MeanLogistic --folds 2 -o", "accuracy"),
        ("evaluate bags.csv -m MeanLogistic --folds 2 --predictions", "prediction"),
        ("validate model new.npz -o local --predictions", "prediction"),
        ("audit model bags.csv -o", "stake"),
        ("audit model bags.csv --instances", "concept"),
    ],
)
def test_every_table_can_have_standard_output_to_itself(command, column):
    piped = pd.read_csv(io.StringIO(run(f"{command} -").stdout))
    run(f"{command} a.csv")
    written = pd.read_csv("a.csv")
    assert column in piped and "call" not in piped and not Path("-").exists()
    pd.testing.assert_frame_equal(
        *(t.drop(columns="seconds", errors="ignore") for t in (piped, written))
    )


@pytest.mark.parametrize(
    "command",
    [
        "evaluate in.h5ad -o a --predictions ./a",
        "evaluate in.h5ad --report a.h5ad --obs a.h5ad",
        "explain in.model in.h5ad -o a --geojson a/b",
        "explain in.model in.h5ad -o ~/a --report a",
        "audit in.model in.h5ad --instances a --report a",
    ],
)
def test_two_outputs_cannot_share_a_file(command, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert "goes to the same file" in refused(command)


def test_annotations_are_not_replaced_by_scores():
    Path("other.geojson").write_text('{"type":"FeatureCollection","features":[]}')
    run("explain model bags.csv --no-report --geojson .")
    Path("other.geojson").replace("7.geojson")
    assert "7.geojson holds" in refused("explain model bags.csv --geojson .")


def test_embed_does_not_take_a_model_for_damaged_features():
    Path("model").rename("slide.h5")
    assert "slide.h5 holds a saved model" in refused("embed . -o .")


def test_a_picture_needs_a_known_ending():
    assert "png" in refused("demo -o demo.csv")


@pytest.mark.parametrize("command", FLAGS)
def test_a_full_disk_is_found_first(command, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert "No space left" in refused(f"{command} {name_for(command)}")


@posix
@pytest.mark.parametrize("name", ["loop", "dangling", "a" * 300, "model/a"])
def test_a_path_that_leads_nowhere_is_found_first(name):
    Path("loop").symlink_to("loop")
    Path("dangling").symlink_to("nowhere/a")
    assert "--output" in refused(f"fit in.h5ad -o {name}")


@posix
def test_a_device_takes_any_output():
    run(f"predict model bags.csv -o {os.devnull}")


@pytest.fixture(params=["SIGINT", "SIGTERM", "SIGHUP"])
def stop(request):
    """A signal, with the handler that a new program has."""
    number = signal.Signals[request.param]
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    yield number
    assert signal.signal(number, before) == usual


def send(number):
    assert callable(signal.getsignal(number)), "the signal would end the tests"
    signal.raise_signal(number)


@posix
@pytest.mark.parametrize("flags", ["", "--predictions calls.csv"])
def test_a_stopped_comparison_keeps_the_finished_methods(stop, flags, monkeypatch):
    write = commands.write_result

    def signalled_again(table, path, what):
        if path.name == "runs.csv":
            send(stop)
        write(table, path, what)

    monkeypatch.setattr(MiFV, "fit", lambda *_, **__: send(stop))
    monkeypatch.setattr(commands, "write_result", signalled_again)
    done = run(f"evaluate bags.csv -m MILES,MiFV --folds 2 -o runs.csv {flags}", 128 + stop)
    runs = pd.read_csv("runs.csv")
    assert runs["method"].tolist() == ["MILES", "MILES"]
    assert done.stdout.split("\nMILES  ")[-1].split()[5] == f"{runs['accuracy'].mean():.3f}"


def test_a_comparison_stopped_at_once_keeps_the_old_runs(kinds, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    Path("runs.csv").write_bytes(kinds["results"])
    monkeypatch.setattr(MILES, "fit", interrupt)
    run("evaluate bags.csv -m MILES -o runs.csv", 130)
    assert Path("runs.csv").read_bytes() == kinds["results"]


@posix
@pytest.mark.parametrize(
    "command", ["fit bags.csv -m MiFV -o model", "predict model bags.csv -o a"]
)
def test_a_signal_during_a_write_leaves_no_trace(stop, command, monkeypatch):
    before = contents()
    monkeypatch.setattr(os, "fsync", lambda _: send(stop))
    run(command, 128 + stop)
    assert contents() == before


@posix
def test_an_ignored_signal_stays_ignored(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run("predict model bags.csv -o a")
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_command_runs_outside_the_main_thread():
    thread = threading.Thread(target=run, args=["predict model bags.csv -o a"])
    thread.start()
    thread.join()
    assert len(pd.read_csv("a")) == 60
