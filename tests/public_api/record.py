"""Record what the package promises in `promised.json`.

Run it as `python tests/public_api/record.py` after adding to the API. It refuses a break, unless
it is given `--break`. The upgrade step then goes in CHANGELOG.md.
"""

import inspect
import json
import re
import sys
import warnings
from dataclasses import MISSING
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path, PurePath

import numpy as np
import pandas as pd
import typer
from sklearn.base import BaseEstimator
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

from stablemil import BagClassifier, Bags, InstanceTransformer, StableMIL, evaluation, read_bags
from stablemil.baselines import MeanLogistic
from stablemil.cli import app
from stablemil.data.files.request import Request
from stablemil.experiments import read_results

FILE = Path(__file__).with_name("promised.json")
RESULTS = Path(__file__).parents[2] / "results/cpu/table1.tsv"
PARTS = (
    "",
    ".baselines",
    ".data",
    ".data.files",
    ".deep",
    ".evaluation",
    ".images",
    ".experiments",
)
PACKAGES = [f"stablemil{part}" for part in PARTS]
QUICK = {"n_starts": 3, "n_landmarks": 20, "n_trees": 10, "epochs": 1, "random_state": 0}
ON_THE_API_PAGE = {"classes_", "n_features_in_", "neg_label_", "pos_label_"}


def public():
    modules = map(import_module, PACKAGES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def estimators():
    kinds = {name: value for name, value in public().items() if inspect.isclass(value)}
    return {
        name: kind
        for name, kind in kinds.items()
        if issubclass(kind, BaseEstimator) and not inspect.isabstract(kind)
    }


def sample(n_classes=2):
    """Bags of four instances, their labels, and which instances are causes."""
    y = np.arange(12 * n_classes) % n_classes
    x = np.random.default_rng(0).normal(size=(len(y), 4, 3))
    x[:, 0, :2] += np.array([(0, 0), (6, 0), (0, 6)])[y]
    return Bags(x), y, np.outer(y > 0, [True, False, False, False])


@cache
def fitted(kind, n_classes=2):
    bags, y, causes = sample(n_classes)
    model = kind(StandardScaler()) if kind is InstanceTransformer else kind()
    model.set_params(**{name: QUICK[name] for name in model.get_params() if name in QUICK})
    if getattr(model, "outcome_", None) == "survival":
        y = pd.DataFrame({"time": 2.0 - y, "event": True})
    extras = {"instance_labels": causes} if has_fit_parameter(model, "instance_labels") else {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.fit(bags, y, **extras)


def has_signature(value):
    return callable(value) and not (inspect.isclass(value) and issubclass(value, BaseException))


def parameters(value):
    """As in a signature: `=` marks those with a default, and `*` the start of the keywords."""
    if not has_signature(value):
        return ""
    signature = inspect.signature(value)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=").replace(",", "")


def spelled(default):
    if isinstance(default, Enum):
        return repr(default.value)
    return repr(default.as_posix() if isinstance(default, PurePath) else default)


def defaults(value):
    if not has_signature(value):
        return {}
    given = inspect.signature(value).parameters.values()
    found = {each.name: each.default for each in given if each.default is not each.empty}
    for name, field in getattr(value, "__dataclass_fields__", {}).items():
        if name in found and field.default_factory is not MISSING:
            found[name] = field.default_factory()
    return {name: spelled(default) for name, default in found.items()}


def our_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("stablemil")]


def members(kind):
    """What a class has from this package, and not from scikit-learn or Python."""
    names = {name for base in our_bases(kind) for name in vars(base) if not name.startswith("_")}
    fields = getattr(kind, "__dataclass_fields__", {})
    names -= {*fields, "pos_label"}  # these are parameters
    if kind in estimators().values():  # a class can list a method that its instances lack
        names = {name for name in names if hasattr(fitted(kind), name)}
    return sorted(name for name in names if not name.endswith(("_", "_request")))


def documented_attributes(kind):
    owners = [*our_bases(kind), *(getattr(kind, name) for name in members(kind))]
    text = " ".join(owner.__doc__ or "" for owner in owners)
    names = set(re.findall(r"`([a-z]\w*_)`", text))
    return sorted(names | ON_THE_API_PAGE if issubclass(kind, BagClassifier) else names)


def tables():
    """What each call that gives a table returns. `evaluate_fitted` gives one row, as a dict."""
    bags, y, causes = sample()
    placed = Bags(list(bags), coords=np.zeros((bags.n_instances, 2)), instance_ids=range(96))
    model = fitted(StableMIL)
    methods = {"strict": MeanLogistic(C=0.1), "loose": MeanLogistic(C=10.0)}
    folds = evaluation.cross_validate_bags(methods, bags, y, instance_labels=causes, n_folds=2)
    sites = evaluation.leave_one_site_out(methods, bags, y, sites=np.arange(len(y)) // 12)
    tests = evaluation.paired_tests(folds, "strict")
    study = evaluation.cross_val_explain(
        methods["loose"], bags, y, sites=np.arange(len(y)) // 12, n_folds=2
    )
    checked = evaluation.validate(model, [bag + 0.01 for bag in bags], y)
    audit = evaluation.audit_model(model, bags, y, sites=np.arange(len(y)) // 12)
    found = {
        **{
            f"OutOfFold.{name}": getattr(study, name)
            for name in ("predictions", "instances", "metrics")
        },
        **{
            f"Validation.{name}": getattr(checked, name)
            for name in ("predictions", "metrics", "calibration")
        },
        **{f"Audit.{name}": getattr(audit, name) for name in ("concepts", "instances", "sites")},
        "StableMIL.explain": model.explain(bags),
        "StableMIL.explain, with ids and coordinates": model.explain(placed),
        "StableMIL.explain, with three classes": fitted(StableMIL, 3).explain(bags),
        "cross_validate_bags": folds,
        "evaluate_fitted": evaluation.evaluate_fitted(model, bags, y, causes, keep_seen=True),
        "leave_one_site_out": sites,
        "paired_tests": tests,
        "read_results": read_results(RESULTS),
        "summarize": evaluation.summarize(folds),
        "win_tie_loss": evaluation.win_tie_loss(tests),
        "worst_site": evaluation.worst_site(sites),
    }
    for kind in estimators().values():
        for name in documented_attributes(kind):
            value = getattr(fitted(kind), name, None)
            if isinstance(value, pd.DataFrame):
                found[f"{kind.__name__}.{name}"] = value
    return found


def reading_options():
    return [name for name in Request.__annotations__ if f"`{name}`" in read_bags.__doc__]


def reading_defaults():
    """`read_bags` hands its options to a `Request`, which holds their defaults."""
    given = defaults(Request)
    return {f"stablemil.read_bags({name}=)": given[name] for name in reading_options()}


def public_with_members():
    found = public()
    for name, value in public().items():
        if inspect.isclass(value):
            found |= {f"{name}.{member}": getattr(value, member) for member in members(value)}
    return found


def flags():
    """The default of each flag of each command."""
    return {
        f"stablemil {name} {flag}": "required" if option.required else spelled(option.default)
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        for flag in option.opts
        if flag.startswith("-")
    }


def current():
    values = public_with_members()
    names = {name: parameters(value) for name, value in values.items()}
    attributes = [name for name in vars(Bags([[[0]]])) if not name.startswith("_")]
    names |= {f"stablemil.Bags.{name}": "" for name in attributes}
    names |= {f"stablemil.data.files.read_file({name}=)": "" for name in reading_options()}
    return {
        "names": names,
        "flags": flags(),
        "defaults": {
            f"{name}({parameter}=)": default
            for name, value in values.items()
            for parameter, default in defaults(value).items()
        }
        | reading_defaults(),
        "attributes": {
            name: " ".join(a for a in documented_attributes(kind) if hasattr(fitted(kind), a))
            for name, kind in estimators().items()
        },
        "columns": {name: " ".join(table.keys()) for name, table in tables().items()},
    }


def breaks(promised, now):
    """Could a call that fitted the `promised` parameters fail, or mean something else, `now`?"""
    old, new = promised.split(), now.split()
    if any(name not in new and f"{name}=" not in new for name in old if name != "*"):
        return True
    if any(name not in old and name[0] != "*" and name[-1] != "=" for name in new):
        return True
    old, new = (names.replace("=", "").partition("*")[0].split() for names in (promised, now))
    return new[: len(old)] != old


def loses_or_reorders(promised, now):
    old = promised.split()
    return [name for name in now.split() if name in old] != old


BREAKS = {
    "names": breaks,
    "flags": str.__ne__,
    "defaults": str.__ne__,
    "attributes": loses_or_reorders,
    "columns": loses_or_reorders,
}


def broken(promised, now):
    return [
        f"{part}: {name}"
        for part, is_break in BREAKS.items()
        for name, was in promised[part].items()
        if name not in now[part] or is_break(was, now[part][name])
    ]


if __name__ == "__main__":
    now = current()
    if "--break" not in sys.argv and (names := broken(json.loads(FILE.read_text()), now)):
        raise SystemExit(f"These promises would be broken: {', '.join(names)}")
    FILE.write_text(json.dumps(now, indent=0, sort_keys=True) + "\n")
