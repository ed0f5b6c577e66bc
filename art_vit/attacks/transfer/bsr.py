"""Block Shuffle and Rotation (Wang et al. 2024): https://arxiv.org/abs/2308.10299"""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.settings import Count, with_settings, within
from art_vit.attacks.transfer.transfer_attack import Batch, TransferAttack


def _shuffled_line(count: int, size: int, nb_parts: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Cut `count` lines of `size` pixels into parts, none over twice as long as another, and shuffle the parts.

    :return: For each new position, the pixel that it shows and the part that holds it, both (count, size); and the
        parts' edges in the original line, (count, nb_parts + 1).
    """
    shares, keys = torch.rand(2, count, nb_parts, generator=generator, device=generator.device)
    ends = (1 + shares).cumsum(1)
    edges = F.pad(ends / ends[:, -1:] * size, (1, 0)).round().long()
    order = keys.argsort(1)
    new_ends = edges.diff(dim=1).gather(1, order).cumsum(1)
    positions = torch.arange(size, device=generator.device).repeat(count, 1)
    slots = torch.searchsorted(new_ends, positions, right=True)
    parts = order.gather(1, slots)
    return positions - new_ends.gather(1, slots) + edges.gather(1, parts + 1), parts, edges


def shuffled_and_rotated(x: Tensor, nb_blocks: int, max_angle: float, generator: torch.Generator) -> Tensor:
    """Shuffle the horizontal strips of each image (B, C, H, W), rotate each about its middle, and shuffle its blocks.

    All three are one differentiable lookup. The corners that a rotation leaves empty are 0.
    """
    B, _, H, W = x.shape
    rows, strips, edges = _shuffled_line(B, H, nb_blocks, generator)
    columns = _shuffled_line(B * nb_blocks, W, nb_blocks, generator)[0].view(B, nb_blocks, W)
    angles = (2 * torch.rand(B, nb_blocks, generator=generator, device=x.device) - 1) * math.radians(max_angle)
    top, bottom, angle = (values.gather(1, strips)[..., None] for values in (edges[:, :-1], edges[:, 1:], angles))
    middle = (top + bottom) / 2
    down = rows[..., None] + 0.5 - middle
    across = columns.gather(1, strips[..., None].expand(B, H, W)) + (0.5 - W / 2)
    down, across = down * angle.cos() + across * angle.sin(), across * angle.cos() - down * angle.sin()
    # The grid runs from −1 to 1, so a point outside its strip is sent off the image.
    vertical = torch.where(down.abs() <= (bottom - top) / 2, (middle + down) * (2 / H) - 1, 3.0)
    return F.grid_sample(x, torch.stack([across * (2 / W), vertical], dim=3), align_corners=False)


@register_attack("BSR")
@with_settings
class BSR(TransferAttack):
    """Follows the gradient of copies that are cut into blocks, shuffled and rotated.

    An example that works wherever the object's parts lie does not depend on where one model looks, so it transfers.
    The other arguments are those of `TransferAttack`.

    :param nb_blocks: The blocks along each side.
    :param max_angle: The largest rotation of a strip of blocks, in degrees.
    """

    nb_blocks: Count = 3
    max_angle: Annotated[float, within(0, 180)] = 24.0

    def _gradient(self, batch: Batch, x: Tensor, copies: slice) -> Tensor:
        x = x.detach().requires_grad_()
        black = batch.bounds[0].nan_to_num(neginf=0)
        altered = self._altered((x - black).repeat(copies.stop - copies.start, 1, 1, 1), batch.generator) + black
        altered = altered.unflatten(0, (-1, len(x)))
        return torch.autograd.grad(altered, x, batch.directions(altered.detach()))[0]

    def _altered(self, x: Tensor, generator: torch.Generator) -> Tensor:
        channels, height, width = (1, 2, 3) if self.estimator.channels_first else (3, 1, 2)
        upright = bool(torch.rand((), generator=generator, device=x.device) < 0.5)
        axes = (channels, width, height) if upright else (channels, height, width)
        altered = shuffled_and_rotated(x.movedim(axes, (1, 2, 3)), self.nb_blocks, self.max_angle, generator)
        return altered.movedim((1, 2, 3), axes).contiguous()
