import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch

from stablemil import __version__
from stablemil.experiments import Method, Outcome, Trial, read_results, run_trials

run = partial(run_trials, progress=False)
METHODS = [
    Method("sum", lambda x, seed: {"value": x.sum()}),
    Method("max", lambda x, seed: {"value": x.max()}, {"note": 'a\t"b"\n'}),
]


def trials(methods=METHODS, seeds=3, built=None):
    def build(seed):
        if built is not None:
            built.append(seed)
        return np.arange(4.0) + seed

    return [Trial("range", seed, partial(build, seed), methods, {"n": 4}) for seed in range(seeds)]


def stored(path):
    """(method, seed) of each line, so that a repeated run shows."""
    lines = path.read_text().splitlines()[1:]
    return sorted((line.split("\t")[2], int(line.split("\t")[4])) for line in lines)


EVERY_RUN = [(name, seed) for name in ("max", "sum") for seed in range(3)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "study.tsv"


def test_a_row_describes_its_run(path):
    assert run(trials(), path, profile="cpu") == Outcome(ran=6)
    row = read_results(path).iloc[-1]
    assert row[["study", "task", "method", "seed"]].tolist() == ["study", "range", "max", 2]
    assert row[["n", "note", "value"]].tolist() == [4, 'a\t"b"\n', 5]
    assert row[["profile", "version"]].tolist() == ["cpu", __version__]
    assert row.hardware and row.seconds >= 0


def test_a_trial_is_built_once_and_only_if_needed(path):
    built = []
    run(trials(seeds=2, built=built), path)
    assert run(trials(built=built), path) == Outcome(ran=2, kept=4)
    assert built == [0, 1, 2]


def test_a_file_cut_at_any_point_resumes(path):
    run(trials(), path)
    whole, values = path.read_bytes(), read_results(path).value.tolist()
    header = whole.index(b"\n") + 1
    for cut in (0, 7, header - 1, header, header + 1, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:cut])
        kept = max(0, whole[:cut].count(b"\n") - 1)
        assert len(read_results(path)) == kept
        assert run(trials(), path) == Outcome(ran=6 - kept, kept=kept)
        assert stored(path) == EVERY_RUN
        assert read_results(path).value.tolist() == values


def test_damage_is_named_and_left_alone(path):
    run(trials(), path)
    damaged = path.read_bytes().replace(b'{"value":10.0}', b'{"value":')
    for content, message in ((damaged, "Line 4 of"), (b"my notes\n", "not a results file")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            run(trials(), path, rerun=True)
        assert path.read_bytes() == content


def test_rerun_replaces_only_the_chosen_method(path):
    run(trials(), path)
    changed = [Method(method.name, lambda x, seed: {"value": -1}) for method in METHODS]
    assert run(trials(changed), path, methods=["max"], rerun=True) == Outcome(ran=3)
    assert stored(path) == EVERY_RUN
    values = read_results(path).groupby("method").value.agg(list)
    assert values.to_dict() == {"max": [-1] * 3, "sum": [6, 10, 14]}


def test_failures_lose_nothing_else_and_are_retried(path):
    fragile = Method("max", lambda x, seed: {"value": 1 / (seed - 1)})
    unbuildable = Trial("absent", 0, lambda: {}["data"], METHODS)
    outcome = run([unbuildable, *trials([fragile, METHODS[0]])], path)
    assert (outcome.ran, len(outcome.failures)) == (5, 3)
    assert "max on range, seed 1" in outcome.failures[-1]
    assert "ZeroDivisionError" in outcome.failures[-1]
    mended = Method("max", METHODS[1].measure)
    assert run(trials([mended, METHODS[0]]), path) == Outcome(ran=1, kept=5)


def test_runs_that_a_file_could_not_tell_apart_are_refused(path):
    with pytest.raises(ValueError, match="told apart"):
        run(trials() * 2, path)
    with pytest.raises(ValueError, match="tabs"):
        run(trials([Method("a\tb", METHODS[0].measure)]), path)


def test_progress_goes_to_standard_error(path, capsys):
    run_trials(trials(), path)
    printed = capsys.readouterr()
    assert "6/6" in printed.err
    assert not printed.out


@pytest.mark.parametrize("jobs", [1, 2])
def test_every_run_has_one_thread(path, jobs):
    def measure(x, seed):
        return {"value": x.sum(), "threads": torch.get_num_threads(), "process": os.getpid() % 9973}

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert run(trials([Method("sum", measure)]), path, n_jobs=jobs) == Outcome(ran=3)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    runs = read_results(path).sort_values("seed")
    assert runs.value.tolist() == [6, 10, 14]
    assert set(runs.threads) == {1}
    assert (set(runs.process) == {os.getpid() % 9973}) == (jobs == 1)


HANGS_IN_THE_FOURTH_RUN = """
import sys, time
from pathlib import Path
from stablemil.experiments import Method, Trial, run_trials

def hang(x, seed):
    if seed == 1:
        Path(sys.argv[1]).with_suffix(".hung").touch()
        time.sleep(300)
    return {"value": -1}

methods = [Method("sum", lambda x, seed: {"value": -1}), Method("max", hang)]
run_trials([Trial("range", seed, list, methods, {"n": 4}) for seed in range(3)], sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_study_resumes_without_losing_or_repeating_a_run(path):
    with subprocess.Popen([sys.executable, "-c", HANGS_IN_THE_FOURTH_RUN, path]) as child:
        deadline = time.monotonic() + 120
        while child.poll() is None and time.monotonic() < deadline:
            if path.with_suffix(".hung").exists():
                break
            time.sleep(0.05)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    methods = [Method(method.name, method.measure) for method in METHODS]
    assert run(trials(methods), path) == Outcome(ran=3, kept=3)
    assert stored(path) == EVERY_RUN
    assert read_results(path).value.tolist() == [-1, -1, -1, 4, 14, 5]
