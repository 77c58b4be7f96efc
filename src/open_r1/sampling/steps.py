"""Decoding steps for any rows, run from Python or replayed from a recording."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.sampling.decoder_cache import DecoderCache, DecoderSteps
from open_r1.sampling.layers import rotating_by_matrix
from open_r1.sampling.recording import Recorder, Step
from open_r1.sampling.rows import Entry, Rows, Rules, table_of
from open_r1.sampling.weights import DecodingCopy
from open_r1.sharing.head import finish_logits
from open_r1.sharing.packing import attending
from open_r1.sharing.transfers import copy_into, to_device

_TAPED_ROWS = 128  # a tape keeps all of a step's temporaries, so a CPU keeps the latest tapes with so many rows in all


def row_bucket(rows: int, device_type: str) -> int:
    """The rows of the recording that serves so many. A GPU takes no longer for 16 than for one."""
    if device_type != "cpu":
        multiple = max(1 << max((rows - 1).bit_length() - 2, 0), 16)
    else:
        multiple = 1 if rows <= 2 else 4 if rows <= 32 else 8
    return -(-max(rows, 1) // multiple) * multiple


@dataclass
class LaidOut:
    """A step's inputs on the device."""

    rows: Rows
    plans: list[list[Tensor]]
    layers: DecoderSteps

    def logits(self, model: PreTrainedModel | DecodingCopy) -> Tensor:
        """Run the model, to which the rows are one sequence. Until the layers commit, this can be repeated."""
        self.layers.advance()
        with attending(model, self.layers.attend, self.rows.positions) as arguments:
            hidden = model.get_decoder()(input_ids=self.rows.newest.unsqueeze(0), **arguments).last_hidden_state[0]
        return finish_logits(model.get_output_embeddings()(hidden).float(), model.config.get_text_config())

    def step(self, model: PreTrainedModel | DecodingCopy) -> Tensor:
        log_probs = self.rows.draw(self.logits(model))
        self.layers.commit()
        return log_probs


@dataclass
class EagerSteps:
    """Runs the model's own layers from Python for every token. The plain twin of `RecordedSteps`."""

    model: PreTrainedModel
    cache: DecoderCache
    rules: Rules
    position_shape: Sequence[int]
    most_steps: int
    device: torch.device

    def take(self, entries: Sequence[Entry], steps: int) -> Tensor:
        """Take so many steps, and return what they drew, as `Rows.read` does."""
        laid_out = self.on_device(*self.on_host(entries, max(row_count(entries), 1), steps, fixes_shapes=False))
        for _ in range(steps):
            laid_out.step(self.model)
        return laid_out.rows.read(steps)

    def on_host(
        self, entries: Sequence[Entry], rows: int, steps: int, fixes_shapes: bool
    ) -> tuple[Tensor, list[list[Tensor]]]:
        self.rules.follow(entries)
        ends = itertools.pairwise(itertools.accumulate((1 + len(entry.draft) for entry in entries), initial=0))
        paths = [self.cache.path(one.completion, range(*own), steps) for one, own in zip(entries, ends, strict=True)]
        return table_of(entries, rows, math.prod(self.position_shape)), self.cache.plans(paths, rows, fixes_shapes)

    def on_device(self, table: Tensor, plans: Sequence[Sequence[Tensor]]) -> LaidOut:
        rows = Rows(to_device(table, self.device), self.position_shape, self.rules, self.most_steps)
        moved = [[to_device(tensor, self.device) for tensor in plan] for plan in plans]
        return LaidOut(rows, moved, self.cache.steps(moved, rows.indexes))


class RecordedSteps:
    """Records a step for each shape, and replays it. The pool's addresses never change, so a recording lasts."""

    def __init__(self, eager: EagerSteps, copy: DecodingCopy, recorder: Recorder) -> None:
        self._eager, self._copy, self._recorder = eager, copy, recorder
        self._recordings: dict[Hashable, tuple[LaidOut, Step]] = {}  # the latest in use last

    def take(
        self, entries: Sequence[Entry], steps: int, check: Callable[[Tensor, Tensor, bool], None] | None = None
    ) -> Tensor:
        """As `EagerSteps.take`. `check` gets each step's eager logits, its log-probs, and whether it was a replay."""
        eager, count = self._eager, row_count(entries)
        is_graph, rows = eager.device.type != "cpu", row_bucket(count, eager.device.type)
        table, plans = eager.on_host(entries, rows, steps, fixes_shapes=is_graph)
        keeps_log_probs = check is not None or not is_graph
        # A tape leaves attention to Python, so only a graph has the plans' shapes in it.
        shape = rows, keeps_log_probs, tuple(tensor.shape for plan in plans for tensor in plan if is_graph)
        laid_out, replay = self._recordings.pop(shape, None) or (eager.on_device(table, plans), None)
        if replay is None:
            self._drop_tapes(room_for=rows)
        else:
            self._write(laid_out, table, plans)
        for _ in range(steps):
            expected = None if check is None else laid_out.logits(eager.model)[:count]
            if is_replay := replay is not None:
                result = replay()
            else:
                with torch.autocast(eager.device.type, enabled=False):
                    result, replay = self._recorder.record(partial(self._step, laid_out, keeps_log_probs))
            if check is not None and expected is not None:
                check(expected, result[:count], is_replay)
        assert replay is not None
        self._recordings[shape] = laid_out, replay
        return laid_out.rows.read(steps)

    def _step(self, laid_out: LaidOut, keeps_log_probs: bool) -> Tensor:
        """Graphs share the memory of their temporaries, but each keeps that of its result."""
        with rotating_by_matrix(self._copy.get_decoder()):
            log_probs = laid_out.step(self._copy)
        return log_probs if keeps_log_probs else laid_out.rows.newest

    def _write(self, laid_out: LaidOut, table: Tensor, plans: Sequence[Sequence[Tensor]]) -> None:
        copy_into(laid_out.rows.table, table)
        for old, new in zip(laid_out.plans, plans, strict=True):
            if self._eager.device.type == "cpu":
                old[:] = new
            else:
                for target, source in zip(old, new, strict=True):
                    copy_into(target, source)

    def _drop_tapes(self, room_for: int) -> None:
        while self._eager.device.type == "cpu" and self._recordings:
            if room_for + sum(len(one.rows.newest) for one, _ in self._recordings.values()) <= _TAPED_ROWS:
                return
            del self._recordings[next(iter(self._recordings))]


def row_count(entries: Sequence[Entry]) -> int:
    return sum(1 + len(entry.draft) for entry in entries)
