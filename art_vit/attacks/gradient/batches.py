"""The loop over batches that the attacks with gradients share."""

from collections.abc import Callable

import numpy as np
import torch
from art.attacks import EvasionAttack
from torch import Tensor

from art_vit.attacks.adapters.gradient_watch import gradient_errors
from art_vit.estimators.inputs import to_tensor
from art_vit.progress import progress

Tick = Callable[[], object]
# From a batch's images, its labels, the pixels that may change, and the bar's tick, to its examples.
Perturb = Callable[[Tensor, Tensor, Tensor | None, Tick], Tensor]


def in_batches(
    attack: EvasionAttack,
    perturb: Perturb,
    x: np.ndarray,
    labels: np.ndarray,
    free: np.ndarray | None,
    *,
    device: torch.device,
    size: int,
    nb_ticks: int,
) -> np.ndarray:
    """The examples of all images, `size` at a time. Pixels that are not `free` stay as they are.

    :param nb_ticks: How often `perturb` ticks for one batch.
    """
    x_adv = np.empty_like(x)
    starts = range(0, len(x), size)
    bar = progress(title=type(attack).__name__, total=len(starts) * nb_ticks, verbose=attack.verbose)
    with bar, gradient_errors(attack, x):
        for rows in (slice(start, start + size) for start in starts):
            clean = to_tensor(x[rows], device)
            movable = None if free is None else to_tensor(free[rows], device)
            found = perturb(clean, torch.from_numpy(labels[rows]).to(device), movable, bar.update)
            x_adv[rows] = found.numpy(force=True)
    return x_adv if free is None else np.where(free, x_adv, x)
