import subprocess
import sys

import numpy as np
from matplotlib.image import imread

from stablemil import StableMIL
from stablemil.experiments import demo_task


def stablemil(*arguments, cwd=None, options=()):
    command = [sys.executable, *options, "-c", "from stablemil.cli import main; main()", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_the_demo_prints_a_table_and_saves_a_picture(tmp_path):
    done = stablemil("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [line.rsplit(maxsplit=2) for line in done.stdout.splitlines()[-4:]]
    assert [name for name, *_ in rows] == ["miFV", "MILES", "StableMIL (paper)", "StableMIL"]
    assert float(rows[-1][-1]) > 95
    assert "Training" in done.stderr
    assert imread(tmp_path / "stablemil-demo.png")[..., :3].std() > 0.05


def test_a_missing_folder_is_a_message_and_not_a_traceback(tmp_path):
    done = stablemil("demo", "-o", "nowhere/demo.png", cwd=tmp_path)
    assert done.returncode == 2
    assert "no folder nowhere" in done.stderr
    assert "Traceback" not in done.stderr


def test_help_imports_nothing_heavy():
    done = stablemil("--help", options=["-X", "importtime"])
    assert "demo" in done.stdout
    assert "typer" in done.stderr
    assert [name for name in ("torch", "sklearn", "pandas") if name in done.stderr] == []


def test_info_on_a_table_does_not_wait_for_torch(tmp_path):
    (table := tmp_path / "bags.csv").write_text("bag,label,a\n1,0,1\n1,0,2\n2,1,3\n2,1,1\n")
    command = [sys.executable, "-X", "importtime", "-c", "from stablemil.cli import main; main()"]
    done = subprocess.run([*command, "info", table], capture_output=True, text=True, check=True)
    assert "Instances" in done.stdout and "pandas" in done.stderr
    assert "torch" not in done.stderr


def test_the_default_survives_the_shift_for_every_digit():
    scores = []
    for digit in range(10):
        task = demo_task(digit, seed=digit)
        model = StableMIL(random_state=digit).fit(task.train.bags, task.train.y)
        scores.append(model.score(task.test.bags, task.test.y))
    assert np.mean(scores) >= 0.95
