"""Each encoder gives what its publisher's own code gives. No test downloads anything."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from safetensors.torch import save_file

from stablemil import read_bags
from stablemil.data.folder import find_file
from stablemil.images import bags_for, embed
from stablemil.images.encoders import CARDS, DEFAULT_ENCODER, load_encoder

EXTRA = 'needs pip install "stablemil[images]"'
hub, timm, transformers = (
    pytest.importorskip(name, reason=EXTRA) for name in ("huggingface_hub", "timm", "transformers")
)

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
TINY = {"embed_dim": 24, "depth": 1, "num_heads": 2}
SCALED = {"img_size": 224, "init_values": 1e-5}
SWIGLU = SCALED | {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
UNI2 = SWIGLU | {"mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True}
VIRCHOW = SCALED | {"mlp_ratio": 5.3375, "global_pool": ""}
GIGAPATH = SCALED | {"patch_size": 16, "mlp_ratio": 5.33334}
# The architecture, the arguments in config.json, and those that only the model card gives.
PUBLISHED = {
    "MahmoodLab/UNI": ("vit_large_patch16_224", {}, SCALED),
    "MahmoodLab/UNI2-h": ("vit_giant_patch14_224", {}, UNI2),
    "paige-ai/Virchow": ("vit_huge_patch14_224", VIRCHOW, SWIGLU),
    "paige-ai/Virchow2": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, SWIGLU),
    "bioptimus/H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}, SCALED),
    "bioptimus/H-optimus-1": ("vit_giant_patch14_reg4_dinov2", {}, SCALED),
    "prov-gigapath/prov-gigapath": ("vit_giant_patch14_dinov2", GIGAPATH, {}),
}
PHIKONS = {"owkin/phikon": "vit", "owkin/phikon-v2": "dinov2"}
PIXELS = np.random.default_rng(0).integers(170, size=(224, 224, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """A folder that stands in for the Hub."""

    def download(name, file):
        return (tmp_path / "hub" / name / file).resolve(strict=True)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    return tmp_path / "hub"


def normalised(mean, std, pixels=PIXELS):
    return torch.tensor((pixels / 255 - mean) / std).float().permute(2, 0, 1)[None]


def features(encoder, output="out", **options):
    embed("a.png", output, encoder, mpp=None, device="cpu", progress=False, **options)
    return read_bags(output)[0]


def shaken(network):
    """No weight is left at a value, such as a layer scale of 1e-5, that would hide its part."""
    generator = torch.Generator().manual_seed(0)
    for weight in network.eval().requires_grad_(False).parameters():
        weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return network


def publish(folder, architecture, weights, arguments, pickled=False, **settings):
    folder.mkdir(parents=True)
    settings = {"input_size": [3, 224, 224], "num_classes": 0} | settings
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")
    return folder


def test_every_card_has_a_stand_in():
    assert set(CARDS) == {*PUBLISHED, *PHIKONS}


@pytest.mark.parametrize(
    ("name", "width", "millions"),
    [
        ("MahmoodLab/UNI", 1024, 303),
        ("MahmoodLab/UNI2-h", 1536, 681),
        ("paige-ai/Virchow2", 1280, 631),
    ],
)
def test_a_card_at_full_size_has_the_published_number_of_weights(name, width, millions):
    card = CARDS[name]
    arguments = card.arguments | (SWIGLU if "mlp_layer" in card.arguments else {})
    with torch.device("meta"):
        network = timm.create_model(card.architecture, num_classes=0, **arguments)
    assert network.num_features == width
    assert sum(weight.numel() for weight in network.parameters()) // 10**6 == millions


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_timm_model_is_used_as_its_card_says_by_name_and_from_a_copy(name, shelf):
    architecture, stated, carded = PUBLISHED[name]
    network = shaken(timm.create_model(architecture, num_classes=0, **TINY | stated | carded))
    mean, std = BIOPTIMUS if "optimus" in name else IMAGENET
    settings = {"mean": mean, "std": std, "fixed_input_size": True}
    publish(shelf / name, architecture, network.state_dict(), TINY | stated, True, **settings)
    expected = network(normalised(mean, std))
    if "Virchow" in name:
        patches = expected[:, 5:] if name.endswith("2") else expected[:, 1:]
        expected = torch.cat([expected[:, 0], patches.mean(1)], dim=1)

    short = name.partition("/")[2].upper()
    assert load_encoder(short).recipe["tile"] == (256 if "UNI" in name else 224)
    bags = features(short, tile=224)
    assert bags.recipe["encoder"] == name
    copy = shutil.copytree(shelf / name, "weights")
    again = bags_for(bags.recipe, "a.png", progress=False)
    for found in (bags, again, features(copy, "from a copy", tile=224)):
        assert_allclose(found[0], expected, atol=1e-4)


def tiny_transformer(kind):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=16)
    return shaken(transformers.AutoModel.from_config(config))


@pytest.mark.parametrize(("name", "kind"), PHIKONS.items())
def test_a_phikon_gives_its_class_token(name, kind, shelf):
    network = tiny_transformer(kind)
    network.save_pretrained(shelf / name)
    expected = network(normalised(*IMAGENET)).last_hidden_state[:, 0]
    assert_allclose(features(name.partition("/")[2].replace("-", "_"))[0], expected, atol=1e-4)


def test_another_transformer_is_normalised_as_it_says_and_must_fit(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    network = shaken(transformers.ResNetForImageClassification(config))
    network.save_pretrained("net")
    stated = {"image_mean": [0.5] * 3, "image_std": [0.4] * 3, "size": {"shortest_edge": 224}}
    (tmp_path / "net/preprocessor_config.json").write_text(json.dumps(stated))
    expected = network.resnet(normalised(0.5, 0.4)).pooler_output.flatten(1)
    assert_allclose(features("net")[0], expected, atol=1e-4)
    for change, refusal in [
        ({"depths": [1, 2]}, "do not fit"),
        ({"hidden_sizes": [8, 16]}, "do not fit"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "Build it yourself"),
    ]:
        (tmp_path / "net/config.json").write_text(json.dumps(config.to_dict() | change))
        with pytest.raises(ValueError, match=refusal):
            load_encoder("net")


@pytest.mark.parametrize("classes", [0, 7])
@pytest.mark.parametrize("flaw", [None, {"depth": 2}, {"init_values": 0.1}, {"qkv_bias": False}])
def test_weights_must_fit_whether_or_not_a_classifier_is_dropped(tmp_path, classes, flaw):
    name = "vit_small_patch32_224"
    network = shaken(timm.create_model(name, num_classes=classes, **TINY | (flaw or {})))
    folder = publish(tmp_path / "net", name, network.state_dict(), TINY, num_classes=1000)
    if flaw:
        with pytest.raises(ValueError, match="weights do not fit its architecture"):
            load_encoder(folder)
    else:
        expected = network.forward_features(normalised(*IMAGENET))[:, 0]
        assert_allclose(features(folder)[0], expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(224, 224), (224, 300)])
def test_no_edge_of_a_tile_is_cropped(tmp_path, shape):
    name = "vit_small_patch32_224"
    weights = timm.create_model(name, num_classes=0, **TINY).state_dict()
    encoder = load_encoder(publish(tmp_path / "net", name, weights, TINY, crop_pct=0.9))
    framed = np.pad(
        np.zeros((*np.subtract(shape, 4), 3), np.uint8),
        [(2, 2), (2, 2), (0, 0)],
        constant_values=200,
    )
    seen = encoder.prepare(Image.fromarray(framed))
    assert min(seen[:, [0, -1]].min(), seen[:, :, [0, -1]].min()) > 150


def test_a_gated_model_says_how_to_sign_in_and_conch_says_why_not(shelf):
    with pytest.raises(ValueError, match=r"huggingface\.co/MahmoodLab/UNI2-h .*hf auth login"):
        load_encoder("uni_v2")
    for name in ("CONCH", "conch_v15", "MahmoodLab/conchv1_5", "hf_hub:MahmoodLab/conch"):
        with pytest.raises(ValueError, match="authors' own code"):
            load_encoder(name)
    with pytest.raises(ValueError, match=r"nor one of 'UNI'.*'phikon-v2'"):
        load_encoder("virchov")


@pytest.mark.parametrize(
    "function",
    [
        lambda tiles: tiles.mean((2, 3)),
        lambda tiles: tiles.numpy().mean((2, 3), dtype=float),
        lambda tiles: tiles.flatten(2).mT,
        torch.nn.AvgPool2d(4),
    ],
    ids=["vectors", "arrays", "tokens", "maps"],
)
def test_any_function_is_an_encoder(function):
    assert_allclose(features(function)[0], [PIXELS.mean((0, 1)) / 255], atol=1e-4)


def test_a_module_is_frozen_only_while_it_encodes_and_is_known_again():
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.BatchNorm2d(4)).double()
    bags = features(network, tile=112)
    assert network.training and not network[1].num_batches_tracked
    assert_array_equal(bags_for(bags.recipe, "a.png", encoder=network, progress=False)[0], bags[0])
    with pytest.raises(ValueError, match=r"Python module.*encoder="):
        bags_for(bags.recipe, "a.png")
    with pytest.raises(ValueError, match="not those that made"):
        bags_for(bags.recipe, "a.png", encoder=shaken(network))


def test_two_functions_never_share_a_folder():
    features(lambda tiles: tiles.mean((2, 3)))
    with pytest.raises(ValueError, match=r"was not made as.*weights"):
        features(lambda tiles: tiles.amax((2, 3)))
    with pytest.raises(ValueError, match="1 rows for 2 tiles"):
        features(lambda tiles: tiles.mean((0, 2, 3))[None], "other")


def test_a_timm_module_gets_its_own_normalisation_even_under_autocast():
    network = shaken(timm.create_model("vit_small_patch32_224", num_classes=0, **TINY))
    with torch.autocast("cpu", torch.bfloat16):
        found = features(network)[0]
    assert_allclose(found, network(normalised(0.5, 0.5)), atol=1e-4)


@pytest.mark.parametrize(
    "name", [DEFAULT_ENCODER, "timm/resnet18.a1_in1k", "facebook/dinov2-small"]
)
def test_real_weights_on_a_real_slide_agree_with_their_library(name, real_data):
    import openslide

    files = (
        hub.try_to_load_from_cache(name, each) for each in ("model.safetensors", "config.json")
    )
    if not all(isinstance(file, str) for file in files):
        pytest.skip(f"needs the real weights: hf download {name} --exclude '*.bin'")
    slide = openslide.OpenSlide(find_file("native/CMU-1-Small-Region.svs", source="OpenSlide"))
    tile = slide.read_region((1000, 900), 0, (224, 224)).convert("RGB")
    tile.save("a.png")
    batch = normalised(*IMAGENET, np.asarray(tile))
    if name.startswith("timm/"):
        expected = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()(batch)
    else:
        expected = transformers.AutoModel.from_pretrained(name)(batch).pooler_output
    assert_allclose(features(name)[0], expected.detach(), atol=1e-3)
