"""Choosing rows without making the host wait for a GPU, as indexing by a mask would. On a CPU that costs nothing."""

from collections.abc import Iterator

import torch
from torch import Tensor

from art_vit.threats.geometry import per_image


def reads_are_free(tensor: Tensor) -> bool:
    return tensor.is_cpu


def put(target: Tensor, ids: Tensor, chosen: Tensor, values: Tensor, *, by_id: bool = False) -> None:
    """`target[ids[chosen]] = values[chosen]`, for distinct `ids`. With `by_id`, `values` has a row for every image."""
    if reads_are_free(target):
        rows = chosen.nonzero()[:, 0]
        if len(rows):
            target.index_copy_(0, ids[rows], values.index_select(0, ids[rows] if by_id else rows))
    else:
        target[ids] = torch.where(per_image(chosen, values), values[ids] if by_id else values, target[ids])


def indices_of(*masks: Tensor) -> list[Tensor]:
    """Where each flat mask is true, with one wait for all of them."""
    if reads_are_free(masks[0]):
        return [mask.nonzero()[:, 0] for mask in masks]
    counts = torch.stack([mask.sum() for mask in masks]).tolist()
    return [(~mask).int().argsort(stable=True)[:count] for mask, count in zip(masks, counts, strict=True)]


def probe_batches(counts: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Row r, `counts[r]` times over, cut into batches."""
    ends = counts.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    for start in range(0, total, batch_size):
        yield torch.searchsorted(
            ends, torch.arange(start, min(start + batch_size, total), device=ends.device), right=True
        )


def add_rows(totals: Tensor, rows: Tensor, weights: Tensor, values: Tensor) -> None:
    """`totals[rows] += weights * values` for sorted rows. Unlike a plain `index_add_` on a GPU, it repeats exactly."""
    if reads_are_free(totals):
        present = rows.unique_consecutive()
        selection = present[:, None] == rows
    else:
        # The first place of each row takes its whole sum, and the others add zero.
        is_first = torch.searchsorted(rows, rows) == torch.arange(len(rows), device=rows.device)
        present = rows
        selection = (rows[:, None] == rows) & is_first[:, None]
    totals.index_add_(0, present, ((selection * weights) @ values.flatten(1)).view(-1, *values.shape[1:]))
