"""Seeded, class-balanced choices of images."""

import heapq
from collections.abc import Callable

import numpy as np

from .errors import DataError


def balanced_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A permutation of all indices in which the classes take turns, so that every prefix is as balanced as can be."""
    return _interleave(_shuffled_classes(labels, seed))


def select_balanced(
    labels: np.ndarray,
    count: int,
    seed: int,
    accept: Callable[[np.ndarray], np.ndarray] | None = None,
    batch_size: int = 64,
) -> np.ndarray:
    """Up to `count` class-balanced indices among those that `accept` keeps, in balanced order.

    `accept` maps at most `batch_size` indices to one bool each. It sees no index twice, and every index that it keeps
    is in the result, which does not depend on `batch_size`.
    """
    if count < 0 or batch_size < 1:
        raise DataError(f"count must be at least 0 and batch_size at least 1, but they are {count} and {batch_size}.")
    if accept is None:
        return balanced_order(labels, seed)[:count]
    unasked = [members.tolist()[::-1] for members in _shuffled_classes(labels, seed)]
    kept: list[list[int]] = [[] for _ in unasked]
    # A seat is (round, class). A rejected image frees its seat for the next one of its class.
    seats = [(turn, group) for group, members in enumerate(unasked) for turn in range(len(members))]
    heapq.heapify(seats)
    missing = count
    while missing:
        batch: dict[int, tuple[int, int]] = {}
        while seats and len(batch) < min(batch_size, missing):
            turn, group = heapq.heappop(seats)
            if unasked[group]:
                batch[unasked[group].pop()] = (turn, group)
        if not batch:
            break
        verdicts = np.asarray(accept(np.array(list(batch), dtype=np.int64)))
        if verdicts.shape != (len(batch),):
            raise DataError(f"accept gave shape {verdicts.shape} for {len(batch)} indices. Return one bool per index.")
        for (index, seat), accepted in zip(batch.items(), verdicts, strict=True):
            if accepted:
                kept[seat[1]].append(index)
                missing -= 1
            else:
                heapq.heappush(seats, seat)
    return _interleave([np.array(members, dtype=np.int64) for members in kept])


def _shuffled_classes(labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """The indices of each class, with both the classes and their members in random order."""
    labels = np.asarray(labels)
    if labels.ndim != 1:
        raise DataError(f"The labels have shape {labels.shape}. Give one class index per image.")
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts = np.unique(labels[by_class], return_index=True)
    classes = np.split(by_class, starts[1:])
    return [classes[group] for group in rng.permutation(len(classes))]


def _interleave(classes: list[np.ndarray]) -> np.ndarray:
    turns = np.concatenate([np.arange(len(members)) for members in classes])
    return np.concatenate(classes)[np.argsort(turns, kind="stable")].astype(np.int64)
