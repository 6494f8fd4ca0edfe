import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import stablemil
from stablemil import __version__
from stablemil.baselines import MILES, MiGraph
from stablemil.experiments import STUDIES, Method, Outcome, Trial, read_results, run_trials, runner
from stablemil.experiments.runner import code_commit, fingerprint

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
    assert row[["profile", "version", "commit"]].tolist() == ["cpu", __version__, code_commit()]
    assert row.hardware and row.seconds >= 0


def git(folder, *arguments):
    settings = "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
    return subprocess.check_output(["git", *settings, *arguments], cwd=folder, text=True)


def commit_all(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")
    return git(folder, "rev-parse", "HEAD")[:12]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder that the package seems to lie in, with the runner's notebook beside it."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)  # a hook's would point at the real repository
    root = tmp_path / "project"
    for name in ("stablemil/__init__.py", "nbs/experiments/01_runner.ipynb"):
        (root / name).parent.mkdir(parents=True)
        (root / name).touch()
    monkeypatch.setattr(stablemil, "__file__", str(root / "stablemil/__init__.py"))
    return root


@pytest.mark.parametrize(
    ("changed", "mark"),
    [("results.tsv", ""), ("stablemil/__init__.py", "-dirty"), ("stablemil/new.py", "-dirty")],
)
def test_the_commit_is_marked_if_the_package_has_changed(project, changed, mark):
    head = commit_all(project)
    (project / changed).write_text("changed")
    assert code_commit.__wrapped__() == head + mark


def test_another_repository_does_not_lend_its_commit(project):
    commit_all(project.parent)
    assert code_commit.__wrapped__() == __version__
    shutil.rmtree(project / "nbs")  # as after `pip install --target .`
    commit_all(project)
    assert code_commit.__wrapped__() == __version__


def test_without_git_the_version_stands_in(project, monkeypatch):
    commit_all(project)
    monkeypatch.setenv("PATH", "")
    assert code_commit.__wrapped__() == __version__


@pytest.mark.parametrize(("rerun", "n_old"), [(False, 4), (True, 2)])
def test_a_file_without_commits_opens_whole_and_resumes(tmp_path, rerun, n_old):
    path = Path(shutil.copy(Path(__file__).parent / "saved_results/without_commit.tsv", tmp_path))
    old = read_results(path)
    assert old.value.tolist() == [6, 3, 10, 4]
    assert set(old.commit) == {""}
    run(trials(), path, methods=["max"], rerun=rerun)
    run(trials(), path)
    assert stored(path) == EVERY_RUN
    runs = read_results(path)
    assert runs.commit.tolist() == [""] * n_old + [code_commit()] * (6 - n_old)
    assert runs.iloc[0].equals(old.iloc[0])


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Adds a line to a module, in a copy of the package that the fingerprints then read."""
    copy = shutil.copytree(Path(stablemil.__file__).parent, tmp_path / "stablemil")
    monkeypatch.setattr(stablemil, "__file__", str(copy / "__init__.py"))
    parsed = runner._parsed
    overrides = {}
    monkeypatch.setattr(runner, "_parsed", lambda name: overrides.get(name) or parsed(name))

    def add(module, line):
        name = f"stablemil.{module}"
        parsed(name)  # so that the cache holds it as it was
        with (copy / f"{module.replace('.', '/')}.py").open("a") as file:
            file.write(f"\n{line}\n")
        overrides[name] = parsed.__wrapped__(name)
        runner._digest.cache_clear()

    yield add
    runner._digest.cache_clear()


@pytest.mark.parametrize(
    ("module", "line", "changed"),
    [
        ("baselines.svms", "# a comment", set()),
        ("cli.console", "WIDTH = 1", set()),
        ("experiments.tables", "DIGITS = 1", set()),
        ("baselines.svms", "WIDTH = 1", {"miGraph", "MICS"}),
        ("stable.settings", "FOLDS = 1", {"StableMIL"}),
        ("data.shifts", "SIZE = 1", {"miGraph", "MICS", "MILES", "StableMIL"}),
        ("core.estimator", "SIZE = 1", {"miGraph", "MICS", "MILES", "StableMIL"}),
    ],
)
def test_a_fingerprint_follows_the_code_of_the_method_and_of_its_task(edit, module, line, changed):
    trial = STUDIES["table1"].trials("cpu")[0]
    methods = [m for m in trial.methods if m.name in ("miGraph", "MICS", "MILES", "StableMIL")]

    def fingerprints():
        return {(m.name, fingerprint(trial.build, m.measure, *m.uses)) for m in methods}

    before = fingerprints()
    edit(module, line)
    assert {name for name, _ in fingerprints() - before} == changed


def test_every_method_of_every_study_names_its_code():
    assert all(m.uses for study in STUDIES.values() for t in study.trials("cpu") for m in t.methods)


def test_a_task_that_is_skipped_for_one_source_runs_for_another(path):
    both = [replace(t, settings={"source": source}) for t in trials() for source in "ab"]
    assert run(both, path) == Outcome(ran=12)
    assert run(both, path, skip=["range of a"], rerun=True) == Outcome(ran=6)
    assert read_results(path).source.tolist() == ["a"] * 6 + ["b"] * 6
    assert run(both, path, skip=["range"], rerun=True) == Outcome()
    assert len(read_results(path)) == 12


def test_runs_of_changed_code_are_set_aside_whole_and_done_again(path, edit):
    methods = [replace(m, uses=[kind]) for m, kind in zip(METHODS, (MILES, MiGraph), strict=True)]
    run(trials(), path, methods=["sum"])  # as stored by a release that had no fingerprints
    assert run(trials(methods), path) == Outcome(ran=6)
    assert run(trials(methods), path) == Outcome(kept=6)
    before = read_results(path).query("method == 'max'").reset_index(drop=True)
    edit("baselines.svms", "WIDTH = 1")
    assert run(trials(methods), path, skip=["range"]) == Outcome()
    assert run(trials(methods, seeds=2), path) == Outcome(ran=2, kept=2)
    assert stored(path) == [each for each in EVERY_RUN if each != ("max", 2)]
    aside = read_results(path.with_suffix(".outdated.tsv"))
    assert aside.method.tolist() == ["sum"] * 3 + ["max"] * 3
    assert aside[3:].reset_index(drop=True).equals(before)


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
