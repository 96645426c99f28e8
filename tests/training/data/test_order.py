"""The order of the sequences, in one source and in a mixture."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from mhc_training.data.sampling.order import MAX_LISTED, Passes, Shuffled, permuted, source_and_place


class Numbers:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"input_ids": np.array([index])}


@pytest.mark.parametrize("most_listed", [MAX_LISTED, 0])
def test_each_pass_has_every_sequence_once_in_an_order_of_its_own(monkeypatch, most_listed):
    monkeypatch.setattr("mhc_training.data.sampling.order.MAX_LISTED", most_listed)

    def order(seed, source=0):
        return [int(item["input_ids"]) for item in Shuffled([Passes(Numbers(20), seed, source)], [Fraction(1)], 50)]

    first = order(0)
    assert sorted(first[:20]) == sorted(first[20:40]) == list(range(20))
    assert first[:20] != first[20:40]
    assert order(0, source=1) != first == order(0) != order(1)


def test_stored_runs_keep_their_order():
    expected = np.random.RandomState([7, 1]).permutation(20).tolist()
    assert [Passes(Numbers(20), 7)[index][0] for index in range(20, 40)] == expected
    assert [Passes(Numbers(10**12), 7)[index][0] for index in range(2)] == [948691756198, 105773056983]


def test_neighbours_in_a_huge_corpus_are_unrelated():
    places = np.array([permuted(place, 250_000_000, [0, 0]) for place in range(2000)]) / 250_000_000
    assert stats.kstest(places, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 3 / 2000**0.5


def test_a_mixture_keeps_its_shares_at_every_point_and_skips_nothing():
    shares, counts = [Fraction(weight, 11) for weight in (7, 1, 3)], Counter()
    for index in range(110):
        source, place = source_and_place(index, shares)
        assert place == counts[source]
        counts[source] += 1
        assert all(abs(counts[each] - share * (index + 1)) < 2 for each, share in enumerate(shares))
    assert counts == {0: 70, 1: 10, 2: 30}
