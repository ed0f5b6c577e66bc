import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import SHAPE, build
from tiny import images, wrap

from art_vit.defences import ModelDefence, PatchDrop, PatchPermutation, RandomMirror, RandomResizePad
from art_vit.models import UnsupportedModelError


def eager_maps(model, x, attentions):
    """Each layer's weights, from timm's unfused path."""
    maps = []
    for attention in attentions:
        attention.fused_attn = False
        attention.attn_drop.register_forward_hook(lambda _, __, weights: maps.append(weights.detach().mean(1)))
    model(torch.tensor(x))
    return maps


def upsampled(mass, side):
    mass = mass / mass.amax(1, keepdim=True)
    return F.interpolate(mass.view(-1, 1, side, side), (32, 32), mode="bilinear")[:, 0]


@pytest.mark.parametrize(
    ("family", "rows"),
    [("vit", [0]), ("registers", [0]), ("distilled", [0, 1]), ("average-pool", slice(None)), ("eva", slice(1, None))],
)
def test_equals_the_dense_product(family, rows):
    model, x = build(family), images(3, SHAPE)
    found = wrap(model, SHAPE).attention_rollout(x)
    maps = eager_maps(model, x, [block.attn for block in model.blocks])
    product = torch.eye(maps[0].shape[-1])
    for weights in maps:
        mixed = weights + torch.eye(weights.shape[-1])
        product = (mixed / mixed.sum(-1, keepdim=True)) @ product
    np.testing.assert_allclose(found, upsampled(product[:, rows].sum(1)[:, -16:], 4), atol=1e-5)


def test_swin_equals_the_dense_product():
    model, x = build("swin"), images(1, SHAPE)
    found = wrap(model, SHAPE).attention_rollout(x)
    maps = eager_maps(model, x, [block.attn for stage in model.layers for block in stage.blocks])
    grid, product = torch.arange(64).view(8, 8), torch.eye(64)
    for weights, shift in zip(maps[:2], (0, 2), strict=True):
        dense, shifted = torch.zeros(64, 64), grid.roll((-shift, -shift), (0, 1))
        for window, (top, left) in enumerate([(0, 0), (0, 4), (4, 0), (4, 4)]):
            tokens = shifted[top : top + 4, left : left + 4].flatten()
            dense[tokens[:, None], tokens] = weights[window]
        product = (dense + torch.eye(64)) / 2 @ product
    merge = F.one_hot(grid.flatten() // 16 * 4 + grid.flatten() % 8 // 2).T / 4
    mass = ((maps[2][0] + torch.eye(16)) / 2 @ merge @ product).mean(0, keepdim=True)
    np.testing.assert_allclose(found, upsampled(mass, 8), atol=1e-5)


@pytest.mark.parametrize("fixed_count", [False, True])
def test_follows_patches_that_move_or_vanish(fixed_count):
    defended = wrap(
        build("vit"), SHAPE, defences=[PatchPermutation(0.5), PatchDrop(0.5, fixed_count=fixed_count)], seed=0
    )
    x = torch.tensor(images(4, SHAPE), requires_grad=True)
    logits, rollout = defended.logits_and_rollout(x)
    unused = torch.autograd.grad(logits.sum(), x)[0].abs().view(4, 3, 4, 8, 4, 8).amax((1, 3, 5)) == 0
    # Bilinear upsampling leaves the corners pure.
    corners = (slice(None), [0, 0, -1, -1], [0, -1, 0, -1])
    assert unused[corners].any() and torch.equal(rollout[:, 0][corners] == 0, unused[corners])


def test_is_carried_back_through_a_mirror():
    model, x = build("vit"), images(2, SHAPE)
    expected = wrap(model, SHAPE).attention_rollout(x[..., ::-1].copy())[..., ::-1]
    np.testing.assert_allclose(wrap(model, SHAPE, defences=[RandomMirror(1)]).attention_rollout(x), expected, atol=1e-5)


def test_is_carried_back_through_resizing():
    rollout = wrap(build("vit"), SHAPE, defences=[RandomResizePad(20)], seed=0).attention_rollout(images(4, SHAPE))
    assert rollout.shape == (4, 32, 32) and rollout.min() > 0 and rollout.max() <= 1 + 1e-5


class Merging(ModelDefence):
    """Averages the last patches in pairs, before one block."""

    def __init__(self, layer, count):
        self.layer, self.count = layer, count

    def attach(self, backbone, generator):
        def merged(x):
            kept, pairs = x.split([x.shape[1] - 2 * self.count, 2 * self.count], dim=1)
            return torch.cat([kept, pairs.unflatten(1, (-1, 2)).mean(2)], dim=1)

        backbone.change_block(self.layer, merged, at_input=True)


@pytest.mark.parametrize("family", ["vit", "attention-pool", "cait", "torchvision", "hf-vit"])
@pytest.mark.parametrize(("layer", "count"), [(0, 4), (1, 4), (1, 1)])
def test_merged_tokens_are_refused_with_the_cause(family, layer, count):
    for others in [], [PatchPermutation(0.5)]:
        defended = wrap(build(family), SHAPE, defences=[*others, Merging(layer, count)])
        with pytest.raises(UnsupportedModelError, match="merges"):
            defended.attention_rollout(images(2, SHAPE))
