import numpy as np
import pytest

from art_vit.data import balanced_order, select_balanced

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [40, 3, 25, 12]))


def assert_every_prefix_is_balanced(order, available):
    for length in range(1, len(order) + 1):
        counts = np.bincount(LABELS[order[:length]], minlength=4)
        assert ((counts >= counts.max() - 1) | (counts == available)).all()


def test_the_order_is_a_balanced_seeded_permutation():
    order = balanced_order(LABELS, 0)
    assert sorted(order) == list(range(80))
    assert_every_prefix_is_balanced(order, [40, 3, 25, 12])
    assert order.tolist() == balanced_order(LABELS, 0).tolist() != balanced_order(LABELS, 1).tolist()
    assert {LABELS[balanced_order(LABELS, seed)[0]] for seed in range(40)} == {0, 1, 2, 3}


@pytest.mark.parametrize("count", [0, 1, 10, 30, 500])
def test_selection_is_balanced_among_the_accepted_and_wastes_no_question(count):
    good = np.random.default_rng(1).random(80) < 0.6
    asked = []

    def accept(indices):
        assert 0 < len(indices) <= 7
        asked.extend(indices)
        return good[indices]

    chosen = select_balanced(LABELS, count, 3, accept, batch_size=7)
    assert len(chosen) == min(count, good.sum())
    assert_every_prefix_is_balanced(chosen, np.bincount(LABELS[good], minlength=4))
    assert len(asked) == len(set(asked))
    assert {index for index in asked if good[index]} == set(chosen)
    for batch_size in (1, 64):
        assert select_balanced(LABELS, count, 3, good.take, batch_size).tolist() == chosen.tolist()


def test_accepting_everything_gives_a_prefix_of_the_order():
    prefix = balanced_order(LABELS, 5)[:21].tolist()
    assert select_balanced(LABELS, 21, 5).tolist() == prefix
    assert select_balanced(LABELS, 21, 5, lambda indices: indices >= 0).tolist() == prefix


@pytest.mark.parametrize("labels", [LABELS, LABELS[:0]])
def test_nothing_to_choose_gives_no_indices(labels):
    chosen = select_balanced(labels, 5, 0, lambda indices: indices < 0)
    assert (chosen.shape, chosen.dtype) == ((0,), np.int64)
