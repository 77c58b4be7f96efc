"""The rollouts in use: handed out by the micro-batch, and saved with a checkpoint while later steps need them."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import TrainerState

from open_r1.data.turns import Turn, environment_reward
from open_r1.dataset.loading import key_of
from open_r1.distributed.restoring import weights_only
from open_r1.modeling.prompt import Observation, Prompt
from open_r1.rl.context import StepContext
from open_r1.rl.rollouts import RolloutSource
from open_r1.rl.types import RolloutBatch, Trajectory
from open_r1.runs.options import batch_lifetime
from open_r1.runs.recorder import Resumption
from open_r1.runs.resuming import changes_rollouts

logger = logging.getLogger(__name__)

_FILE = "rollouts_in_use_{}.pt"
_MOST_PIXELS = 1e8  # of a process's observations. Saving them takes about 35 bytes of memory for each
Batch = dict[str, Any]
# By key, the field of `Trajectory` that it holds.
FIELDS = {
    "old_per_token_logps": "old_log_probs",
    "ref_per_token_logps": "ref_log_probs",
    "sampling_per_token_logps": "vllm_log_probs",
    "sampled_entropies": "sampled_entropies",
    "token_weights": "token_weights",
    "drawn_at": "drawn_at",
    "is_stale": "is_stale",
}
_REBUILT = ("prompt_ids", "prompt_mask", "completion_ids", "advantages", "num_items_in_batch", *FIELDS)


class RolloutBuffer:
    """Holds a batch of rollouts. The count of micro-batches done says whose turn it is."""

    def __init__(self, context: StepContext, source: RolloutSource) -> None:
        self._context = context
        self._source = source
        self._batch: RolloutBatch | None = None
        self._micro_batches: list[RolloutBatch] = []
        self._as_sampled: list[RolloutBatch] = []  # a group is recorded by the process that sampled it
        self._recorded: set[int] = set()
        self._saved: dict[str, Any] | None = None

    @property
    def _lifetime(self) -> int:
        return batch_lifetime(self._context.sizes)

    @property
    def is_used_up(self) -> bool:
        return self._batch is None or self._context.micro_batches_done % self._lifetime == 0

    @property
    def outlasts_a_step(self) -> bool:
        """Whether the optimizer steps while a batch is in use."""
        return self._context.sizes.gradient_accumulation_steps % self._lifetime != 0

    def fill(self, batch: RolloutBatch) -> None:
        count = self._context.sizes.steps_per_generation
        self._batch, self._micro_batches = batch, batch.split(count)
        self._as_sampled = batch.as_sampled.split(count) if batch.as_sampled else self._micro_batches
        self._recorded = set()

    def micro_batch(self) -> RolloutBatch:
        """Return the micro-batch whose turn it is, and record it at its first use."""
        turn = self._context.micro_batches_done % len(self._micro_batches)
        if turn not in self._recorded:
            self._recorded.add(turn)
            self._source.log.add_records(self._as_sampled[turn].groups)
        return self._micro_batches[turn]

    def state_now(self) -> Callable[[], None]:
        """Return a function that puts the buffer and the count back as they are now."""
        step, batch = self._context.micro_batches_done, None if self.is_used_up else self._batch

        def rewind() -> None:
            self._context.micro_batches_done, self._batch = step, batch

        return rewind

    def save(self, checkpoint: Path) -> None:
        """Save the rollouts that later steps need. Of their prompts, only those that a user's code altered are kept."""
        self._source.sampler.before_saving()
        if self._batch is None or self.is_used_up:
            return
        trajectories = self._batch.trajectories
        shown = {id(image): image for one in trajectories for turn in one.turns for image in turn.images}.values()
        if max(self._context.processes.gather(sum(image.width * image.height for image in shown))) > _MOST_PIXELS:
            logger.warning("The rollouts in use have too many images to save. A resumed run will sample them again.")
            return
        saved_prompt = functools.cache(_saved_prompt)  # so that the file holds each once
        saved = {
            "indexes": [key_of(group.example_id)[1] for group in self._batch.groups for _ in group.trajectories],
            "completion_ids": [one.token_ids for one in trajectories],
            "rewards": [one.rewards for one in trajectories],
            "sampler_log_probs": [one.sampler_log_probs for one in trajectories],
            "tensors": to_tensors(self._batch, self._source.run.setup.encoder.tokenizer.pad_token_id),
        }
        if any(altered := [one.row.is_altered or one.histories for one in trajectories]):
            pairs = zip(trajectories, altered, strict=True)
            saved["altered_prompts"] = [saved_prompt(one.prompt) if is_own else None for one, is_own in pairs]
            saved["is_altered"] = [one.row.is_altered for one in trajectories]
        if any(one.contrast_prompt for one in trajectories):
            saved["contrast_prompts"] = [
                one.contrast_prompt and saved_prompt(one.contrast_prompt) for one in trajectories
            ]
        if any(one.turns for one in trajectories):
            saved["turns"] = [_saved_turns(one, saved_prompt) for one in trajectories]
        torch.save(saved, checkpoint / _FILE.format(self._context.processes.rank))

    def restore(self, resumption: Resumption) -> None:
        """Read the checkpoint. `reload` finishes the work, once the backend has wrapped the model."""
        args, checkpoint, saved = self._source.run.args, resumption.checkpoint, resumption.saved
        same_processes = saved.get("processes", args.world_size) == args.world_size
        if not same_processes:
            logger.warning("The number of processes has changed, so samples will differ from a straight run's.")
        steps = TrainerState.load_from_json(checkpoint / "trainer_state.json").global_step
        done = steps * args.gradient_accumulation_steps
        done = saved.get("micro_batches_done", done) if same_processes else done
        self._context.micro_batches_done, self._batch = 0 if args.ignore_data_skip else done, None
        file = checkpoint / _FILE.format(args.process_index)
        if not file.exists() or not same_processes or args.ignore_data_skip:
            return
        if changes_rollouts(resumption.changed):
            logger.warning("The checkpoint's rollouts in use were made under other settings, and are sampled again.")
            return
        with weights_only(checkpoint, uses_deepspeed=False):
            self._saved = torch.load(file, "cpu", weights_only=True)

    def reload(self) -> None:
        source, saved, self._saved = self._source, self._saved, None
        if saved is None:
            return
        batch = RolloutBatch(source.load(source.run.rows.training_ids(saved["indexes"])))
        count, encoder = len(saved["indexes"]), source.run.setup.encoder
        altered, contrasts = (saved.get(name) or [None] * count for name in ("altered_prompts", "contrast_prompts"))
        # By `id`, so that they are shared as they were.
        prompts = {id(parts): Prompt(**parts) for parts in (*altered, *contrasts) if parts is not None}
        observations: dict[int, Observation] = {}

        def observation(parts: dict[str, Any]) -> Observation:
            if id(parts) not in observations:
                observations[id(parts)] = Observation.of(Prompt(**parts), encoder.placeholder_ids)
            return observations[id(parts)]

        terms = list(self._context.reward_settings().functions)
        for index, trajectory in enumerate(batch.trajectories):
            trajectory.token_ids, trajectory.rewards = saved["completion_ids"][index], saved["rewards"][index]
            if len(trajectory.rewards) < len(terms) and environment_reward in terms:  # format 2 may lack that term
                trajectory.rewards.insert(terms.index(environment_reward), math.nan)
            if altered[index] is not None:
                is_altered = saved["is_altered"][index] if "is_altered" in saved else True
                trajectory.row = replace(trajectory.row, prompt=prompts[id(altered[index])], is_altered=is_altered)
            trajectory.contrast_prompt = prompts.get(id(contrasts[index]))
            if "sampler_log_probs" in saved:
                trajectory.sampler_log_probs = saved["sampler_log_probs"][index]
            if "turns" in saved:
                _restore_turns(trajectory, saved["turns"][index], observation)
        assign_tensors(batch, saved["tensors"])
        source.sampler.attach_features(batch.groups)
        self.fill(batch)
        self._recorded = set(range(self._context.micro_batches_done % self._lifetime))


def _saved_prompt(prompt: Prompt) -> dict[str, Any]:
    inputs = {"token_inputs": dict(prompt.token_inputs), "image_inputs": dict(prompt.image_inputs)}
    return {"token_ids": prompt.token_ids, **inputs}


def _saved_turns(trajectory: Trajectory, saved_prompt: Callable[[Prompt], dict[str, Any]]) -> dict[str, Any]:
    def pixels(part: Any) -> Any:
        return part if isinstance(part, str) else torch.from_numpy(np.array(part))

    return {
        "turns": [_fields_of(turn) | {"parts": tuple(map(pixels, turn.parts))} for turn in trajectory.turns],
        "observations": [(at, saved_prompt(observation)) for at, observation in trajectory.observations],
        "histories": [(at, saved_prompt(observation)) for at, observation in trajectory.histories],
        "is_truncated": trajectory.is_truncated,
    }


def _fields_of(turn: Turn) -> dict[str, Any]:
    return {one.name: getattr(turn, one.name) for one in fields(turn)}


def _restore_turns(trajectory: Trajectory, saved: dict[str, Any], observation: Callable[[Any], Observation]) -> None:
    def image(part: Any) -> Any:
        return part if isinstance(part, str) else Image.fromarray(part.numpy())

    trajectory.turns = [Turn(**turn | {"parts": tuple(map(image, turn["parts"]))}) for turn in saved["turns"]]
    trajectory.observations = [(at, observation(parts)) for at, parts in saved["observations"]]
    trajectory.histories = [(at, observation(parts)) for at, parts in saved.get("histories", ())]
    trajectory.is_truncated = saved["is_truncated"]


def to_tensors(batch: RolloutBatch, padding: int) -> Batch:
    """Return a batch as padded tensors under TRL's keys: its form in checkpoints, and for subclasses."""
    by_token = {key: batch.padded(name) for key, name in FIELDS.items()}
    return {
        "completion_ids": batch.completion_ids(padding),
        "completion_mask": batch.mask.long(),
        "advantages": batch.advantages.squeeze(1),
        "num_items_in_batch": torch.tensor(sum(batch.loss_tokens) / len(batch.loss_tokens)),
        **{key: tensor for key, tensor in by_token.items() if tensor is not None},
        **batch.extras,
    }


def assign_tensors(batch: RolloutBatch, tensors: Batch) -> None:
    """Put what `tensors` holds into the batch, whose trajectories have their tokens."""
    batch.width = tensors["completion_ids"].size(1)
    batch.assign("mask", (tensors["completion_mask"] * tensors.get("tool_mask", 1)).bool())
    batch.advantages = tensors["advantages"]
    for key, name in FIELDS.items():
        batch.assign(name, tensors.get(key))
    count = float(tensors["num_items_in_batch"])
    if not batch.loss_tokens or abs(count - sum(batch.loss_tokens) / len(batch.loss_tokens)) > 1e-6 * count:
        batch.loss_tokens = [count]
    rebuilt = _REBUILT if "tool_mask" in tensors else (*_REBUILT, "completion_mask")
    batch.extras = {key: value for key, value in tensors.items() if key not in rebuilt}
