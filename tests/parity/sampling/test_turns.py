"""Turns on one lasting cache, against `generate` on each turn's whole history."""

import threading
from dataclasses import replace

import pytest

from open_r1.sampling import extending, shared
from open_r1.sampling.steps import RecordedSteps
from tests.support.checkpoints import SHARED_FAMILIES
from tests.support.decoding import FELL_BACK, few_pages, small_pages
from tests.support.games import Maze, two_rounds
from tests.support.training import record_calls, vision_tower
from tests.support.turns import Pictures, Player, Words

LIMITS = {"max_turns": 4, "max_turn_length": 9}


def segments(episodes):
    return [episode.segments for episode in episodes]


def assert_uneven(episodes):
    assert len({len(episode.segments) for episode in episodes}) > 1 and max(map(len, segments(episodes))) >= 5


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, "llama"])
def test_the_same_draws_give_the_same_turns_on_every_path(checkpoint, family, caplog):
    options = {"environment": Words, "sizes": [[], []]} if family == "llama" else {"environment": Pictures}
    player = Player(checkpoint(family), tokens=400, **options, **LIMITS)
    expected = player.play(share=False)
    assert_uneven(expected)
    assert segments(player.play()) == segments(expected) == segments(player.play(decoding="graph"))
    assert FELL_BACK not in caplog.text


@pytest.mark.parametrize("decoding", ["eager", "graph"])
@pytest.mark.parametrize("interval", [1, 8])
@pytest.mark.parametrize("changes", [{}, {"repetition_penalty": 1.5, "min_new_tokens": 3}, {"max_new_tokens": 70}])
def test_calls_are_cut_alike_across_pages(caller, monkeypatch, decoding, interval, changes, caplog):
    """A GPU looks at its tokens only now and then, so it takes back what followed a call."""
    small_pages(monkeypatch)
    monkeypatch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", interval)
    player = Player(caller(), tools=["zoom"], tokens=300, **LIMITS)
    settings = replace(player.settings, **changes)
    expected = player.play(6, share=False, settings=settings)
    assert max(map(len, segments(expected))) >= 3 and max(one.length for one in expected) <= settings.max_new_tokens
    assert segments(player.play(6, decoding=decoding, settings=settings)) == segments(expected)
    assert FELL_BACK not in caplog.text


@pytest.mark.parametrize(("decoding", "interval"), [("eager", 1), ("graph", 8)])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_episodes_that_wait_and_are_computed_again_stay_the_same(checkpoint, monkeypatch, family, decoding, interval):
    player = Player(checkpoint(family), environment=Pictures, tokens=150, **LIMITS)
    expected = segments(player.play(share=False))
    monkeypatch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", interval)
    small_pages(monkeypatch)
    few_pages(monkeypatch)
    assert segments(player.play(decoding=decoding, max_running=5)) == expected
    assert player.sampler.decoding.counts.preempted > 0


@pytest.mark.parametrize("window", [{"keep_images": 1}, {"keep_images": 2}, {"history_func": two_rounds}])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_a_cache_that_is_wound_back_gives_the_turns_of_each_whole_context(checkpoint, monkeypatch, family, window):
    player = Player(checkpoint(family), environment=Maze, tokens=400, max_turns=6, max_turn_length=3, **window)
    expected = segments(player.play(share=False))
    assert segments(player.play(decoding="graph", speculation="none")) == expected
    monkeypatch.setitem(shared.STEPS_BETWEEN_LOOKS, "cpu", 8)
    small_pages(monkeypatch)
    few_pages(monkeypatch)
    assert segments(player.play(max_running=5, speculation="auto" if family == "qwen3_5" else "lookup")) == expected


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5", "gemma3"])
def test_a_turn_under_a_window_computes_no_more_as_the_episode_grows(checkpoint, family):
    class Endless(Maze):
        def step(self, text):
            return self._screen(0)

    limits = {"max_turns": 12, "max_turn_length": 2, "keep_images": 2}
    player = Player(checkpoint(family), environment=Endless, sizes=[[]], tokens=2000, **limits)
    embedded = record_calls(player.model.get_decoder(), lambda args, kwargs: kwargs.get("inputs_embeds"))
    (episode,) = player.play(1)
    passes = [states.size(1) for states in embedded if states is not None]
    assert len(passes) == 1 + 12 and max(passes[5:]) <= min(passes[5:]) + 4 < episode.context_length / 3


def test_each_token_and_each_image_is_computed_once(checkpoint):
    player = Player(checkpoint(), environment=Pictures, sizes=[[(84, 56)]], tokens=400, **LIMITS)
    patches = record_calls(vision_tower(player.model), lambda args, kwargs: len(args[0]))
    embedded = record_calls(player.model.get_decoder(), lambda args, kwargs: kwargs.get("inputs_embeds"))
    episodes = player.play(8)
    observations = [one for episode in episodes for _, one in episode.transcript.observations]
    shown = {one.image_digest() for one in observations if one.image_inputs}
    assert len(shown) < sum(bool(one.image_inputs) for one in observations) and sum(patches) == 24 + 16 * len(shown)
    prefilled = sum(states.size(1) for states in embedded if states is not None)
    assert len(episodes[0].prompt) < prefilled <= len(episodes[0].prompt) + sum(map(len, observations))


def test_others_go_on_through_their_turns_while_a_tool_is_busy(checkpoint):
    others_are_done, steps = threading.Event(), []

    class OneIsSlow:
        def step(self, text):
            steps.append(self)
            if len(steps) == 1:
                assert others_are_done.wait(60)
            if len(steps) == 1 + 3 * 4:
                others_are_done.set()
            return "Go on."

    player = Player(checkpoint(), environment=OneIsSlow, sizes=[[]], **LIMITS)
    episodes = player.play(4, decoding="graph")
    assert steps[-3:] == [steps[0]] * 3 and [(len(one.turns), one.errors) for one in episodes] == [(7, 0)] * 4
    assert segments(episodes) == segments(player.play(4, share=False))


def test_a_recording_that_fails_midway_goes_on_eagerly_and_repeats_no_call(checkpoint, monkeypatch, caplog):
    player = Player(checkpoint(), environment=Pictures, tokens=400, **LIMITS)
    expected, step, taken = player.play(), RecordedSteps.take, []

    def failing(self, *arguments):
        taken.append(None)
        if len(taken) == 12:
            raise RuntimeError("an illegal instruction")
        return step(self, *arguments)

    monkeypatch.setattr(RecordedSteps, "take", failing)
    episodes = player.play(decoding="graph")
    assert FELL_BACK in caplog.text and segments(episodes) == segments(expected)
    assert [one.instance.steps for one in episodes] == [one.instance.steps for one in expected]


def test_the_comparison_shows_a_wrong_position(checkpoint, monkeypatch):
    player, right = Player(checkpoint(), environment=Pictures, tokens=400, **LIMITS), extending.suffix_positions
    monkeypatch.setattr(extending, "suffix_positions", lambda *arguments: right(*arguments) + 2)
    assert segments(player.play()) != segments(player.play(share=False))
