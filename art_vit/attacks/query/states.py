"""Finding the states of a defence that draws from a small set, such as shifts or the members of an ensemble."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.cluster import hierarchy
from torch import Tensor

# Losses this close are the same answer, rounded in another batch.
_ROUNDING = 3e-5
# Counting stops at this many pairs of equal answers, or once so many would have shown among the most states looked for.
_ENOUGH_TIES = 12
_LEAST_TIES = 3
# An image's answers may show fewer states than were counted, or more, by this factor.
_COUNT_ERROR = 3
# Only the leading classes are compared. An endpoint may leave the others out.
_NB_CLASSES = 32


def count_states(ask: Callable[[], Tensor], most_states: float, most_calls: int) -> float:
    """Estimate among how many answers a model draws, from how often two are equal. Infinite if there are too many.

    :param ask: Returns a new loss for each image.
    """
    answers = ask()[None]
    nb_pairs = 0
    nb_ties = 0
    while len(answers) < most_calls and nb_ties < _ENOUGH_TIES and nb_pairs < _ENOUGH_TIES * most_states / 2:
        latest = ask()
        nb_pairs += answers.numel()
        nb_ties += int(torch.isclose(answers, latest, rtol=_ROUNDING, atol=_ROUNDING).sum())
        answers = torch.cat([answers, latest[None]])
    return nb_pairs / nb_ties if nb_ties >= _LEAST_TIES else math.inf


def sort_by_state(logits: Tensor, nb_states: float) -> Tensor:
    """Number the tight clusters among one image's answers (answers, classes) to small probes.

    Clusters merge from the nearest on. The merging stops before its largest jump in distance, near `nb_states`.
    """
    leading = logits[:, logits.mean(0).topk(min(_NB_CLASSES, logits.shape[1])).indices]
    centred = (leading - leading.mean(1, keepdim=True)).numpy(force=True)
    merges = hierarchy.linkage(centred, "single")
    # Entry k is the jump that leads from k + 2 clusters to k + 1.
    jumps = -np.diff(np.log(merges[::-1, 2].clip(min=_ROUNDING)))
    fewest = min(max(2, int(nb_states / _COUNT_ERROR)), len(jumps))
    count = fewest + jumps[fewest - 2 : math.ceil(nb_states * _COUNT_ERROR)].argmax()
    return torch.from_numpy(hierarchy.fcluster(merges, count, "maxclust") - 1).long().to(logits.device)
