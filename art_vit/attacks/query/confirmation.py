"""Telling an example that a random model always gets wrong from one that had a lucky draw."""

import torch
from torch import Tensor

from art_vit.attacks.query.search import Search
from art_vit.attacks.query.selection import probe_batches
from art_vit.estimators.precision import full_precision

# Each stage is asked only if all answers before it were wrong, so a weak example costs few queries.
_STAGES = (1, 2, 4, 8, 16, 32)
# These alone show that rounding is not what fools the model. The later ones only sample the defence's noise.
_STAGES_IN_FLOAT32 = 3


def confirm(search: Search, ids: Tensor, points: Tensor) -> Tensor:
    """Finish each image whose point fools the model 63 times running, or to the end of a budget of at least 1.

    :return: For each point, whether its first answer was wrong.
    """
    rows = torch.arange(len(ids), device=ids.device)
    first_was_wrong = torch.zeros_like(ids, dtype=torch.bool)
    for stage, count in enumerate(_STAGES):
        counts = search.left()[ids[rows]].clamp_max(count)
        misses = torch.zeros_like(rows)
        with full_precision(stage < _STAGES_IN_FLOAT32 or not search.noise_drowns_rounding):
            for part in probe_batches(counts, search.batch_size):
                misses.index_add_(0, part, (~search.fools(ids[rows[part]], points[rows[part]])).long())
        if not stage:
            first_was_wrong = misses == 0
            search.record(ids, points, first_was_wrong)
        rows = rows[(misses == 0).nonzero()[:, 0]]
        if not len(rows):
            break
    search.best[ids[rows]] = points[rows]
    search.done.index_fill_(0, ids[rows], True)
    return first_was_wrong


def confirm_clean(search: Search) -> None:
    """Take up again each image that was finished by its first answer, unless that was no luck."""
    ids = (search.done & (search.left() > 0)).nonzero()[:, 0]
    search.done.index_fill_(0, ids, False)
    confirm(search, ids, search.clean[ids])
