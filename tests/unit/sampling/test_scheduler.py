"""The scheduler and the paged cache, on generated batches."""

import functools
import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1.modeling.prompt import Prompt
from open_r1.sampling import shared
from open_r1.sampling.capacity import Demand
from open_r1.sampling.completions import Completion, Prefix
from open_r1.sampling.scheduler import Scheduler
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.kv_cache import PagedCache, PagedSteps
from open_r1.sharing.layers.tiles import Path, plan_tiles
from tests.support.decoding import FELL_BACK, Policy, few_pages, small_pages, tokens

# For each prompt, its tokens and those of its completions
BATCHES = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 25), min_size=1, max_size=4)), min_size=1, max_size=6
)


def pages_in_use(scheduler):
    prefixes = {one.prefix for one in (*scheduler.running, *scheduler.waiting)}
    return [page for holder in (*scheduler.running, *scheduler.waiting, *prefixes) for page in holder.pages or ()]


@given(BATCHES, st.integers(1, 20), st.integers(1, 8), st.integers(0, 40), st.integers(1, 8), st.booleans())
def test_every_completion_ends_and_no_page_is_lost_or_held_twice(batch, slots, page_size, spare, ahead, reserves):
    prefixes = [Prefix(Prompt(torch.zeros(length))) for length, _ in batch]
    lengths = {Completion(prefix, 0, 25): n for prefix, (_, own) in zip(prefixes, batch, strict=True) for n in own}
    demand = Demand([(length - 1, len(own), 25) for length, own in batch], page_size, 1, 0)
    capacity = replace(demand.within(0, slots, is_fixed=True), pages=demand.most_pages(1) + spare)
    scheduler, preempted, looks = Scheduler(list(lengths), capacity, never_preempts=reserves), 0, itertools.count()
    while scheduler.is_busy:
        preempted += scheduler.schedule(ahead).preempted
        held = pages_in_use(scheduler)
        assert len(set(held)) == len(held) == capacity.pages - 1 - scheduler.pool.free
        assert all(0 < page < scheduler.pool.touched <= capacity.pages for page in held)
        assert 0 < len(scheduler.running) <= slots and next(looks) < sum(lengths.values())
        for one in list(scheduler.running):
            one.tokens += [0] * min(ahead, lengths[one] - len(one.tokens))
            room = (one.prefix.length // page_size + len(one.pages)) * page_size
            assert one.prefix.pages is not None and room >= one.prefix.length + len(one.tokens)
            if len(one.tokens) == lengths[one]:
                scheduler.finish(one)
    assert all(len(one.tokens) == length for one, length in lengths.items())
    assert scheduler.pool.free == capacity.pages - 1
    assert not preempted or not (reserves or capacity.pages >= demand.most_pages(capacity.slots))


def test_a_slot_is_refilled_as_soon_as_its_completion_ends():
    prefix = Prefix(Prompt(torch.zeros(3)))
    first, second, third = (Completion(prefix, 0, 9) for _ in range(3))
    scheduler = Scheduler([first, second, third], Demand([(2, 3, 9)], 4, 1, 0).within(1e9, 2))
    assert scheduler.schedule(1).completions == [first, second]
    scheduler.finish(second)
    arrivals = scheduler.schedule(1)
    assert (arrivals.completions, arrivals.prefixes) == ([third], [])


@pytest.fixture(scope="module")
def policies(checkpoint):
    return functools.cache(lambda family: Policy(checkpoint(family)))


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3", "qwen3_5"])
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=4),
    count=st.integers(1, 4),
    most_tokens=st.integers(1, 20),
    slots=st.integers(1, 9),
    page_size=st.sampled_from([1, 3, 8]),
    spare=st.sampled_from([0, 2, 6, 1000]),
    interval=st.sampled_from([1, 8]),
    decoding=st.sampled_from(["eager", "graph"]),
    speculation=st.sampled_from(["none", "lookup"]),
)
@settings(max_examples=15, deadline=None)
def test_the_tokens_are_those_of_generate_for_any_lengths_slots_and_pool(
    policies, family, lengths, count, most_tokens, slots, page_size, spare, interval, decoding, speculation
):
    policy, text = policies(family), torch.randint(10, 200, (120,), generator=torch.Generator().manual_seed(0))
    prompts = [Prompt(text[30 * index :][:length]) for index, length in enumerate(lengths)]
    # Few likely tokens, so that drafts are often right, and some of them end a completion.
    options = {"max_new_tokens": most_tokens, "top_k": 3, "eos_token_id": tuple(range(10, 30))}
    sampler, seeds = policy.sampler(decoding, slots=slots, speculation=speculation, **options), range(len(prompts))
    expected = replace(sampler, sharing=None).sample(policy.model, prompts, count, seeds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", interval)
        small_pages(patch, page_size)
        few_pages(patch, spare)
        actual = sampler.sample(policy.model, prompts, count, seeds)
    assert tokens(actual) == tokens(expected) and sampler.decoding.mode == decoding
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(list(ours.log_probs), list(theirs.log_probs), rtol=0, atol=1e-4)


def test_prompts_with_images_that_lose_their_pages_are_computed_again_and_counted(checkpoint, monkeypatch, caplog):
    policy, options = Policy(checkpoint()), {"max_new_tokens": 150, "min_new_tokens": 140}
    expected = tokens(policy.sample(policy.sampler("eager", **options), 1))
    few_pages(monkeypatch, spare=1)
    sampler = policy.sampler("graph", **options)
    assert tokens(policy.sample(sampler, 1)) == expected and FELL_BACK not in caplog.text
    assert sampler.decoding.counts.preempted and sampler.decoding.counts.prefilled_again


def test_a_prompt_is_prefilled_when_its_turn_comes_and_a_group_reported_when_it_ends(checkpoint, monkeypatch):
    policy, events = Policy(checkpoint()), []

    def prefill(model, prompts, sharing, right=shared.prefill):
        events.extend(f"prefill {policy.prompts.index(prompt)}" for prompt in prompts)
        return right(model, prompts, sharing)

    monkeypatch.setattr(shared, "prefill", prefill)
    sampler = policy.sampler("eager", slots=2, max_new_tokens=4, min_new_tokens=4)
    policy.sample(replace(sampler, on_group=lambda number, group: events.append(f"end {number}")), 2)
    assert events == [f"{event} {number}" for number in range(len(policy.prompts)) for event in ("prefill", "end")]


# For each group, its shared pages, and for each completion its further tokens and its drafts
PATHS = st.lists(
    st.tuples(st.integers(0, 5), st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=1, max_size=3)),
    min_size=1,
    max_size=3,
)


def paths_of(groups, page_size):
    pages, paths, rows = itertools.count(1), [], 0
    for shared_pages, members in groups:
        in_common = list(itertools.islice(pages, shared_pages))
        for length, drafts in members:
            own, first = (
                list(itertools.islice(pages, (length + drafts) // page_size + 1)),
                shared_pages * page_size + length,
            )
            paths.append(Path(in_common, own, range(rows, rows := rows + 1 + drafts), first, first + drafts))
    return paths, next(pages), rows


@given(PATHS, st.sampled_from([None, 1, 6]), st.integers(0, 2), st.booleans(), st.booleans())
@torch.no_grad()
def test_a_step_over_pages_matches_attention_over_each_path(groups, window, padding, fixes_shapes, merges):
    (paths, pages, rows), generator = paths_of(groups, 4), torch.Generator().manual_seed(0)
    cache = PagedCache(Attention(4, 2, 8, window), 1, pages, 4, torch.float32, torch.device("cpu"))
    pool = cache.pools[0].normal_(generator=generator)
    query, key, value = (torch.randn(1, heads, rows + padding, 8, generator=generator) for heads in (4, 2, 2))
    indexes = [index for path in paths for index in range(path.first, path.last + 1)]
    with pytest.MonkeyPatch.context() as patch:
        if merges:
            small_pages(patch)
        plan = cache.plan(paths, rows + padding, fixes_shapes)
    steps = PagedSteps(cache, plan, torch.tensor(indexes + [0] * padding), lambda function: function)
    steps.advance()
    output = steps.attend(0, query, key, value, 0.3)[0]
    assert output.isfinite().all()
    for path, row in [(own, row) for own in paths for row in own.rows]:
        stored = pool[:, [*path.shared, *path.own]].transpose(1, 2).flatten(2, 3)[:, :, : indexes[row] + 1]
        assert torch.equal(stored[:, :, -1], torch.cat([key, value])[:, :, row])
        keys, values = stored[:, :, -(window or 1000) :].repeat_interleave(2, dim=1)
        expected = (query[0, :, row, None] @ keys.mT * 0.3).softmax(-1) @ values
        torch.testing.assert_close(output[row], expected[:, 0])


@pytest.mark.parametrize(("window", "live"), [(None, 8 * 20 + 63 + 512), (64, 8 * 2 + 63 + 3)])
def test_one_long_completion_pads_no_other_and_a_prompt_is_read_once(window, live):
    paths, _, rows = paths_of([(20, [(5, 0)] * 8)] * 7 + [(20, [(5, 0)] * 7 + [(16_380, 0)])], 32)
    plan = plan_tiles(paths, rows, 32, window, spare_pages=0, fixes_shapes=False)
    read = Counter(page for pages in plan[1:-1:3] for page in pages.flatten().tolist())
    assert read.total() < 1.5 * live and max(count for page, count in read.items() if page) == 1


def test_the_default_slots_are_halved_until_they_fit_and_given_ones_are_kept():
    demand = Demand([(500, 5, 2048)] * 64, page_size=256, token_bytes=57_344, slot_bytes=3_000_000)
    assert [demand.within(gigabytes * 1e9, 512).slots for gigabytes in (40, 10, 9.9, 1, 0)] == [320, 128, 128, 16, 1]
    assert demand.bytes_of(demand.within(10e9, 512)) <= 10e9
    assert demand.within(1e9, 100, is_fixed=True).slots == 100
    assert demand.within(0, 512).pages == 1 + 2 + 9 and demand.within(1e15, 512).pages == 1 + 64 * 2 + 320 * 9
