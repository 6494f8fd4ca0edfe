"""Every estimator comes back from its file unchanged, and no other file gets in."""

import datetime
import decimal
import importlib
import inspect
import json
import pickle
import pkgutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import make
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import has_fit_parameter

import stablemil
from stablemil import Bags, StableMIL, instance_effects, load
from stablemil.baselines import MILES, MiFV
from stablemil.core import saving
from stablemil.core.estimator import BagEstimator
from stablemil.core.saving import Packer, Unpacker
from stablemil.stable.likelihood import WEAK


def all_estimators():
    modules = pkgutil.walk_packages(stablemil.__path__, "stablemil.")
    return {
        name: kind
        for module in modules
        for name, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        if issubclass(kind, BagEstimator) and not inspect.isabstract(kind) and name[0] != "_"
        if "random_state" in kind().get_params()  # or it is only a part of another
        if not has_fit_parameter(kind, "instance_labels")  # yardsticks, not methods
    }


ESTIMATORS = all_estimators()


def assert_same(a, b):
    """Equal in type and value, all the way down."""
    assert type(a) is type(b)
    if isinstance(a, BagEstimator):
        assert_same(a.get_params(deep=False), b.get_params(deep=False))
        assert_same(saving.saved_state(a), saving.saved_state(b))
    elif isinstance(a, dict):
        assert a.keys() == b.keys()
        assert_same([a[key] for key in a], [b[key] for key in a])
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, np.ndarray | np.generic):
        assert_array_equal(a, b, strict=True)
    elif hasattr(a, "__dataclass_fields__"):
        assert_same(vars(a), vars(b))
    else:
        assert repr(a) == repr(b)


def assert_same_model(model, loaded, bags):
    assert_same(model, loaded)
    for method in ("predict", "predict_proba", "decision_function", "instance_scores"):
        if hasattr(model, method):
            assert_same(getattr(model, method)(bags), getattr(loaded, method)(bags))
    if hasattr(model, "explain"):
        pd.testing.assert_frame_equal(model.explain(bags), loaded.explain(bags), check_exact=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saving") / "model.stablemil"


def round_trip(model, path, **options):
    model.save(path)
    return load(path, **options)


@cache
def small_model():
    return MiFV(pos_label="cancer", random_state=0).fit(*make.training_bags(2))


@pytest.fixture(scope="module")
def saved(path):
    small_model().save(path)
    return path.read_bytes()


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", sorted(ESTIMATORS))
def test_every_estimator_comes_back_exactly(name, n_classes, path):
    model = make.fit_small(ESTIMATORS[name], n_classes)
    loaded = round_trip(model, path)
    assert loaded.feature_names_in_.tolist() == ["size", "shape", "stain"]
    bags = make.training_bags(n_classes)[0][:8]
    if model.covariates_ is not None:
        bags.covariates = make.covariates(8)
    assert_same_model(model, loaded, bags)
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first


FILES = sorted(path.stem for path in make.FOLDER.glob("*.stablemil"))


def stored(name):
    expected = json.loads((make.FOLDER / f"{name}.json").read_text())
    return load(make.FOLDER / f"{name}.stablemil"), expected.pop("bags"), expected


# The stored answers that were wrong. A test below says what each was, and what it is now.
CORRECTED = {
    "MiFV-noise-3-classes": {"predict", "predict_proba", "decision_function"},
    "StableMIL-3-classes": {"predict_proba"},
    "StableMIL-subtypes": {"predict_proba", "decision_function", "instance_effects"},
    "StableMIL-both": {"role"},
    "StableMIL-many": {"role"},
    "StableMIL-unresolved": {"role"},
}
ROUNDING = {"rtol": 1e-4, "atol": 1e-4}


def agree(found, expected):
    if np.shape(found) != np.shape(expected):
        return False
    are_numbers = np.asarray(expected).dtype.kind == "f"
    return np.allclose(found, expected, **ROUNDING) if are_numbers else found == expected


@pytest.mark.parametrize("name", FILES)
def test_files_from_earlier_releases_predict_as_they_did(name):
    model, bags, expected = stored(name)
    found = make.outputs(model, bags)
    changed = {output for output, values in expected.items() if not agree(found[output], values)}
    assert changed == CORRECTED.get(name, set())


def own_margins(model, bags):
    return np.column_stack([model.for_class(c).decision_function(bags) for c in model.pos_label_])


def test_an_earlier_svm_of_noise_no_longer_leans_to_the_class_with_no_cause():
    model, bags, expected = stored("MiFV-noise-3-classes")
    own = own_margins(model, bags)
    assert_allclose(np.c_[own, -own.max(axis=1)], expected["decision_function"], **ROUNDING)
    assert_allclose(softmax(np.c_[own, 0 * own[:, 0]], 1), expected["predict_proba"], **ROUNDING)
    assert np.mean(expected["predict_proba"], axis=0)[2] > 0.39

    chances = np.c_[expit(2 * own), 1 - expit(2 * own).sum(axis=1)]
    assert_allclose(model.predict_proba(bags), chances)
    assert_allclose(model.decision_function(bags)[:, :2], np.log(chances[:, :2] / chances[:, 2:]))
    assert expected["predict"].count("normal") == 2
    assert model.predict(bags).tolist() == ["cancer"] * 4
    noise = np.random.default_rng(1).normal(size=(300, *np.shape(bags)[1:]))
    assert_allclose(model.predict_proba(noise).mean(axis=0), 1 / 3, atol=0.04)


def test_saved_classes_that_all_have_a_cause_share_out_their_own_models_chances():
    model, bags, expected = stored("StableMIL-3-classes")
    own = own_margins(model, bags)
    assert_allclose(softmax(own, axis=1), expected["predict_proba"], **ROUNDING)
    assert_allclose(model.predict_proba(bags), expit(own) / expit(own).sum(axis=1, keepdims=True))


def test_saved_classes_keep_their_own_margins_and_effects_follow_the_joined_ones():
    model, bags, expected = stored("StableMIL-subtypes")
    own, hosts, candidates = own_margins(model, bags), bags[::2], np.concatenate(bags)
    treated = [[np.r_[host, [each]] for host in hosts] for each in candidates]
    assert_allclose(np.c_[-own.max(axis=1), own], expected["decision_function"], **ROUNDING)
    assert_allclose(softmax(np.c_[0 * own[:, 0], own], 1), expected["predict_proba"], **ROUNDING)
    as_it_was = [own_margins(model, each).max(axis=1).mean() for each in treated]
    assert_allclose(as_it_was, expected["instance_effects"], **ROUNDING)

    chances = model.predict_proba(bags)
    assert_allclose(model.decision_function(bags)[:, 1:], np.log(chances[:, 1:] / chances[:, :1]))
    joined = [model.decision_function(each)[:, 1:].max(axis=1).mean() for each in treated]
    assert_allclose(instance_effects(model, candidates, hosts, "decision"), joined, **ROUNDING)


def changed_roles(name):
    """The model, its table with the role that `was` stored, and the rows where the two differ."""
    model, bags, expected = stored(name)
    table = model.explain(bags).assign(was=expected["role"])
    return model, table, table.query("role != was")


def test_a_saved_cause_that_could_be_a_confounder_is_said_to_be():
    model, table, changed = changed_roles("StableMIL-unresolved")
    assert "could not be told from a confounder" in model.describe()
    assert changed.index.equals(table.query("was == 'cause'").index)
    assert changed.role.tolist() == ["cause or confounder"] * 18


def test_a_saved_cause_on_which_the_fold_models_disagree_is_none():
    _, _, changed = changed_roles("StableMIL-both")
    assert changed[["was", "role"]].to_dict("index") == {3: {"was": "cause", "role": "unrelated"}}
    assert changed.stability[3] < 1


def test_a_saved_model_at_chance_gives_no_roles():
    model, table, changed = changed_roles("StableMIL-many")
    assert model.trust_ < WEAK and set(table.role) == {"unrelated"}
    assert changed.was.value_counts().to_dict() == {"background": 13, "cause": 5}


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("StableMIL")])
def test_a_converted_model_is_saved_and_loaded_again(name, path):
    model, bags, _ = stored(name)
    bags = Bags(bags, covariates=make.covariates(len(bags)))
    assert_same_model(model, round_trip(model, path), bags)


def test_saved_classes_get_their_own_models_chances_and_the_healthy_one_the_rest():
    model, _, _ = stored("StableMIL-subtypes")
    bags = np.random.default_rng(0).normal(1, 1.5, size=(200, 12, 3))
    own = np.column_stack([model.for_class(c).predict_proba(bags)[:, 1] for c in (1, 2)])
    leave_some = own.sum(axis=1) < 0.9
    assert (own[leave_some].min(axis=1) > 0.02).any()
    assert_allclose(model.predict_proba(bags)[leave_some, 1:], own[leave_some])


def test_every_estimator_has_such_a_file():
    saved = {path.stem for path in make.FOLDER.glob("*.stablemil")}
    assert ESTIMATORS.keys() | make.MODELS.keys() <= saved, (
        "add it to loading.CLASSES and run make.py"
    )


@pytest.mark.parametrize(
    "names",
    [
        np.array([-1, 1], dtype=np.int8),
        np.array([False, True]),
        np.array([0.5, 2.5], dtype=np.float32),
        np.array(["gesund", "Tumör 癌"]),
        np.array(["a", "b"], dtype=object),
        np.array([b"no", b"yes"]),
        np.array(["2020-01-01", "2021-01-01"], dtype="datetime64[D]"),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([decimal.Decimal("0.1"), decimal.Decimal("0.2")]),
    ],
    ids=lambda names: str(names[1]),
)
def test_labels_keep_their_type(names, path):
    bags, y = make.training_bags(2)
    model = MiFV(pos_label=names[1], random_state=0).fit(bags, names[(y == "cancer").astype(int)])
    assert_same_model(model, round_trip(model, path), bags)


def test_a_base_is_kept_both_as_given_and_as_fitted(path):
    bags, y = make.training_bags(2)
    model = StableMIL.from_paper(MILES(width=2.0), pos_label="cancer", random_state=0).fit(bags, y)
    loaded = round_trip(model, path)
    assert_same_model(model, loaded, bags)
    assert not hasattr(loaded.base, "classes_")
    assert_array_equal(loaded.base_.decision_function(bags), model.base_.decision_function(bags))


@pytest.mark.parametrize("name", ["StableMIL", "PaperStableMIL", "MiSVM"])
def test_a_model_of_sparse_bags_comes_back(name, path):
    dense, y = make.training_bags(2)
    bags = Bags([sparse.csr_array(bag * (bag > 0)) for bag in dense])
    model = make.small(ESTIMATORS[name], pos_label="cancer").fit(bags, y)
    loaded = round_trip(model, path)
    assert_array_equal(loaded.decision_function(bags), model.decision_function(bags))


def test_a_generator_as_seed_goes_on_where_it_stopped(path):
    model = MiFV(pos_label="cancer", random_state=np.random.RandomState(3))
    loaded = round_trip(model.fit(*make.training_bags(2)), path)
    assert loaded.random_state.rand() == model.random_state.rand()


@pytest.mark.parametrize("name", ["PaperStableMIL", "AttentionMIL"])
def test_a_model_from_a_gpu_loads_without_one(name, path, monkeypatch):
    model, (bags, _) = make.fit_small(ESTIMATORS[name], 3), make.training_bags(3)
    model.save(path)
    edit(path, lambda text: text.replace('"device": "auto"', '"device": "cuda:1"'))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.warns(UserWarning, match="no 'cuda:1' device") as caught:
        assert_same_model(model, load(path), bags[:4])
    assert len(caught) == 1
    assert load(path, device="cpu").device == "cpu"
    with pytest.raises(ValueError, match="device must be"):
        load(path, device="abacus")


def encoder(width=8):
    return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.ReLU())


DEEP = [name for name, kind in ESTIMATORS.items() if "encoder" in kind().get_params()]


@pytest.mark.parametrize(("name", "n_classes"), [*((name, 2) for name in DEEP), ("MiNet", 3)])
def test_an_encoder_of_the_users_is_asked_for(name, n_classes, path):
    model = make.fit_small(ESTIMATORS[name], n_classes, encoder=encoder())
    bags, fresh = make.training_bags(n_classes)[0], encoder()
    weights = fresh[0].weight.clone()
    loaded = round_trip(model, path, encoder=fresh)
    margins = "decision_function" if model.outcome_ == "classes" else "linear_predictor"
    assert_array_equal(getattr(loaded, margins)(bags), getattr(model, margins)(bags))
    assert loaded.encoder is fresh
    assert torch.equal(fresh[0].weight, weights)
    with pytest.raises(ValueError, match=r"own encoder, a Sequential.*encoder=module"):
        load(path)
    with pytest.raises(ValueError, match="does not fit the given encoder"):
        load(path, encoder=encoder(width=5))


def test_an_encoder_that_the_model_never_had_is_refused(path):
    with pytest.raises(ValueError, match="without an encoder"):
        round_trip(small_model(), path, encoder=encoder())


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    class MiFV(stablemil.baselines.MiFV):
        """It shares only its name with ours."""

    def interrupt(self, data):
        self.write_text("half")
        raise KeyboardInterrupt

    (path := tmp_path / "model").write_text("old")
    bags, y = make.training_bags(2)
    with pytest.raises(NotFittedError):
        StableMIL().save(path)
    with pytest.raises(ValueError, match="Cannot save model, which is a MiFV"):
        MiFV(pos_label="cancer").fit(bags, y).save(path)
    foreign = StableMIL.from_paper(make_pipeline(MILES()), pos_label="cancer").fit(bags, y)
    with pytest.raises(ValueError, match=r"model\.base, which is a Pipeline"):
        foreign.save(path)
    monkeypatch.setattr(Path, "write_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        small_model().save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@settings(max_examples=200)
@given(st.data())
def test_any_damage_is_refused(saved, path, data):
    at = data.draw(st.integers(0, len(saved) - 1))
    flipped = bytes([saved[at] ^ data.draw(st.integers(1, 255))])
    ends = [b"", saved[at + 1 :], flipped + saved[at + 1 :], b" " + saved[at:], saved[at:] + b"\0"]
    path.write_bytes(saved[:at] + data.draw(st.sampled_from(ends)))
    with pytest.raises(saving.ModelFileError):
        load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_foreign_files_are_refused_and_never_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    (tmp_path / "pickle").write_bytes(pickle.dumps(trap))
    torch.save(trap, tmp_path / "torch")
    safetensors.numpy.save_file({"w": np.ones(3)}, tmp_path / "safetensors")
    (tmp_path / "table").write_text("bag,label,x\n1,0,0.5\n")
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"not a (saved )?model"):
            load(path)
    assert not trap.path.exists()
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")


def edit(path, change):
    """Change a file's description of its model, and give it a checksum that agrees."""
    text = json.dumps(saving.read_header(path)["model"])
    assert change(text) != text
    path.write_bytes(saving._sealed(json.loads(change(text)), safetensors.numpy.load_file(path)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"MiFV"', '"this"', "the class 'this'.*upgrade"),
        ('"MiFV"', '"os.system"', "the class 'os.system'"),
        ('"MiFV"', '["MiFV"]', "not a valid model"),
        ('"n_components"', '"n_layers"', "parameter 'n_layers' of MiFV.*upgrade"),
        ('"tuple"', '"quaternion"', "type 'quaternion'"),
        ('"coef_"', '"__class__"', "not something that a model learns"),
        ('"coef_"', '"predict"', "not something that a model learns"),
        ('"classes_"', '"kinds_"', "not a valid model"),
        ('"<f8"', '"|O"', "not allowed"),
        ('"<U6"', '"<U99999999"', "not a valid model"),
        ('"name": "0"', '"name": "absent"', "not a valid model"),
    ],
)
def test_a_file_cannot_ask_for_anything_else(saved, path, old, new, message):
    path.write_bytes(saved)
    edit(path, lambda text: text.replace(old, new))
    with pytest.raises(saving.ModelFileError, match=message):
        load(path)
    assert "this" not in sys.modules


def test_a_newer_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT", 2)
        small_model().save(path)
    with pytest.raises(ValueError, match=r"newer format 2.*Upgrade"):
        load(path)


def test_a_parameter_that_the_file_lacks_gets_its_default(saved, path):
    path.write_bytes(saved)
    edit(path, lambda text: text.replace('"C": "auto", ', ""))
    assert_same(load(path), small_model())


DTYPES = st.sampled_from(["?", "i1", "u2", "i8", "f2", "f4", "f8", "U3", "S2", "M8[s]"])
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.dates()
VALUES = st.recursive(
    KEYS | st.floats() | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@settings(max_examples=100)
@given(VALUES)
def test_values_come_back_with_their_types(value):
    packer = Packer()
    text = json.dumps(packer.pack(value, "value"), allow_nan=False)
    arrays = safetensors.numpy.load(safetensors.numpy.save(packer.arrays))
    assert_same(Unpacker(arrays).unpack(json.loads(text)), value)
