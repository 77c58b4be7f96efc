"""Environments as the ecosystem writes them: what they may return, how many run at once, and when a run stops."""

import asyncio
import gc
import threading
import time
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from open_r1.data.example import Place
from open_r1.data.turns import environment_reward
from open_r1.modeling import spill
from open_r1.modeling.spilled_image import SpilledImage
from open_r1.tools.gym import named_action
from open_r1.tools.options import TurnOptions
from open_r1.tools.running import Runner
from open_r1.utils.errors import FunctionFailed, UsageError
from tests.support import data
from tests.support.checkpoints import SHARED_FAMILIES
from tests.support.turns import Player

SCREEN = np.asarray(data.picture((56, 56)))
LAKE = {"environment": "gym:FrozenLake-v1", "environment_kwargs": {"is_slippery": False}}
TO_THE_GIFT = ["down", "down", "right", "right", "down", "right"]


def returning(*results, opening=None):
    class Scripted:
        def reset(self):
            self.results = iter(results)
            return opening

        def step(self, text):
            if isinstance(result := next(self.results), BaseException):
                raise result
            return result

    return Scripted


def played(folder, environment, script=("a",) * 30, **options):
    player = Player(folder, environment=environment, sizes=[[]], **{"tokens": 4000} | options)
    (episode,) = player.replay(list(script))
    if episode.fault is None and episode.environment.has_answered:
        player.interaction.finish([episode])
    return player, episode


def rewards_of(episode):
    return [turn.reward for turn in episode.turns if turn.role == "assistant"]


@pytest.mark.parametrize(
    ("results", "rewards", "success"),
    [
        ([(SCREEN, 0, False, False, {}), (SCREEN, np.float32(1), np.True_, False, {})], [0, 1], True),
        ([("a", -1, False, False, {}), ("b", 2, False, True, {})], [-1, 2], False),  # time ran out
        ([(["a", SCREEN], 0.5, False), (None, 0, True)], [0.5, 0], False),
        ([("a", 0, False, {}), ("b", -1, True, {"success": True})], [0, -1], True),
        ([("a", 1, True, False, {"is_success": np.float32(0)})], [1], False),
        (["a", OSError("lost"), ("b", 1, True)], [0, 0, 1], True),
        ([("a", 1, False, {"success": True}), None], [1, 0], True),
        ([("See ", Image.fromarray(SCREEN), "."), None], [None, None], None),  # three parts, and no reward
    ],
)
def test_each_form_of_a_step_gives_its_turn_a_reward(checkpoint, results, rewards, success):
    _, episode = played(checkpoint(), returning(*results))
    assert rewards_of(episode) == rewards and not episode.is_cut_off and episode.fault is None
    assert [turn.success for turn in episode.turns] == [*[None] * (len(episode.turns) - 1), success]
    total = None if success is None else sum(rewards)
    assert environment_reward([[turn.described() for turn in episode.turns]]) == [total]


def test_the_last_turn_is_paid_too(checkpoint):
    _, episode = played(checkpoint(), returning(*[("a", 1, False)] * 3), max_turns=2)
    assert rewards_of(episode) == [1, 1] and episode.turns[-1].success is False


@pytest.mark.parametrize("opening", [["Go ", SCREEN], (["Go ", SCREEN], {"lives": 3}), ("Go ", SCREEN)])
def test_what_reset_shows_is_in_the_prompt_and_is_the_first_turn(checkpoint, opening):
    player, episode = played(checkpoint(), returning(None, opening=opening))
    assert episode.turns[0].described() == {"role": "user", "text": "Go ", "images": [Image.fromarray(SCREEN)]}
    assert "Row 0Go <|vision_start|>" in player.encoder.shown(episode.prompt) and len(episode.segments) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (7, "7 is not text"),
        ((3, 0.0, False, False, {}), "3 is not text"),
        ((SCREEN / 255, 0.0, False), "float64 in the shape"),
        (({"image": SCREEN}, 0.0, False), "is not text"),
        (("a", float("nan"), False), "must be a finite number"),
        (("a", None, False), "must be a finite number"),
        (("a", 1, "no"), "not by flags"),
        (("a", 1.0), "1.0 is not text"),
    ],
)
def test_a_result_of_the_wrong_type_stops_the_run(checkpoint, result, message):
    player, episode = played(checkpoint(), returning("fine", result))
    with pytest.raises(FunctionFailed, match=f"Scripted.step must return .*{message}"):
        player.interaction.finish([episode])
    assert not any(turn.is_error for turn in episode.turns)


def test_an_environment_that_is_wholly_down_stops_the_run_and_a_flaky_one_does_not(checkpoint):
    player, down = played(checkpoint(), returning(*[ConnectionError("refused")] * 30))
    assert len(rewards_of(down)) == down.errors == 3
    with pytest.raises(FunctionFailed, match="failed in every turn of 1 episodes: ConnectionError: refused"):
        player.interaction.finish([down])
    _, flaky = played(checkpoint(), returning(*[ConnectionError(), ConnectionError(), "a"] * 2, None))
    assert flaky.errors == 4 and player.interaction.finish([down, flaky]) is None


class Costly:
    def step(self, text):
        return {"win": (None, 1.0, True), "move": ("On.", -1.0, False), "talk": "On."}[text]


def test_neither_failing_nor_going_unpaid_spares_an_episode_its_score(checkpoint):
    player = Player(checkpoint(), environment=Costly, max_turns=5, tokens=900)
    episodes = player.replay(["move"] * 5, ["move", *["crash"] * 3], ["talk"] * 5, ["move", "win"])
    player.interaction.finish(episodes)
    assert list(map(rewards_of, episodes)) == [[-1] * 5, [-1, -1, -1, -2], [0] * 5, [-1, 1]]
    assert [one.turns[-1].success for one in episodes] == [False, False, False, True]


def test_one_bad_level_stops_no_evaluation(checkpoint):
    player = Player(checkpoint(), environment=Costly, tokens=900)
    for script in (["crash"] * 3, ["win"], ["crash"] * 3):
        player.interaction.finish(player.replay(script), patience=2)
    with pytest.raises(FunctionFailed, match="every turn of 2 episodes"):
        player.interaction.finish(player.replay(["crash"] * 3), patience=2)


def test_a_service_that_hangs_is_soon_given_up_on(checkpoint):
    never, calls = threading.Event(), []

    class Hanging:
        def step(self, text):
            calls.append(text)
            never.wait()

    player = Player(checkpoint(), environment=Hanging, tool_concurrency=4, tool_timeout=0.05, tokens=900)
    episodes = player.replay(*[["a"] * 3] * 64)
    never.set()
    assert len(calls) <= 20 and all(one.errors == 3 for one in episodes)


def test_the_default_limits_follow_the_turns(checkpoint):
    length, turn = TurnOptions(max_turns=20).default_lengths()
    _, episode = played(checkpoint(), returning(*[(SCREEN, 0, False)] * 20), max_turns=20, tokens=length)
    assert (sum(len(turn.images) for turn in episode.turns), episode.errors, episode.is_cut_off) == (19, 0, False)
    assert turn == 512 and TurnOptions(tools=["zoom"]).default_lengths() == (512, None)
    assert TurnOptions(max_turns=20, keep_images=2).default_lengths()[0] < length / 2


def test_a_turn_at_its_limit_is_told_from_an_episode_at_its_own(checkpoint):
    won = returning(("a", 0, False), ("b", 1, True))
    _, episode = played(checkpoint(), won, ["long"] * 2, max_turn_length=2)
    assert [turn.is_cut_off for turn in episode.turns] == [True, False, True] and not episode.is_cut_off
    _, episode = played(checkpoint(), won, ["long"] * 2, tokens=2)
    assert [turn.is_cut_off for turn in episode.turns] == [False] and episode.is_cut_off


class Crowd:
    """Counts the calls that run at once."""

    def __init__(self, parties):
        self.barrier, self.running, self.most, self.lock = (
            threading.Barrier(parties, timeout=30),
            0,
            0,
            threading.Lock(),
        )

    def meet(self):
        with self.lock:
            self.running += 1
            self.most = max(self.most, self.running)
        self.barrier.wait()
        with self.lock:
            self.running -= 1


def test_resets_steps_rewards_and_closes_each_run_together_within_the_bound(checkpoint):
    crowd, closed = Crowd(4), []

    class Meeting:
        def reset(self):
            crowd.meet()

        def step(self, text):
            crowd.meet()

        def get_reward(self):
            return crowd.meet() or 1.0

        def close(self):
            closed.append(crowd.meet())

    player = Player(checkpoint(), environment=Meeting, tool_concurrency=4)
    with player.interaction.closing():
        episodes = player.replay(*[["a"]] * 12)
        assert player.interaction.rewards[0]([one.instance for one in episodes]) == [1.0] * 12 and not closed
    assert (crowd.most, len(closed), sum(one.errors for one in episodes)) == (4, 12, 0)
    assert player.interaction.runner.seconds_waited > 0


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_waits_for_a_place_has_no_thread_and_does_not_time_out(is_async):
    runner, threads = Runner(timeout=2, concurrency=2), []

    def blocking():
        threads.append(sum(thread.name == "tool" for thread in threading.enumerate()))
        time.sleep(0.01)

    async def waiting():
        threads.append(sum(thread.name == "tool" for thread in threading.enumerate()))
        await asyncio.sleep(0.01)

    before = sum(thread.name == "tool" for thread in threading.enumerate())  # that other tests have left hanging
    runner.results(runner.call(waiting if is_async else blocking) for _ in range(500))  # 2.5 s in all
    assert len(threads) == 500 and max(threads) < before + 10


def test_a_reset_that_fails_stops_the_others_and_all_are_closed(checkpoint, caplog):
    made, resets = [], []

    class Broken:
        def __init__(self):
            made.append(self)

        def reset(self):
            resets.append(time.sleep(0.05))
            raise OSError("no display")

        def step(self, text): ...

        def close(self):
            made.remove(self)
            raise OSError("not open")

    player = Player(checkpoint(), environment=Broken, tool_concurrency=1)
    with pytest.raises(FunctionFailed, match=r"Broken\.reset, on row 0 .* no display"), player.interaction.closing():
        player.replay(*[["a"]] * 200)
    assert len(resets) < 100 and not made and caplog.text.count("Broken.close failed") == 1


@pytest.mark.parametrize("running", ["reset", "step"])
def test_a_run_that_stops_closes_no_environment_in_the_middle_of_a_call(checkpoint, running):
    has_begun, made, busy_at_close = threading.Event(), [], []

    class Slow:
        is_busy = False

        def __init__(self):
            made.append(self)

        def work(self):
            self.is_busy = True
            has_begun.set()
            time.sleep(0.3)
            self.is_busy = False

        def reset(self):
            if running == "reset" and self is made[0]:
                has_begun.wait()
                raise OSError("no display")
            if running == "reset":
                self.work()

        def step(self, text):
            self.work()

        def close(self):
            busy_at_close.append(self.is_busy)

    player = Player(checkpoint(), environment=Slow)
    with pytest.raises(FunctionFailed), player.interaction.closing():
        _, episode = player.interaction.begin([player.rows[0]] * 2, player.settings)
        episode.environment.respond("a", [], is_last=False)
        has_begun.wait()
        raise FunctionFailed("Another part of the run has failed.")
    assert busy_at_close == [False, False]


def test_a_group_plays_one_level_although_its_row_has_no_seed(checkpoint):
    class Seeded(returning(None)):
        def reset(self, seed=None):
            self.seed = seed

    player = Player(checkpoint(), environment=Seeded)
    rows = [
        replace(player.rows[0], example=replace(player.rows[0].example, place=Place(0, f"{folder}/data.jsonl", 0)))
        for folder in ("train", "train", "test")
    ]
    first, second, held_out = (one.instance.seed for one in player.interaction.begin(rows, player.settings))
    assert first == second != held_out


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_large_screen_is_held_at_about_the_size_that_the_model_sees(checkpoint, family):
    large = Image.linear_gradient("L").resize((4000, 3000)).convert("RGB")
    pixels = {"max_pixels": 200_000} if "qwen" in family or family == "glm4v" else {}
    player, episode = played(checkpoint(family), returning(large, None, opening=large), pixels=pixels)
    for turn in episode.turns[::2]:
        assert turn.images[0].width * turn.images[0].height < 1e6
    ours, whole = episode.segments[1], player.encoder.encode(data.chat("", 1), [large])
    assert ours.image_inputs["pixel_values"].shape == whole.image_inputs["pixel_values"].shape
    assert (ours.image_inputs["pixel_values"] - whole.image_inputs["pixel_values"]).abs().mean() < 0.05


def test_a_batchs_screens_wait_in_its_file_each_once(checkpoint, monkeypatch):
    monkeypatch.setattr(spill, "BYTES_IN_MEMORY", 0)
    screens = [(np.asarray(data.picture((112, 112), seed % 2)), 0, False) for seed in range(4)]
    _, episode = played(checkpoint(), returning(*screens, None), keep_images=1)
    gc.collect()
    images = [image for turn in episode.turns for image in turn.images]
    assert all(isinstance(image, SpilledImage) for image in images) and len(set(map(id, images))) == 2
    assert all(
        isinstance(part.image_inputs, spill._SpilledInputs) for _, part in episode.histories if part.image_inputs
    )


def test_frozen_lake_is_played_in_words_from_its_screen(checkpoint):
    script = ["<think>Not left.</think><answer>Down</answer>", "left or right", *TO_THE_GIFT[1:]]
    player = Player(checkpoint(), sizes=[[]], tokens=9000, **LAKE)
    won, drowned = player.replay(script, ["right", "I go down."])
    player.interaction.finish([won, drowned])
    assert rewards_of(won) == [0] * 6 + [1] and won.turns[-1].success
    assert rewards_of(drowned) == [0, 0] and drowned.turns[-1].success is False
    assert "left, down, right, up" in won.turns[0].text and "not one action" in won.turns[4].text
    game = gymnasium.make("FrozenLake-v1", is_slippery=False, render_mode="rgb_array")
    game.reset()
    game.step(1)
    assert won.turns[2].images == won.turns[4].images == [Image.fromarray(game.render())] != won.turns[0].images


@pytest.mark.parametrize("cell", ['{"desc": ["SG"]}', {"desc": ["SG"], "map_name": None}])
def test_a_row_brings_its_own_map(checkpoint, cell):
    player = Player(checkpoint(), sizes=[[]], tokens=9000, **LAKE)
    player.rows[0].reward_columns["environment_kwargs"] = cell
    assert player.replay(["right"])[0].turns[-1].reward == 1


@pytest.mark.parametrize(
    ("game", "script", "rewards", "success"),
    [
        ("CliffWalking-v1", ["wait", "up", *["right"] * 11, "down"], [-1] * 14, True),  # no move is not the best move
        ("CartPole-v1", ["left"] * 14, None, False),  # it ends on a reward, by falling
    ],
)
def test_a_games_own_rules_say_what_is_won(checkpoint, game, script, rewards, success):
    _, episode = played(checkpoint(), f"gym:{game}", script, max_turns=14, keep_images=1, pixels={"max_pixels": 9000})
    assert episode.turns[-1].success == success and rewards in (None, rewards_of(episode))
    assert rewards or (rewards_of(episode)[-1] == 1 and len(rewards_of(episode)) < 14)


@given(st.lists(st.sampled_from(["up", "upright", "up right", "-1", "1", "10", "cup", "Up."]), max_size=4))
def test_a_turn_chooses_an_action_only_by_naming_one(words):
    actions = {"up": 0, "upright": 1, "1": 2, "10": 3}
    meant = {"up": 0, "Up.": 0, "up right": 0, "upright": 1, "1": 2, "10": 3}
    named = {meant[word] for word in words if word in meant}
    assert named_action(" ".join(words), actions) == (named.pop() if len(named) == 1 else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": "gym:FrozenLak-v1"}, "cannot be played: .*Did you mean"),
        ({"environment": "gym:Pendulum-v1"}, "only Discrete"),
        (LAKE | {"environment_kwargs": {"slippery": 0}}, "unexpected keyword argument 'slippery'"),
        (LAKE | {"environment_kwargs": {"action_names": ["a"]}}, "need as many names"),
        (LAKE | {"environment_kwargs": "is_slippery=0"}, "takes a JSON object"),
        ({"environment": returning(), "environment_kwargs": {"size": 3}}, "cannot be made"),
        ({"tools": ["zoom"], "environment_kwargs": {"size": 3}}, "no effect without --environment"),
        ({"keep_images": 2}, "--keep_images has no effect"),
        ({"history_func": "rules.py:last"}, "--history_func has no effect"),
        (LAKE | {"tool_concurrency": 0}, "must be above 0"),
        (LAKE | {"history_func": lambda turns, step: turns}, "cannot be called"),
    ],
)
def test_what_cannot_work_is_refused_by_name(checkpoint, options, message):
    with pytest.raises(UsageError, match=message):
        Player(checkpoint(), **options)
