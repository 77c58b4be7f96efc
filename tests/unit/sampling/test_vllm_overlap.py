"""`--max_staleness` with vLLM's two modes, on stand-ins that sample with transformers."""

import math
import threading
import time

import pytest
import torch
from transformers import TrainerCallback

from open_r1.rl import vllm_sampler
from open_r1.sampling.vllm.colocated import Drawn
from open_r1.sampling.vllm.requests import Response
from open_r1.trainer import GRPOConfig, GRPOVLLMTrainer
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.checkpoints import load
from tests.support.games import Maze
from tests.support.staleness import UNEVEN, assert_formula_on_stale_tokens
from tests.support.training import SMALL_RUN, metrics, rollouts, token_reward

GAME = {"max_turns": 3, "max_turn_length": 3, "max_completion_length": 900, "max_steps": 4}


class Engine:
    """Draws a token at a time, each from the whole sequence, so it has no cache that could be out of date."""

    slots = 14

    def __init__(self, folder):
        self.model, self.processor = load(folder)
        self.running, self.seeds, self.lock = {}, [], threading.Lock()

    def load_weights(self, weights):
        assert not self.running, "a request would mix two sets of weights"
        for name, weight in weights():
            self.model.get_parameter(name).data.copy_(weight)

    def rest(self):
        pass

    def add(self, name, request):
        assert len(self.running) < self.slots or not isinstance(name, str), "a request would wait in the engine"
        seeds = [(request.sampling["seed"] or 0) + member for member in range(request.sampling["n"])]
        self.seeds += seeds * bool(request.sampling["seed"])
        for member, seed in enumerate(seeds):
            self.running[name, member] = request, [], torch.Generator().manual_seed(seed)

    def abort(self, names):
        self.running = {key: own for key, own in self.running.items() if key[0] not in names}

    def step(self, only=None):
        return [self._draw(*key) for key in list(self.running) if only in (None, key[0])]

    @torch.no_grad()
    def _draw(self, name, member):
        request, tokens, generator = self.running[name, member]
        ids, sampling = torch.tensor([request.expanded_ids + tokens]), request.sampling
        with self.lock:
            images = self.processor.image_processor(list(request.images), return_tensors="pt") if request.images else {}
            kinds = (ids == self.model.config.image_token_id).long()
            self.model.model.rope_deltas = None
            log_probs = self.model(input_ids=ids, mm_token_type_ids=kinds, **images).logits[0, -1].log_softmax(-1)
        chances = log_probs.exp().index_fill(0, torch.tensor(list(sampling["logit_bias"])), 0)
        drawn = torch.multinomial(chances, 1, generator=generator) if sampling["temperature"] else chances.argmax()
        tokens.append(token := drawn.item())
        if is_last := token in sampling["stop_token_ids"] or len(tokens) == sampling["max_tokens"]:
            del self.running[name, member]
        return Drawn(name, member, request.expanded_ids, [token], [log_probs[token].item()], is_last)

    def generate(self, requests):
        return list(map(self._respond, requests))

    def _respond(self, request):
        self.add(name := object(), request)
        members = range(request.sampling["n"])
        response = Response(request.expanded_ids, [[] for _ in members], [[] for _ in members])
        while drawn := self.step(name):
            for one in drawn:
                response.completions[one.member] += one.tokens
                response.log_probs[one.member] += one.log_probs
        return response

    check = connect = lambda *arguments: None


@pytest.fixture
def engine(checkpoint, monkeypatch):
    engine = Engine(checkpoint())
    for name in ("ColocatedVLLM", "ServedVLLM"):
        monkeypatch.setattr(vllm_sampler, name, lambda *arguments: engine)
    for name in ("require_vllm", "wait_for_server"):
        monkeypatch.setattr(vllm_sampler, name, lambda *arguments: None)
    return engine


@pytest.fixture
def trainer_in(checkpoint, engine, tmp_path):
    def make(mode, options=(), rows=None, **flags):
        given = SMALL_RUN | UNEVEN | {"per_device_train_batch_size": 2, "use_vllm": True, "vllm_mode": mode}
        args = GRPOConfig(str(tmp_path), **given | {"max_steps": 5, "held_out_overlap": "keep"} | flags)
        rows = rows or data.dataset()
        return GRPOVLLMTrainer(checkpoint(), token_reward, args, rows, data.dataset(), **dict(options))

    return make


@pytest.mark.parametrize(("mode", "bound"), [("colocate", 2), ("server", 1)])
def test_the_gradient_on_stale_tokens_is_the_formulas(trainer_in, engine, checkpoint, mode, bound):
    trainer = trainer_in(mode, max_staleness=bound, eval_strategy="steps", eval_steps=2, max_stale_ratio=1.1)
    batches = assert_formula_on_stale_tokens(trainer, checkpoint(), data.rows())
    was_interrupted = any(len(one.drawn_at.unique()) > 1 for batch in batches for one in batch)
    assert was_interrupted == (mode == "colocate") and not engine.running
    assert len(set(engine.seeds)) == len(engine.seeds)  # a completion that goes on draws other numbers
    assert max(len(one.token_ids) for batch in batches for one in batch) <= UNEVEN["max_completion_length"]


def test_a_server_samples_the_next_batch_during_the_update_and_no_further(trainer_in, engine, monkeypatch, tmp_path):
    """Each later request is held until an update has seen it."""
    generate, asked, waiting, seen = engine.generate, [], threading.Semaphore(0), threading.Semaphore(0)

    def held(requests):
        asked.extend(requests)
        if len(asked) > 4:
            waiting.release()
            assert seen.acquire(timeout=60)
        return generate(requests)

    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, *others, **parts):
            for _ in range(2 * (0 < state.global_step < 4)):
                assert waiting.acquire(timeout=60)
                seen.release()

    monkeypatch.setattr(engine, "generate", held)
    trainer_in("server", {"callbacks": [Look()]}, max_staleness=3).train()
    assert [log["staleness/max"] for log in metrics(tmp_path)] == [0, 1, 1, 1, 1] and len(asked) == 10


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_episodes_go_on_across_updates(trainer_in, engine, tmp_path, mode):
    trainer_in(mode, {"environment": Maze}, max_staleness=2, **GAME).train()
    records, logs = rollouts(tmp_path), metrics(tmp_path)
    assert len(records) == 4 * 8 and 0 < max(record["staleness"] for record in records) <= 2
    assert all(log.get("vllm/logprob_gap_max", 0) < 1e-4 for log in logs) and "vllm/logprob_gap" in logs[0]
    assert max(log["staleness/logprob_gap"] for log in logs) > 1e-3 and not engine.running


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_an_engines_error_ends_the_run_and_its_threads(trainer_in, engine, monkeypatch, mode):
    draw, calls, before = engine._draw, iter(range(10**6)), set(threading.enumerate())

    def failing(*key):
        if next(calls) > 100:
            engine.running.clear()
            raise UsageError("The engine is down.")
        return draw(*key)

    monkeypatch.setattr(engine, "_draw", failing)
    with pytest.raises((UsageError, KeyError)):
        trainer_in(mode, {"environment": Maze}, max_staleness=2, **GAME).train()
    for thread in set(threading.enumerate()) - before:
        if thread.name == "tool" or thread.name.startswith("vllm"):
            thread.join(30)
            assert not thread.is_alive()


def test_a_stale_token_without_a_log_prob_keeps_its_weight(trainer_in, engine, monkeypatch, tmp_path):
    respond = engine._respond

    def with_a_hole(request):
        response = respond(request)
        response.log_probs[0][0] = None
        return response

    monkeypatch.setattr(engine, "_respond", with_a_hole)
    trainer_in("server", max_staleness=1, max_steps=2, max_completion_length=4).train()
    _, stale = metrics(tmp_path)
    assert stale["staleness/max"] == 1 and not stale["skipped_update_ratio"]
    assert math.isfinite(stale["staleness/effective_sample_size"])


def test_a_step_with_no_fresh_token_logs_no_ratio_of_vllms(trainer_in, tmp_path):
    trainer_in("server", max_staleness=1, max_steps=2, max_completion_length=4).train()
    fresh, stale = metrics(tmp_path)
    assert fresh["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    assert not [name for name in stale if name.startswith(("sampling/", "vllm/"))]


def test_a_run_that_is_stopped_leaves_no_request_on_the_server(trainer_in, engine, monkeypatch):
    """A server cannot clear its prefix cache while one runs, and the next weights would meet what the old ones left."""
    generate, asked, answered, has_ended = engine.generate, [], [], threading.Event()

    def held(requests):
        asked.extend(requests)
        if len(asked) > 2:
            assert has_ended.wait(60)
            time.sleep(1)
        answered.extend(responses := generate(requests))
        return responses

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_training_stop = True

    trainer = trainer_in("server", {"callbacks": [Stop()]}, max_staleness=1, max_completion_length=4)
    drop = trainer._sampler.drop_flights
    monkeypatch.setattr(engine, "generate", held)
    monkeypatch.setattr(trainer._sampler, "drop_flights", lambda: (asked and has_ended.set(), drop()))
    trainer.train()
    assert len(answered) == len(asked) == 4


@pytest.mark.parametrize(("prompts", "slots"), [(2, 5 * 8), (80, 512), (160, 640)])
def test_later_batches_get_slots_only_while_more_would_be_faster(trainer_in, engine, monkeypatch, prompts, slots):
    asked = []
    monkeypatch.setattr(vllm_sampler, "ColocatedVLLM", lambda *arguments: asked.append(arguments[2]) or engine)
    rows = data.dataset([[]] * prompts)
    trainer_in("colocate", rows=rows, max_staleness=4, per_device_train_batch_size=prompts)
    assert asked[0].sequences == slots


def test_episodes_of_an_epoch_that_a_callback_ends_are_played_no_further(trainer_in):
    made, too_late = [], []

    class Long:
        def reset(self, seed):
            self.is_closed, self.steps, self.last = False, 0, 1 if len(made) < 8 else 3
            made.append(self)
            return "Go.", {}

        def step(self, text):
            too_late.extend([text] if self.is_closed else [])
            self.steps += 1
            return "On.", len(text) % 3, self.steps == self.last

        def close(self):
            self.is_closed = True

    class EndEpoch(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_epoch_stop = state.global_step == 1
            time.sleep(0.2)  # in which the steps that have begun end

    trainer_in("colocate", {"environment": Long, "callbacks": [EndEpoch()]}, max_staleness=2, **GAME).train()
    assert not too_late and all(one.is_closed for one in made)
