"""A basis of images that follows a ViT's grid of patches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from art_vit.attacks.dct import cosine_waves

_WAVES_IN_A_PATCH = 4


def usual_patch_size(height: int, width: int) -> int:
    """The patch size of most ViTs for such images: 4 at 32 px, and 16 from 128 px."""
    return min(16, 2 ** max(0, int(math.log2(min(height, width) / 8))))


class PatchWaves:
    """Each image of the basis repeats one small pattern in every patch, with a strength that varies as a wave.

    Coefficients are (n, waves, patterns). The waves fall into bands, each an octave of frequency.

    :ivar band_frequency: In each band, the mean frequency as a share of the highest along one axis.
    :ivar pattern_frequency: For each pattern, the half periods that fit in a patch.
    :ivar is_colour: For each pattern, whether it changes the colour and leaves the brightness.
    """

    def __init__(self, shape: tuple[int, ...], patch_size: int, device: torch.device) -> None:
        C, H, W = self.shape = shape
        self._patch_size = patch_size
        rows = math.ceil(H / patch_size)
        columns = math.ceil(W / patch_size)
        self._rows = cosine_waves(rows, device)
        self._columns = cosine_waves(columns, device)
        inside = cosine_waves(patch_size, device)[:_WAVES_IN_A_PATCH].contiguous()
        self._patterns = torch.kron(cosine_waves(C, device).contiguous(), torch.kron(inside, inside))
        self._patterns *= patch_size * math.sqrt(C * rows * columns)
        self.pattern_frequency = _frequencies(len(inside), len(inside)).repeat(C)
        self.is_colour = torch.arange(len(self._patterns)) >= len(inside) ** 2
        frequency = _frequencies(rows, columns)
        self.band = (1 + frequency).log2().long().clamp_min(1) - 1
        self.band_sizes = self.band.bincount().double()
        self.band_frequency = self.band.bincount(frequency) / self.band_sizes / max(rows, columns)
        self._band_on_device = self.band.to(device)
        self._members = F.one_hot(self.band).T.float().to(device)

    def pixels(self, coefficients: Tensor) -> Tensor:
        """Coefficients of length 1 give pixels with a mean square of 1."""
        C, H, W = self.shape
        n = len(coefficients)
        side = self._patch_size
        rows = len(self._rows)
        columns = len(self._columns)
        grid = self._columns.T @ (self._rows.T @ coefficients.reshape(n, rows, -1)).view(n * rows, columns, -1)
        patches = (grid @ self._patterns).view(n, rows, columns, C, side, side)
        return patches.permute(0, 3, 1, 4, 2, 5).reshape(n, C, rows * side, columns * side)[..., :H, :W].contiguous()

    def times(self, matrices: Tensor, coefficients: Tensor) -> Tensor:
        """Each wave's patterns, multiplied by the matrix of its band."""
        by_wave = matrices.float().to(coefficients.device).index_select(0, self._band_on_device)
        return (coefficients.transpose(0, 1) @ by_wave.mT).transpose(0, 1).contiguous()

    def scatter(self, coefficients: Tensor) -> Tensor:
        """For each band, the patterns' outer products, summed over its waves and the images. On the host."""
        by_wave = coefficients.transpose(0, 1)
        return torch.tensordot(self._members, by_wave.mT @ by_wave, 1).cpu().double()


def _frequencies(rows: int, columns: int) -> Tensor:
    return torch.hypot(torch.arange(rows).double()[:, None], torch.arange(columns).double()).flatten()
