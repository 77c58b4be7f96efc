"""TRL's GRPO trainer, computing each prompt once.

TRL keeps the rewards, advantages, losses and logging. We replace what touches the model, in the order of a step:

    _prepare_inputs                       decode each row once, and keep groups whole
    _tokenize_prompts, _generate_single_turn   one prefill for each prompt
    _get_per_token_logps_and_entropies    old policy and reference, on packed rows
    _calculate_rewards                    hand the row's columns and images to the reward functions
    _compute_loss                         the policy, on a packed row

Its bases build it (assembly.py), validate (validation.py), and save and resume it (survival.py, state.py).
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from trl.models import unwrap_model_for_generation

from open_r1.engines import fsdp
from open_r1.modeling.prompt import Prompt
from open_r1.rewards.guards import guarded
from open_r1.sharing.scoring import Scores, score
from open_r1.trainer import batches
from open_r1.trainer.assembly import Assembled
from open_r1.trainer.batches import PROMPTS, ROLLOUTS, Batch, Generation
from open_r1.trainer.overrides import replaced
from open_r1.trainer.rows import EpochSampler, Handle, key_of
from open_r1.trainer.state import Resumable
from open_r1.trainer.validation import is_function

# The KL estimate holds exp(reference - policy), which overflows once the two drift far apart.
MAX_KL_LOG_RATIO = 20.0


class Qwen2VLGRPOTrainer(Resumable, Assembled):
    """GRPO for vision-language models, with TRL's gradient at a fraction of the work.

    Takes `trl.GRPOTrainer`'s arguments. Rows may have TRL's columns (`prompt`, `image` or `images`) or R1-V's.
    `max_pixels`, `min_pixels` and `attn_implementation` are R1-V's keywords, and override `args`.
    `run_settings` are added to those in `run.json`.
    """

    # Rows

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        trls = super()._get_train_sampler(dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self._order = EpochSampler(
            trls.data_source, trls.mini_repeat_count, trls.batch_size, trls.repeat_count, trls.shuffle, seed
        )
        return self._order

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self._rows.handles(eval_dataset, "eval_dataset")
        return super().get_eval_dataloader(eval_dataset)

    def _prepare_inputs(self, handles: list[Handle]) -> Batch:
        """The next micro-batch. The data loader repeats one batch of handles for as long as its rollouts last."""
        if not self.model.training:
            return batches.to_batch(self._roll_out(handles), self.reward_func_names, self._tokenizer)
        micro_batches = self.args.steps_per_generation
        used = self._step % (micro_batches * self.num_iterations)
        if self._buffered_inputs is None or used == 0:
            saved, self._saved_generation = self._saved_generation, None
            self._in_training = Generation(self._rows.load(handles), **saved) if saved else self._roll_out(handles)
            whole = batches.to_batch(self._in_training, self.reward_func_names, self._tokenizer)
            self._buffered_inputs = batches.split_batch(whole, micro_batches)
        batch = self._buffered_inputs[used % micro_batches]
        if used < micro_batches:  # its first use
            self._recorder.add_rollouts(self.state, batch[ROLLOUTS])
        return batch

    def _roll_out(self, handles: list[Handle]) -> Generation:
        with self.meter.phase("loading"):
            generation = self._generation = Generation(self._rows.load(handles))
        if self.model.training:
            self._rows.load_ahead(self._order.following([key_of(handle)[1] for handle in handles]))
            self._recorder.add_skipped(self.state, self._rows.newly_skipped())
        # TRL sees no image, or it would preprocess one for every completion.
        bare_rows = [{"prompt": row.example.prompt} for row in generation.rows]
        generation.tensors = self._generate_and_score_completions(bare_rows)
        if self.log_completions and self.log_multimodal:
            self._logs["images"].extend(gather_object([row.images for row in generation.rows]))
        return generation

    # Sampling and rewards

    @contextmanager
    def _model_for_sampling(self) -> Iterator[Any]:
        gather, checkpointing = self.args.ds3_gather_for_generation, self.args.gradient_checkpointing_kwargs
        gathers_fsdp = self.is_fsdp_enabled and gather
        with (
            unwrap_model_for_generation(self.model_wrapped, self.accelerator, gather, None, checkpointing) as model,
            fsdp.gathered(model, self.accelerator) if gathers_fsdp else nullcontext(),
            self.accelerator.autocast(),
        ):
            yield model
        fsdp.reshard(model)

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.token_ids.tolist() for prompt in self._generation.prompts], None, {}

    def _generate_single_turn(self, *trl_inputs: Any, **trl_options: Any) -> tuple[list[list[int]], Any, None]:
        prompts, counts = zip(*batches.runs_of(self._generation.prompts), strict=True)
        with self.meter.phase("sampling"), self._model_for_sampling() as model:
            groups = self._sampler.sample(model, prompts, max(counts))
            self.meter.count(groups, self._sampler.shares_prompts)
        # Counts differ only under a plain TRL config, whose batches can end in the middle of a group.
        self._generation.completion_ids = [
            list(ids) for group, count in zip(groups, counts, strict=True) for ids in group.completions[:count]
        ]
        log_probs = [
            own for group, count in zip(groups, counts, strict=True) for own in (group.log_probs or ())[:count]
        ]
        return self._generation.completion_ids, log_probs or None, None

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        rows = self._generation.rows
        columns, prompts = [row.reward_columns for row in rows], [row.reward_prompt for row in rows]
        places, named = [row.example.place for row in rows], zip(self.reward_funcs, self.reward_func_names, strict=True)
        checked = [guarded(reward, name, places) if is_function(reward) else reward for reward, name in named]
        with self.meter.phase("rewards"), replaced(self, reward_funcs=checked):
            rewards = super()._calculate_rewards(columns, prompts, completions, completion_ids)  # of all ranks
        self._report("rewards/unscored_ratio", rewards.isnan().all(dim=1).float().mean().item())
        self._generation.rewards = rewards.split(len(rows))[self.accelerator.process_index].tolist()
        return rewards

    # Scoring

    def _score(
        self, model: nn.Module, prompts: list[Prompt], ids: Tensor, mask: Tensor, router_loss: bool = False
    ) -> Scores:
        groups = batches.to_groups(prompts, ids, mask)
        self.meter.count(groups, is_shared=self._setup.path is not None, backward=torch.is_grad_enabled())
        with self.accelerator.autocast():
            scores = score(model, groups, self._setup.path, self._head, router_loss)
        return Scores(*(batches.widen(part, ids.size(1)) if part.dim() else part for part in scores))

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        pixel_values: Scores | None = None,
        **trl_options: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if pixel_values is not None:  # the policy's, from `_compute_loss`
            return pixel_values.log_probs, pixel_values.entropies, pixel_values.router_loss
        prompts, size = self._generation.prompts, batch_size or len(input_ids)
        ids, mask = input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:]
        parts = [slice(start, start + size) for start in range(0, len(prompts), size)]
        is_reference = self._reference is not None and model is self.ref_model
        with self.meter.phase("reference"), self._reference.in_use() if is_reference else nullcontext():  # type: ignore[union-attr]
            return torch.cat([self._score(model, prompts[p], ids[p], mask[p]).log_probs for p in parts]), None, None

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        mask = inputs["completion_mask"]
        scores = self._score(model, inputs[PROMPTS], inputs["completion_ids"], mask, self.aux_loss_enabled)
        # TRL asks for the log-probs itself, and passes on only a fixed list of keys. Ours travel in one of them.
        return super()._compute_loss(model, self._loss_inputs(inputs, scores) | {"pixel_values": scores})

    def _loss_inputs(self, inputs: Batch, scores: Scores) -> Batch:
        if self.beta == 0.0:
            return inputs
        reference, mask = inputs["ref_per_token_logps"], inputs["completion_mask"]
        bound = scores.log_probs.detach() + MAX_KL_LOG_RATIO
        counts = torch.stack([((reference > bound) * mask).sum(), mask.sum()])
        clipped, tokens = self.accelerator.reduce(counts, reduction="sum").tolist()
        self._report("kl/clipped_ratio", clipped / max(tokens, 1))
        return inputs | {"ref_per_token_logps": torch.minimum(reference, bound)}
