"""The defences and attention rollout on a real Swin and a real DINOv2, against plain transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from typer.testing import CliRunner

from art_vit import VisionClassifier
from art_vit import defences as d
from art_vit.cli import app
from art_vit.data import prepare_image
from art_vit.models import ModelLoadError, UnsupportedModelError, load_pretrained

pytestmark = pytest.mark.pretrained

SWIN, DINO = "microsoft/swin-tiny-patch4-window7-224", "facebook/dinov2-small"
DEFENCES = {
    "PRPerm": d.PatchPermutation,
    "PRDrop": d.PatchDrop,
    "PRDrop fixed": lambda rate: d.PatchDrop(rate, fixed_count=True),
    "PAttnPert": d.AttentionPerturbation,
    "PNI": d.ActivationNoise,
    "RFD": d.RandomFeatureNoise,
    "SND": d.SmallNoise,
    "R&P": lambda share: d.RandomResizePad(round(224 * (1 - share))),
    "PatchShuffle": d.PatchShuffle,
    "Shift": lambda share: d.RandomShift(round(224 * share)),
}
PAIRS = [(model, name) for model in ("swin", "dino") for name in DEFENCES if model == "dino" or "PRDrop" not in name]


def photo(name):
    from skimage import data

    return Image.fromarray(getattr(data, name)())


def side_by_side(source):
    """Our classifier and transformers' own model, each with its own preparation of one square photograph."""
    import transformers

    ours = VisionClassifier.from_pretrained(source, precision="float32", device="cpu")
    plain = transformers.AutoModelForImageClassification.from_pretrained(source, attn_implementation="eager").eval()
    processor = transformers.AutoImageProcessor.from_pretrained(SWIN if source == SWIN else DINO)
    x = prepare_image(photo("coffee"), (3, 224, 224))[None]
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (processor.image_mean, processor.image_std))

    def run(images, **options):
        return plain((torch.as_tensor(images) - mean) / std, **options)

    plain.requires_grad_(False)
    return SimpleNamespace(ours=ours, plain=plain, run=run, x=x, logits=run(x).logits.numpy())


@pytest.fixture(scope="module")
def swin():
    return side_by_side(SWIN)


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    """DINOv2 has no head, so one is trained as docs/models.md says."""
    folder = tmp_path_factory.mktemp("dino")
    for label, name in {"cat": "chelsea", "coffee": "coffee", "person": "astronaut"}.items():
        (folder / "data" / label).mkdir(parents=True)
        photo(name).save(folder / "data" / label / "0.jpg")
    command = ["finetune", "--model", DINO, "--data", folder / "data", "--last-blocks", 0, "--out", folder / "model"]
    command += ["--epochs", 3, "--learning-rate", 0.001, "--precision", "float32"]
    assert CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).exit_code == 0
    return side_by_side(folder / "model")


def test_dinov2_without_a_head_is_refused_in_one_line():
    # A study passes the loaded model, not its name.
    for source in DINO, load_pretrained(DINO):
        with pytest.raises(ModelLoadError, match=r"\A.*(?i:dinov2).* no classification head.*art-vit finetune"):
            VisionClassifier.from_pretrained(source)


def test_training_the_head_leaves_dinov2_as_it_was(dino):
    import transformers

    published, trained = transformers.AutoModel.from_pretrained(DINO).state_dict(), dino.plain.dinov2.state_dict()
    assert published.keys() == trained.keys() and all(published[key].equal(trained[key]) for key in published)
    assert (dino.ours.input_shape, dino.ours.crop_pct) == ((3, 224, 224), 224 / 256)


@pytest.mark.parametrize(("model", "label"), [("swin", "espresso"), ("dino", "coffee")])
def test_scores_and_gradients_are_those_of_transformers(model, label, request):
    real = request.getfixturevalue(model)
    scores, x = real.ours.predict(real.x), torch.tensor(real.x, requires_grad=True)
    assert real.ours.class_names[scores.argmax()] == label
    np.testing.assert_allclose(scores, real.logits, atol=1e-3)
    F.cross_entropy(real.run(x).logits, torch.tensor([0])).backward()
    np.testing.assert_allclose(real.ours.loss_gradient(real.x, np.array([0])), x.grad, atol=1e-2 * x.grad.abs().max())


@pytest.mark.parametrize(("model", "name"), PAIRS)
def test_each_defence(model, name, request):
    real = request.getfixturevalue(model)
    np.testing.assert_allclose(real.ours.with_defences(DEFENCES[name](0)).predict(real.x), real.logits, atol=1e-3)
    defended = real.ours.with_defences(DEFENCES[name](0.1), seed=0)
    x = torch.tensor(real.x, requires_grad=True)
    logits = defended.logits(x)
    (gradient,) = torch.autograd.grad(logits[0, 0], x)
    assert gradient.isfinite().all() and (gradient != 0).float().mean() > 0.6
    # No two are alike: the plain model, that call, and two copies in one batch.
    scores = np.concatenate([real.logits, logits.detach(), defended.predict(real.x[[0, 0]])])
    assert np.abs(scores[:, None] - scores).max(2)[np.triu_indices(4, 1)].min() > 5e-3


@pytest.mark.parametrize("model", ["swin", "dino"])
def test_mirror_and_aaa(model, request):
    real = request.getfixturevalue(model)
    mirrored = real.run(real.x[..., ::-1].copy()).logits
    np.testing.assert_allclose(real.ours.with_defences(d.RandomMirror(1)).predict(real.x), mirrored, atol=1e-3)
    reported = real.ours.with_defences(d.AAA(100)).predict(real.x)
    margin, true_margin = (np.diff(np.sort(scores[0])[-2:]) for scores in (reported, real.logits))
    assert reported.argmax() == real.logits.argmax() and margin == pytest.approx(100 - true_margin, abs=1e-2)


@pytest.mark.parametrize("name", ["PRDrop", "PRDrop fixed"])
def test_swin_refuses_to_drop_patches(swin, name):
    with pytest.raises(UnsupportedModelError, match=r"Swin.*need the full grid of patches"):
        swin.ours.with_defences(DEFENCES[name](0.1))


@pytest.mark.parametrize("name", ["PRDrop", "PRDrop fixed"])
def test_dropping_equals_dinov2_on_the_shorter_sequence(dino, name):
    x = torch.tensor(dino.x, requires_grad=True)
    logits = dino.ours.with_defences(DEFENCES[name](0.3), seed=0).logits(x)
    (gradient,) = torch.autograd.grad(logits[0, 0], x)
    kept = F.max_pool2d(gradient.abs().sum(1), 14).flatten() > 0
    assert 0.6 < kept.float().mean() < 0.8
    stays = F.pad(kept, (1, 0), value=True)
    with dino.plain.dinov2.embeddings.register_forward_hook(lambda _, __, tokens: tokens[:, stays]):
        np.testing.assert_allclose(logits.detach(), dino.run(dino.x).logits, atol=1e-3)


def as_picture(mass, side):
    return F.interpolate((mass / mass.max()).view(1, 1, side, side), (224, 224), mode="bilinear")[0]


def test_dinov2_rollout_equals_the_product_of_its_attentions(dino):
    product = torch.eye(257)
    for weights in dino.run(dino.x, output_attentions=True).attentions:
        product = (weights[0].mean(0) + torch.eye(257)) / 2 @ product
    # The head reads the class token and the mean of the patches.
    expected = as_picture((product[0] + product[1:].mean(0))[1:], 16)
    assert expected.std() > 0.01
    np.testing.assert_allclose(dino.ours.attention_rollout(dino.x), expected, atol=1e-4)


def test_swin_rollout_equals_the_product_of_its_attentions(swin):
    # `output_attentions` holds only the last block of each stage, so the others are read as they pass.
    stages, maps = swin.plain.swin.encoder.layers, []
    hooks = [b.register_forward_hook(lambda _, __, out: maps.append(out[1])) for s in stages for b in s.blocks]
    attentions = swin.run(swin.x, output_attentions=True).attentions
    for hook in hooks:
        hook.remove()
    assert len(maps) == 12 and all(maps[i].equal(last) for i, last in zip((1, 3, 9, 11), attentions, strict=True))
    mass = torch.ones(49)
    for side, depth in (7, 2), (14, 6), (28, 2), (56, 2):
        grid = torch.arange(side * side).view(side, side)
        if side > 7:
            mass = mass[(grid // side // 2 * (side // 2) + grid % side // 2).flatten()] / 4
        for block in reversed(range(depth)):
            shift = 3 if block % 2 and side > 7 else 0
            windows = grid.roll((-shift, -shift), (0, 1)).unfold(0, 7, 7).unfold(1, 7, 7).reshape(-1, 49)
            dense = torch.zeros(side * side, side * side)
            dense[windows[:, :, None], windows[:, None]] = maps.pop().mean(1)
            mass = (mass + mass @ dense) / 2
    expected = as_picture(mass, 56)
    assert expected.std() > 0.01
    np.testing.assert_allclose(swin.ours.attention_rollout(swin.x), expected, atol=1e-4)
