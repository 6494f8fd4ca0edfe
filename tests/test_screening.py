"""`StableMIL` on data that it does not hold at once: on disk, sparse, or beyond its working set."""

import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import roc_auc_score

from stablemil import Bags, StableMIL, WeakSignalWarning, instance_effects, load
from stablemil.baselines import MeanLogistic
from stablemil.core import kernels
from stablemil.core.kernels import own_precision
from stablemil.data.slides import SlideBags
from stablemil.evaluation import cross_val_explain
from stablemil.stable.model import Controls, Equation
from stablemil.stable.scorers import Projection, Scorers, score


def quick(**parameters):
    usual = {"n_landmarks": 60, "n_starts": 4, "max_dimensions": 10, "random_state": 0}
    return StableMIL(**usual | parameters)


def cohort(n_bags, size, seed, n_causes=3, distance=9, offsets=0.3):
    """Causes lie along the feature of least variance, which the leading axes leave out."""
    rng, y = np.random.default_rng(seed), np.arange(n_bags) % 2
    x = rng.standard_normal((n_bags, size, 16), np.float32)
    x[:, :, :10] += 3 * rng.standard_normal((n_bags, size, 1), np.float32)
    x += offsets * rng.normal(size=(n_bags, 1, 16))
    for bag in np.flatnonzero(y):
        x[bag, rng.choice(size, n_causes, replace=False), -1] += distance
    return x.astype(np.float16), y


def on_disk(folder, x):
    for number, features in enumerate(x):
        with h5py.File(folder / f"{number:03}.h5", "w") as file:
            file["features"] = features
            file["coords"] = np.c_[np.arange(len(features)), np.full(len(features), number)]
    return SlideBags(sorted(folder.glob("*.h5")))


@pytest.fixture(scope="module")
def screened(tmp_path_factory):
    x, y = cohort(120, 600, 0)
    slides = on_disk(tmp_path_factory.mktemp("slides"), x)
    return quick().fit(slides, y), slides, y


def test_five_causes_in_fifty_thousand_are_learned_and_found():
    model = quick(max_dimensions=5).fit(*cohort(18, 50_000, 0, n_causes=5, distance=11))
    x, y = cohort(10, 50_000, 1, n_causes=5, distance=11)
    assert_array_equal(model.predict(x), y)
    best, causes = np.argsort(model.instance_scores(x[y == 1])), np.argsort(x[y == 1, :, -1])
    assert np.mean([np.isin(a[-5:], b[-5:]) for a, b in zip(causes, best, strict=True)]) >= 0.8


@pytest.mark.parametrize("size", [20, 340], ids=["held whole", "screened"])
def test_storage_does_not_change_the_model(tmp_path, size):
    x, y = cohort(120, size, 0)
    x[np.abs(x) < 1] = 0
    stores = Bags(x), on_disk(tmp_path, x), Bags([sparse.csr_array(b) for b in x.astype("f4")])
    first, *others = (quick().fit(bags, y) for bags in stores)
    assert first.screened_ == (size == 340)
    for model, bags in zip(others, stores[1:], strict=True):
        assert_allclose(model.decision_function(bags), first.decision_function(x), atol=0.05)
        assert_allclose(first.decision_function(bags), first.decision_function(x), atol=1e-3)


def test_a_screened_model_answers_consistently(screened, tmp_path):
    model, slides, y = screened
    some, negatives = slides[[3, 0]], slides[y == 0][:9]
    table = model.explain(some, negatives)
    assert_array_equal(
        table[["bag", "x", "y"]].iloc[[1, -1]], np.array([("003", 1, 3), ("000", 599, 0)], "O")
    )
    assert table.bag[table.role == "cause"].tolist() == ["003"] * 3
    assert_allclose(table.score, np.concatenate(model.instance_scores(some)), atol=1e-3)
    assert_allclose(table.effect, instance_effects(model, some, negatives))
    assert_array_equal(model.decision_function(some), model.decision_function(slides)[[3, 0]])
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict_proba(some), model.predict_proba(some))


def test_held_out_negatives_are_whole_bags(screened):
    model, slides, y = screened
    fitted, negatives = model.model_, slides[y == 0]
    assert_array_equal(fitted.controls.sizes, negatives.sizes)
    by_fold = negatives.split(score(fitted.equation.scorers, "cpu", negatives)[:, 0])
    tops = [f[:, fold].max() for f, fold in zip(by_fold, fitted.controls.fold, strict=True)]
    assert_allclose(fitted.controls.pooled[:, 0], tops, atol=1e-4)


def test_the_shortlists_of_larger_bags_hold_nearly_every_top():
    x, y = cohort(80, 2000, 0)
    slides = Bags(x.astype(np.float32))
    fitted, negatives = quick().fit(slides, y).model_, slides[y == 0]
    by_fold = negatives.split(score(fitted.equation.scorers, "cpu", negatives)[:, 0])
    tops = [f[:, fold].max() for f, fold in zip(by_fold, fitted.controls.fold, strict=True)]
    missed = tops - fitted.controls.pooled[:, 0]
    assert missed.min() > -1e-4 and np.mean(missed < 0.05) >= 0.9


@pytest.mark.parametrize("size", [10, 300], ids=["small bags", "large bags"])
def test_bags_beyond_the_budget_still_count_in_the_calibration(size):
    def rare(n_bags, seed):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(n_bags, size, 3)), rng.random(n_bags) < 0.15
        x[y, 0, 0] += 4
        return x, y

    model = quick(max_instances=4000).fit(*rare(1000, 0))
    x, y = rare(1500, 1)
    chances = model.predict_proba(x)[:, 1]
    assert len(model.out_of_fold_) == 1000 and chances.std() > 0.1
    assert abs(chances.mean() - y.mean()) < 0.03


def test_slide_offsets_and_some_rivals_do_not_mean_many_causes():
    train, new = (cohort(300, 150, seed, n_causes=5, distance=4, offsets=1) for seed in (0, 1))
    model = quick().fit(*train)
    assert model.causes_ == "few" and 0.7 < model.score(*new) < 0.99


def hospitals(agreement, seed, size=400):
    """Faint lesions of 2 patches to a fifth of a slide, and a stain that goes with the label."""
    rng, y = np.random.default_rng(seed), np.arange(200) % 2
    x = rng.standard_normal((200, size, 16), np.float32) + 0.3 * rng.normal(size=(200, 1, 16))
    x[:, :, :4] += 1.5 * (y == (rng.random(200) < agreement))[:, None, None]
    for bag in np.flatnonzero(y):
        x[bag, : round(2 * (size / 10) ** rng.random()), -1] += 3
    return x, y


@pytest.mark.parametrize(("size", "seed"), [(400, 0), (400, 1), (150, 2)])
def test_a_stain_on_large_slides_does_not_pass_for_many_causes(size, seed):
    train, shifted = hospitals(0.9, seed, size), hospitals(0.1, seed + 10, size)
    auto, means = quick().fit(*train), MeanLogistic().fit(*train)
    assert auto.screened_ == (size == 400) and auto.causes_ == "few"
    assert auto.score(*shifted) > 0.8 > 0.7 > means.score(*shifted)


def test_a_cell_type_too_rare_for_the_sample_is_counted(tmp_path):
    def samples(seed):
        rng, y = np.random.default_rng(seed), np.arange(80) % 2
        x = rng.standard_normal((80, 6000, 8), np.float32)
        x[..., 0] += 9 * (rng.random((80, 6000)) < np.array([0.001, 0.004])[y, None])
        return x, y

    auto, few = (quick(causes=c, max_instances=6000).fit(*samples(0)) for c in ("auto", "few"))
    x, y = samples(1)
    assert auto.causes_ == "many" and auto.score(x, y) > 0.9 > few.score(x, y)
    auto.save(tmp_path / "model")
    roles = load(tmp_path / "model").explain(x[1:2]).role
    is_rare = x[1, roles == "cause or confounder", 0] > 4.5  # negative samples hold them too
    assert is_rare.all() and len(is_rare) >= 5


def test_slides_that_are_mostly_cause_are_pooled_by_their_mean_too():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    x = rng.normal(size=(600, 120, 8))
    x[:, :, 1:] += rng.normal(size=(600, 1, 7))
    x[y == 1, :100, 0] += 0.7
    model = quick(max_instances=15_000).fit(x[:300], y[:300])
    assert model.screened_ and model.causes_ == "many"
    assert model.score(x[300:], y[300:]) > 0.65


def test_a_folds_own_labels_do_not_reach_its_predictions(tmp_path):
    def held_out(labels):
        found = cross_val_explain(quick(max_instances=4000), slides, labels, sites=fold, by="sites")
        assert all(model.screened_ for model in found.models)
        return found.predictions["probability"].to_numpy()

    x, y = cohort(120, 200, 0)
    slides, fold = on_disk(tmp_path, x), np.arange(120) // 40
    scrambled = np.r_[np.random.default_rng(0).permutation(y[:40]), y[40:]]
    before, after = held_out(y), held_out(scrambled)
    assert_array_equal(before[:40], after[:40])
    assert not np.allclose(before[40:], after[40:])


def test_the_last_of_very_many_bags_count_in_the_scorers():
    x, y = cohort(1500, 40, 0)
    x[:1100] = cohort(1100, 40, 0, distance=0)[0]
    with warnings.catch_warnings(action="ignore", category=WeakSignalWarning):
        model = quick(max_instances=1000).fit(x, y)
    x, y = cohort(100, 40, 1)
    assert model.screened_ and roc_auc_score(y, model.decision_function(x)) > 0.95


@pytest.mark.parametrize("copies", [1, 7])
def test_bounds_on_calls_skip_work_and_change_no_count(copies):
    rng, sharpness = np.random.default_rng(0), np.array([0, 1, 4, np.inf])
    equation = Equation((Scorers(None, None, None, sharpness, None),), rng.random(4), 0.0)
    controls = Controls(
        rng.normal(-0.3, 0.3, (30, 4)), rng.integers(50, 900, 30), np.arange(30) % 5
    )
    f = rng.normal(-1, 2, (2000, 1, 1)) + rng.normal(0, 0.3, (2000, 4, 5))
    exact = np.concatenate([(eta > 0).sum(1) for eta in controls.treated(equation, f, copies)])
    low, high = controls.bounds(equation, f, copies)
    assert ((low <= exact) & (exact <= high)).all() and 0.5 < np.mean((high <= 15) | (low > 15)) < 1
    assert_array_equal(controls.calls(equation, f, copies), exact)
    assert_array_equal(controls.calls(equation, f, copies, enough=15) > 15, exact > 15)


def test_precision_stays_ours_until_the_last_thread_is_done():
    first, second = own_precision(), own_precision()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        second.__exit__(None, None, None)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("offset", [0, 1e5])
def test_features_far_from_zero_keep_their_digits(offset):
    x = (offset + np.random.default_rng(0).normal(size=(50, 20))).astype(np.float32)
    axes = np.random.default_rng(1).normal(size=(20, 3)).astype(np.float32)
    z = Projection(np.full(20, offset), np.ones(20), axes)(x, "cpu")
    assert_allclose(z, (x.astype(float) - offset) @ axes, atol=1e-4)


def test_screening_noise_invents_no_signal():
    x, y = cohort(60, 300, 0, distance=0)
    with pytest.warns(WeakSignalWarning):
        model = quick(max_instances=3000).fit(x, y)
    assert np.abs(model.predict_proba(cohort(100, 300, 1, distance=0)[0]) - 0.5).mean() < 0.1


def test_bags_of_all_sizes_and_constant_features_are_screened():
    x, y = cohort(120, 300, 0)
    x[:, :, 3] = 7
    bags = [bag[np.argsort(-bag[:, -1])[: (1, 2, 30, 300, 300)[i % 5]]] for i, bag in enumerate(x)]
    assert quick(max_instances=5000).fit(bags, y).score(bags, y) > 0.95


def test_wide_sparse_bags_are_never_dense():
    rng, y, n, width = np.random.default_rng(0), np.arange(120) % 2, 120 * 100, 20_000
    words = rng.zipf(1.3, size=(120, 100, 8)) % (width - 4)
    words[y == 1, :2, :4] = np.arange(width - 4, width)
    counts = sparse.csr_array((np.ones(8 * n), (np.arange(n).repeat(8), words.ravel())), (n, width))
    bags = Bags.from_sizes(counts, np.full(120, 100))
    tracemalloc.start()
    score = quick(max_instances=6000, max_dimensions=30).fit(bags, y).score(bags, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0.95 and peak < 8 * n * width / 10


def test_several_classes_are_screened_and_explained():
    x, _ = cohort(180, 300, 0, distance=0)
    y = np.array(["normal", "a", "b"] * 60)
    x[y == "a", 5, -1] += 10
    x[y == "b", 5, -2] += 10
    bags = Bags(x, instance_ids=np.arange(180 * 300) + 1000)
    model = quick(pos_label=["a", "b"]).fit(bags, y)
    causes = model.explain(bags[:3]).query("role == 'cause'")
    assert causes[["instance", "class"]].to_numpy().tolist() == [[1305, "a"], [1605, "b"]]


def test_sites_come_from_the_bags(task):
    bags, y = task.train.bags, task.train.y
    sites = np.arange(60) % 9
    given = quick().fit(bags, y, sites=sites).out_of_fold_
    assert_array_equal(quick().fit(Bags(bags, sites=sites), y).out_of_fold_, given)
    assert not np.allclose(quick().fit(bags, y).out_of_fold_, given)
    assert quick().fit(Bags(bags, sites=[None, "a"] * 30), y).score(bags, y) > 0.8


@pytest.mark.parametrize("max_instances", [999, 0, 1.5, "all"])
def test_a_useless_max_instances_is_refused(task, max_instances):
    with pytest.raises(ValueError, match="max_instances must be"):
        quick(max_instances=max_instances).fit(task.train.bags, task.train.y)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_gpu_screens_and_scores_as_the_cpu_does(screened):
    _, slides, y = screened
    cpu, gpu = (quick(device=device).fit(slides, y) for device in ("cpu", "cuda"))
    assert (cpu.predict(slides) == gpu.predict(slides)).mean() > 0.97
    expected, decisions = cpu.explain(slides[:4]), cpu.decision_function(slides)
    cpu.set_params(device="cuda")
    assert_allclose(cpu.decision_function(slides), decisions, atol=0.01)
    columns = ["score", "association"]
    assert_allclose(cpu.explain(slides[:4])[columns], expected[columns], atol=0.01)


@pytest.mark.parametrize("shape", [(700, 100, 40), (1, 2**19, 6), (5000, 1, 500), (3, 4, 5)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_a_product_by_convolution_is_the_matrix_product(shape, layout, monkeypatch):
    monkeypatch.setattr(kernels, "_IS_WIDE", True)
    n, d, k = shape
    x, w = (torch.randn(size, generator=torch.manual_seed(0)) for size in [(2 * n, d), (d, k)])
    x = {"rows": x[:n], "columns": x[:n].T.contiguous().T, "strided": x[::2]}[layout]
    found = kernels.product(x, w)
    assert found.shape == (n, k)
    assert (found - x.double() @ w.double()).abs().max() < 1e-4 * d**0.5
