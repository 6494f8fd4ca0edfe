"""Record the public names, their parameters and the commands' flags in `promised.json`.

Run it as `python tests/public_api/record.py` after adding to the API. It only ever adds.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path
from typing import get_args

import typer

from stablemil import Bags, read_bags
from stablemil.cli import app

FILE = Path(__file__).with_name("promised.json")
PARTS = ("", ".baselines", ".data", ".data.files", ".deep", ".evaluation", ".experiments")
PACKAGES = [f"stablemil{part}" for part in PARTS]


def parameters(value):
    """As in a signature: `=` marks those with a default, and `*` the start of the keywords."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return ""
    signature = inspect.signature(value)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=").replace(",", "")


def members(kind):
    """What a class has from this package, and not from scikit-learn or Python."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("stablemil")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    fields = getattr(kind, "__dataclass_fields__", {})
    names -= {*fields, "pos_label"}  # these are parameters
    return sorted(name for name in names if not name.endswith(("_", "_request")))


def reading_options():
    (options,) = get_args(inspect.signature(read_bags).parameters["options"].annotation)
    return options.__annotations__


def current():
    found = {}
    for package in PACKAGES:
        for name in import_module(package).__all__:
            value = getattr(import_module(package), name)
            found[f"{package}.{name}"] = parameters(value)
            for member in members(value) if inspect.isclass(value) else ():
                found[f"{package}.{name}.{member}"] = parameters(getattr(value, member))
    attributes = [name for name in vars(Bags([[[0]]])) if not name.startswith("_")]
    found |= {f"stablemil.Bags.{name}": "" for name in attributes}
    found |= {f"stablemil.data.files.read_file({name}=)": "" for name in reading_options()}
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            found |= {f"stablemil {name} {flag}": "" for flag in option.opts if flag[0] == "-"}
    return found


def breaks(promised, now):
    """Could a call that fitted the `promised` parameters fail, or mean something else, `now`?"""
    old, new = promised.split(), now.split()
    if any(name not in new and f"{name}=" not in new for name in old if name != "*"):
        return True
    if any(name not in old and name[0] != "*" and name[-1] != "=" for name in new):
        return True
    old, new = (names.replace("=", "").partition("*")[0].split() for names in (promised, now))
    return new[: len(old)] != old


def broken(promised, now):
    return [name for name, was in promised.items() if name not in now or breaks(was, now[name])]


if __name__ == "__main__":
    now = current()
    if FILE.exists() and (names := broken(json.loads(FILE.read_text()), now)):
        raise SystemExit(f"These promises would be broken: {', '.join(names)}")
    FILE.write_text(json.dumps(now, indent=0, sort_keys=True) + "\n")
