"""What the deep models promise beyond the estimator contract."""

import os
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from stablemil import Bags, StableMIL, WeakSignalWarning, load
from stablemil.deep import (
    MIVAE,
    AttentionMIL,
    CausalMIL,
    DivergenceError,
    KernelAttentionMIL,
    MiNet,
    training,
)
from stablemil.deep.causalmil import ABLATIONS

MODELS = [CausalMIL, MiNet, AttentionMIL, KernelAttentionMIL, MIVAE]


def images(shape=(1, 16, 16), sizes=(3, 1, 5, 2) * 3):
    """Noise, with a bright square on the first instance of every other bag."""
    bags = [
        np.random.default_rng(i).random((n, *shape), np.float32) / 2 for i, n in enumerate(sizes)
    ]
    for bag in bags[1::2]:
        bag[0, ..., 4:10, 4:10] = 1
    return Bags(bags), np.arange(len(sizes)) % 2


@pytest.mark.parametrize("kind", MODELS)
def test_an_image_scores_the_same_in_any_batch_and_after_loading(kind, tmp_path):
    bags, y = images()
    model = kind(epochs=2, random_state=0).fit(bags, y)
    together = model.instance_scores(bags)
    for i in (1, 2):
        assert_allclose(model.instance_scores(bags[[i]])[0], together[i], atol=1e-5)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.decision_function(bags), model.decision_function(bags))
    assert loaded.history_.equals(model.history_)


@pytest.mark.parametrize("kind", MODELS)
def test_prediction_in_small_blocks_equals_prediction_at_once(kind, task, monkeypatch):
    model = kind(epochs=1, random_state=0).fit(task.train.bags, task.train.y)
    bags = [*task.test.bags[:5], task.test.bags.instances]
    expected = np.concatenate(model.instance_scores(bags))
    monkeypatch.setattr("stablemil.deep.estimator.row_budget", lambda bags: 16)
    assert_allclose(np.concatenate(model.instance_scores(bags)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "width"),
    [((1, 28, 28), 200), ((28, 28), 200), ((3, 27, 27), 1200), ((3, 28, 28), 512)],
)
def test_the_papers_networks_are_chosen_by_shape_and_take_one_bag_a_step(shape, width):
    bags, y = images(shape, sizes=(1, 2))
    model = CausalMIL.from_paper(epochs=1, batch_size=1).fit(bags, y)
    assert model.network_.encoder.width == width
    assert [bag.shape for bag in model.reconstruct(bags)] == [(1, *shape), (2, *shape)]
    mean, _ = model.prior_parameters(bags)
    assert mean.shape == (2, 24) and np.ptp(mean, axis=1).max() == 0  # the scalar prior


def test_the_papers_networks_say_what_they_need(task):
    bags, y = images((28, 28), sizes=(1, 2))
    with pytest.raises(ValueError, match="pixels from 0 to 1"):
        CausalMIL.from_paper(epochs=1).fit([255 * bag for bag in bags], y)
    with pytest.raises(ValueError, match=r"takes \(3, 27, 27\), not \(1, 28, 28\)"):
        CausalMIL.from_paper(encoder="colon").fit(bags, y)
    with pytest.warns(UserWarning, match="no network for"):
        CausalMIL.from_paper(epochs=1).fit(task.train.bags, task.train.y)


def test_reconstructions_are_in_the_units_of_the_input(task):
    bags = Bags([bag * [1, 100, 0] + [0, 5000, 7] for bag in task.train.bags])
    model = CausalMIL(**ABLATIONS["AE"], epochs=25, random_state=0).fit(bags, task.train.y)
    errors = np.abs(np.concatenate(model.reconstruct(bags)) - bags.instances).mean(0)
    assert (errors <= 0.2 * bags.instances.std(0)).all()


@pytest.mark.parametrize("kind", [CausalMIL, KernelAttentionMIL])
def test_a_stopped_fit_resumes_to_the_same_model(kind, tmp_path, monkeypatch):
    bags, y = images(sizes=(3, 1, 5, 2) * 3)
    expected = kind(epochs=4, batch_size=4, random_state=0).fit(bags, y)
    epoch, ran = training._epoch, []

    def stopping(*arguments):
        ran.append(arguments[-1])
        if ran == [0, 1, 2]:
            raise KeyboardInterrupt
        return epoch(*arguments)

    monkeypatch.setattr(training, "_epoch", stopping)
    model = kind(epochs=4, batch_size=4, checkpoint=tmp_path, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(bags, y)
    assert_array_equal(model.fit(bags, y).decision_function(bags), expected.decision_function(bags))
    assert ran == [0, 1, 2, 2, 3]

    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged"):
        model.fit(bags, y)


def test_the_epoch_with_the_lowest_loss_is_kept(task, monkeypatch):
    def scripted(network, *arguments):
        nn.init.constant_(network.classifier.bias, arguments[-1])
        return {"loss": [3.0, 1.0, 2.0][arguments[-1]]}

    monkeypatch.setattr(training, "_epoch", scripted)
    model = MiNet(epochs=3).fit(task.train.bags, task.train.y)
    assert (model.best_epoch_, model.network_.classifier.bias.item()) == (2, 1.0)


@pytest.mark.parametrize("kind", MODELS)
def test_a_loss_that_is_not_finite_is_explained(kind, task):
    with pytest.raises(DivergenceError, match=r"in epoch \d+, on the bags \["):
        kind(learning_rate=1e30, random_state=0).fit(task.train.bags, task.train.y)


def test_bfloat16_trains_another_model_that_learns_as_well(task):
    low, high = (
        MiNet(precision=name, epochs=8, random_state=0).fit(task.train.bags, task.train.y)
        for name in ("bfloat16", "float32")
    )
    assert not low.history_.equals(high.history_)
    assert low.score(task.test.bags, task.test.y) > 0.85


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(3, 4, 4, 4).requires_grad_(False)
        self.dense = nn.Linear(64, 5)

    def forward(self, x):
        return self.dense(self.frozen(x).view(len(x), -1))  # `view` fails on channels-last


def test_a_users_encoder_is_copied_and_keeps_its_frozen_weights():
    own, before = Flat(), torch.random.get_rng_state()
    weights = own.dense.weight.clone()
    trained = CausalMIL(encoder=own, epochs=2).fit(*images((3, 16, 16))).network_.encoder.layers
    assert own.dense.weight.equal(weights) and not trained.dense.weight.equal(weights)
    assert trained.frozen.weight.equal(own.frozen.weight)
    assert torch.random.get_rng_state().equal(before)


def test_a_witness_is_found_in_bags_that_are_larger_than_a_step(monkeypatch):
    monkeypatch.setattr(training, "row_budget", lambda bags: 200)
    x, y = np.random.default_rng(0).normal(size=(16, 600, 4)), np.arange(16) % 2
    x[y == 1, :12, 0] += 9
    scores = MiNet(epochs=12, random_state=0).fit(x, y).instance_scores(x[y == 1])
    assert all(len(bag) == 600 and bag.argmax() < 12 for bag in scores)


def test_kernel_attention_over_a_sample_of_keys_ignores_the_order(task):
    model = KernelAttentionMIL(epochs=3, random_state=0).fit(task.train.bags, task.train.y)
    bag = np.random.default_rng(0).normal(size=(1500, 3))
    forward, backward = model.instance_scores([bag, bag[::-1]])
    assert_allclose(forward, backward[::-1], atol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_each_can_be_the_base_of_the_papers_method(kind, task):
    model = StableMIL.from_paper(kind(epochs=10), random_state=0).fit(task.train.bags, task.train.y)
    assert model.score(task.test.bags, task.test.y) > 0.8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_trained_on_a_gpu_scores_alike_on_the_cpu(kind):
    bags, y = images()
    model = kind(batch_size=4, device="cuda", random_state=0).fit(bags, y)
    on_gpu = model.decision_function(bags)
    assert_allclose(model.set_params(device="cpu").decision_function(bags), on_gpu, atol=0.05)
    assert model.score(bags, y) > 0.9


def test_values_that_overflow_the_network_are_named(task):
    model = MiNet(epochs=1).fit(task.train.bags, task.train.y)
    with pytest.raises(ValueError, match="Bag 1 has values so large"):
        model.predict([np.zeros((2, 3)), np.full((2, 3), 1e200)])


def test_a_network_that_learned_nothing_says_so(task):
    bags, y = task.train.bags, task.train.y
    with warnings.catch_warnings(action="error"):
        MiNet(epochs=20, random_state=0).fit(bags, y)
        CausalMIL(epochs=1, classifier_weight=0).fit(bags, y)
    with pytest.warns(WeakSignalWarning, match="has learned little"):
        MiNet(epochs=20, random_state=0).fit([np.ones((3, 2))] * len(y), y)


def test_latents_keep_what_travels_with_the_bags(task):
    bags = Bags(task.train.bags, sites=task.train.sites)
    latents = CausalMIL(epochs=1, latent_size=5).fit(bags, task.train.y).transform(bags)
    assert latents.n_features == 5 and latents.sites.tolist() == bags.sites.tolist()


def test_a_fit_reseeds_no_gpu_that_it_does_not_use(task, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("all were reseeded"))
    before = torch.get_rng_state()
    MiNet(epochs=1, device="cpu", random_state=0).fit(task.train.bags, task.train.y)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (MiNet, "screen use_sites anneal scale precision progress augment"),
        (CausalMIL, "prior decode sampled_kl"),
        (KernelAttentionMIL, "kernel gated"),
    ],
)
def test_a_setting_outside_its_choices_is_refused(kind, names, task):
    for name in names.split():
        with pytest.raises(ValueError, match=f"{name} must be one of .*, not 'other'"):
            kind(**{name: "other"}).fit(task.train.bags, task.train.y)


def test_a_checkpoint_runs_no_code(task, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    model = MiNet(epochs=1, checkpoint=tmp_path).fit(task.train.bags, task.train.y)
    torch.save(Trap(), *tmp_path.iterdir())
    with pytest.raises(ValueError, match="is damaged"):
        model.fit(task.train.bags, task.train.y)
    assert not (tmp_path / "sprung").exists()
