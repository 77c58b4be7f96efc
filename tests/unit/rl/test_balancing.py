"""The choice of where each group is scored."""

import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from open_r1.rl.balancing import Load, cost, even_layout


def layout_of(tokens, prompt_tokens=10):
    return [
        [Load(rank, number, count, prompt_tokens) for number, count in enumerate(own)]
        for rank, own in enumerate(tokens)
    ]


@given(st.integers(2, 5), st.integers(1, 4), st.integers(1, 3), st.data())
def test_every_group_is_scored_once_and_never_later_than_as_sampled(ranks, micro_batches, size, drawn):
    of_a_rank = st.lists(st.integers(0, 5000), min_size=micro_batches * size, max_size=micro_batches * size)
    sampled = layout_of([drawn.draw(of_a_rank) for _ in range(ranks)], drawn.draw(st.integers(1, 500)))
    layout = even_layout(sampled, micro_batches)
    assert sorted(itertools.chain(*layout)) == sorted(itertools.chain(*sampled))
    assert list(map(len, layout)) == list(map(len, sampled))
    assert layout is sampled or cost(layout, micro_batches) < 0.95 * cost(sampled, micro_batches)


def test_groups_move_only_where_that_pays():
    def moved(*arguments, cost_of_change=0):
        layout = even_layout(layout_of(*arguments), 2, cost_of_change)
        return sum(load.rank != rank for rank, own in enumerate(layout) for load in own), cost(layout, 2)

    assert moved([[900, 900], [100, 100]]) == (2, 1005)
    assert moved([[900, 100], [100, 900]]) == (0, 1000)  # each only changes its own order
    assert moved([[900, 900], [100, 100]], 2000) == moved([[900, 900], [100, 100]], cost_of_change=800) == (0, 1800)
    assert moved([[900, 900], [880, 880]]) == (0, 1800)


def test_a_long_tail_on_eight_processes_leaves_little_waiting():
    draws = random.Random(0)
    tokens = [[300 + int(draws.expovariate(1 / 2000)) for _ in range(64)] for _ in range(8)]
    sampled, least = layout_of(tokens, 300), sum(map(sum, tokens)) / 8
    assert cost(sampled, 64) > 2 * least and cost(even_layout(sampled, 64), 64) < 1.1 * least
