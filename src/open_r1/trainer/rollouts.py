"""From a batch of rows to graded completions. TRL drives it, and calls the hooks here in this order:

_tokenize_prompts, _generate_single_turn   one prefill for each prompt
_get_per_token_logps_and_entropies         old policy and reference, on packed rows
_calculate_rewards                         hand the row's columns and images to the reward functions (grading.py)
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from trl.models import unwrap_model_for_generation

from open_r1.engines import fsdp, zero3
from open_r1.engines.engine import Engine
from open_r1.modeling.prompt import Prompt
from open_r1.overrides import replaced
from open_r1.sharing.passes import runs_within
from open_r1.sharing.scoring import Scores
from open_r1.trainer import batches
from open_r1.trainer.batches import SAMPLED_ENTROPIES, Generation
from open_r1.trainer.dynamic import DynamicSampling, has_signal, total_rewards
from open_r1.trainer.grading import Grading
from open_r1.trainer.rows import Handle, key_of, training_handle


class RollingOut(Grading):
    """A base of `Qwen2VLGRPOTrainer`."""

    _awaits_old_policy = False

    def _roll_out(self, handles: list[Handle]) -> Generation:
        generation = self._load(handles)
        if self.model.training:
            self._rows.load_ahead(self._order.following(generation.indexes, self._order.batch_size))
            if self._options.dynamic_sampling:
                generation = self._sample_dynamically(generation)
            self._recorder.add_skipped(self.state, self._rows.newly_skipped())
        self._generation = generation
        # TRL sees no image, or it would preprocess one for every completion.
        tensors = self._generate_and_score_completions([{"prompt": row.example.prompt} for row in generation.rows])
        generation.tensors = tensors
        self._merge_reward_metrics(generation)
        if self.model.training and not self._options.dynamic_sampling:
            self._report_tasks(generation)
        # Equal rewards can leave a rounding error in their mean, which the division by their spread blows up.
        tensors["advantages"] *= tensors["advantages"].new_tensor(generation.has_signal)
        if generation.entropies:
            padded = pad_sequence([torch.tensor(own) for own in generation.entropies], batch_first=True)
            tensors[SAMPLED_ENTROPIES] = padded.to(self.accelerator.device)
        if self._awaits_old_policy:
            self._awaits_old_policy = False
            ids, mask = tensors["completion_ids"], tensors["completion_mask"]
            tensors["old_per_token_logps"] = self._log_probs(self.model, ids, mask, batches.wanted(tensors))
        if self.log_completions and self.log_multimodal:
            self._logs["images"].extend(gather_object([row.images for row in generation.rows]))
        return generation

    def _load(self, handles: list[Handle]) -> Generation:
        with self.meter.phase("loading"):
            return Generation(self._rows.load(handles), [key_of(handle)[1] for handle in handles])

    # Sampling

    @contextmanager
    def _model_for_sampling(self) -> Iterator[Any]:
        gather, checkpointing = self.args.ds3_gather_for_generation, self.args.gradient_checkpointing_kwargs
        gathers_fsdp = self.is_fsdp_enabled and gather
        gathers_zero3 = Engine.of(self.args).zero_stage == 3 and gather
        with (
            # TRL only turns checkpointing off. Its own gathering would discard ZeRO-3's prefetch trace.
            unwrap_model_for_generation(self.model_wrapped, self.accelerator, False, None, checkpointing) as model,
            (zero3.gathered if gathers_zero3 else zero3.trace_set_aside)(self.model_wrapped),
            fsdp.gathered(model, self.accelerator) if gathers_fsdp else nullcontext(),
            self.accelerator.autocast(),
        ):
            yield model
        fsdp.reshard(model)

    def _sampling_repeatedly(self) -> AbstractContextManager[Any]:
        """Around several calls of `_model_for_sampling` between which the weights stay the same."""
        return nullcontext()

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.token_ids.tolist() for prompt in self._generation.prompts], None, {}

    def _generate_single_turn(self, *trl_inputs: Any, **trl_options: Any) -> tuple[list[list[int]], Any, None]:
        if not self._generation.completion_ids:
            with self.meter.phase("sampling"):
                self._sample(self._generation)
        return self._generation.completion_ids, self._generation.log_probs or None, None

    def _sample(self, generation: Generation) -> None:
        if not Engine.of(self.args).shards_weights:
            generation.rows = self._with_features(generation.rows, self.model)
        # Later in a step, the backward pass through both graphs would hold a second copy of the gradients.
        opens_step = self.model.training and self._step % self.args.gradient_accumulation_steps == 0
        if self._reuses_prefill and opens_step and not self._prefills:
            self._prefill_for_training(generation.prompts[: self.args.per_device_train_batch_size])
        with self._model_for_sampling() as model:
            if Engine.of(self.args).shards_weights:  # they are whole only here
                generation.rows = self._with_features(generation.rows, model)
            prompts, counts = zip(*batches.runs_of(generation.prompts), strict=True)
            groups = self._sampler.sample(model, prompts, max(counts), prefills=self._prefills)
        self.meter.ask(groups)
        self.meter.count(groups, self._sampler.shares_prompts, prefilled=self._prefills)
        # Counts differ only under a plain TRL config, whose batches can end in the middle of a group.
        for group, count in zip(groups, counts, strict=True):
            generation.completion_ids += map(list, group.completions[:count])
            generation.log_probs += (group.log_probs or ())[:count]
            if self._skips_without_signal:
                # vLLM gives no entropies. A sampled token's surprise is an estimate of one.
                surprises = [[-value for value in own] for own in group.log_probs or ()]
                generation.entropies += (group.entropies or surprises)[:count]

    def _prefill_for_training(self, micro_batch: Sequence[Prompt]) -> None:
        """Only the first micro-batch's prompts: it is next, and it would hold their graphs in any case."""
        prompts = list(dict.fromkeys(micro_batch))
        fitting = runs_within([len(prompt) for prompt in prompts], self._options.max_tokens_per_pass)[0]
        self._prefills.update({prompt: self._scorer.prefill(self.model, prompt) for prompt in prompts[fitting]})

    def _sample_dynamically(self, first: Generation) -> Generation:
        size, seed = self.num_generations, self._order.seed
        sampling = DynamicSampling(
            size, self._options.dynamic_sampling_rounds, len(self.train_dataset), self._processes
        )

        def roll_out(indexes: Sequence[int]) -> Generation:
            return self._graded(self._load([training_handle(index) for index in indexes for _ in range(size)]))

        with self._sampling_repeatedly():
            kept, left_out = sampling.replace_groups(self._graded(first), f"{seed}/{self._step}", roll_out)
        # TRL's metrics describe the groups that were kept. These describe the policy.
        self._report_tasks(first)
        rewards = torch.tensor([own for rank in self._processes.gather(first.rewards) for own in rank])
        signal, left_out_counts = zip(*self._processes.gather((first.has_signal, len(left_out))), strict=True)
        self._report("dynamic_sampling/reward", total_rewards(rewards, self.reward_weights).nanmean().item())
        self._report("dynamic_sampling/no_signal_ratio", 1 - sum(map(sum, signal)) / len(rewards))
        self._report("dynamic_sampling/groups_left_out", sum(left_out_counts))
        unused = batches.rollouts(Generation.joined(left_out), self._recorded_reward_names, self._tokenizer)
        self._recorder.add_rollouts(self.state, unused)
        for column in {column for extras in kept.extras for column in extras}:
            self._pending_extra_logs[column] = [extras.get(column) for extras in kept.extras]
        return kept

    def _graded(self, generation: Generation) -> Generation:
        """Sample and grade, with no trace in TRL's logs. Its own pass over the kept groups then replays them."""
        self._generation = generation
        with self._unlogged(), replaced(self.state, num_input_tokens_seen=0):
            _, ids, _, completions, *_ = self._generate([row.example.prompt for row in generation.rows])
            self._calculate_rewards(None, None, completions, ids)
        logged = self._pending_extra_logs
        generation.extras = [{name: values[row] for name, values in logged.items()} for row in range(len(ids))]
        logged.clear()
        return generation

    # Rewards

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        generation, rows, rank = self._generation, self._generation.rows, self.accelerator.process_index
        if generation.rewards:
            rewards = self.accelerator.gather(torch.tensor(generation.rewards, device=self.accelerator.device))
        else:
            with self.meter.phase("rewards"):
                rewards = self._rewards_of_all_ranks(rows, completions, completion_ids)
        self._report("rewards/unscored_ratio", rewards.isnan().all(dim=1).float().mean().item())
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        is_summed_first = self.multi_objective_aggregation == "sum_then_normalize"
        signal = has_signal(rewards, self.reward_weights, group_size, is_summed_first)
        generation.rewards, generation.has_signal = (own.split(len(rows))[rank].tolist() for own in (rewards, signal))
        return rewards

    # The old policy and the reference

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **trl_options: Any
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if self._generation.entropies:
            # TRL asks before the rewards are known, and so before we know which groups can be skipped.
            self._awaits_old_policy = True
            return None, None, None
        return self._log_probs(model, input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:]), None, None

    def _log_probs(self, model: nn.Module, ids: Tensor, mask: Tensor, wanted: list[bool] | None = None) -> Tensor:
        prompts, args = self._generation.prompts, self.args
        size = args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size
        reference = self._reference if model is self.ref_model else None
        parts = []
        with (
            self.meter.phase("reference"),
            reference.in_use() if reference else zero3.trace_set_aside(self.model_wrapped),
        ):
            for part in (slice(start, start + size) for start in range(0, len(prompts), size)):
                groups = batches.to_groups(prompts[part], ids[part], mask[part])
                self.meter.ask(groups)
                passes = self._scorer.plan(groups, wanted and wanted[part])
                parts.append(self._scorer.without_gradient(Scores.blank(ids[part]), model, passes).log_probs)
        return torch.cat(parts)
