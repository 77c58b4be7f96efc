"""TRL's GRPO trainer, computing each prompt once.

TRL keeps the rewards, advantages, losses and logging. We replace what touches the model, in the order of a step:

    _prepare_inputs   decode each row once, sample and grade (rollouts.py), and keep groups whole
    _compute_loss     the policy, on packed rows of a bounded size

Its other bases build it (core.py, assembly.py), validate (validation.py), and save and resume it (state.py).
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from open_r1.engines.engine import Engine
from open_r1.sharing.scoring import Scores
from open_r1.trainer import batches
from open_r1.trainer.batches import PROMPTS, ROLLOUTS, SAMPLED_ENTROPIES, SCORED, Batch, Generation
from open_r1.trainer.config import data_seed
from open_r1.trainer.rollouts import RollingOut
from open_r1.trainer.rows import EpochSampler, Handle, training_handle
from open_r1.trainer.state import Resumable

# The KL estimate holds exp(reference - policy), which overflows once the two drift far apart.
MAX_KL_LOG_RATIO = 20.0


class Qwen2VLGRPOTrainer(Resumable, RollingOut):
    """GRPO for vision-language models, with TRL's gradient at a fraction of the work.

    Takes `trl.GRPOTrainer`'s arguments. Rows may have TRL's columns (`prompt`, `image` or `images`) or R1-V's.
    `max_pixels`, `min_pixels` and `attn_implementation` are R1-V's keywords, and override `args`.
    `run_settings` are added to those in `run.json`.
    """

    # Rows

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        trls = super()._get_train_sampler(dataset)
        self._order = EpochSampler(
            trls.data_source,
            trls.mini_repeat_count,
            trls.batch_size,
            trls.repeat_count,
            trls.shuffle,
            data_seed(self.args),
        )
        return self._order

    def _prepare_inputs(self, handles: list[Handle]) -> Batch:
        """The next micro-batch. The data loader repeats one batch of handles for as long as its rollouts last."""
        if not self.model.training:
            return batches.to_batch(self._roll_out(handles), self._recorded_reward_names, self._tokenizer)
        micro_batches = self.args.steps_per_generation
        used = self._step % (micro_batches * self.num_iterations)
        if self._buffered_inputs is None or used == 0:
            saved, self._saved_generation = self._saved_generation, None
            self._in_training = self._restored(saved, handles) if saved else self._roll_out(handles)
            whole = batches.to_batch(self._in_training, self._recorded_reward_names, self._tokenizer)
            self._buffered_inputs = batches.split_batch(whole, micro_batches)
        batch = self._buffered_inputs[used % micro_batches]
        if used < micro_batches:  # its first use
            self._recorder.add_rollouts(self.state, batch[ROLLOUTS])
        return batch

    def _restored(self, saved: dict[str, Any], handles: list[Handle]) -> Generation:
        handles = list(map(training_handle, saved.pop("indexes", ()))) or handles
        generation = self._load(handles)
        vars(generation).update(saved)
        if self._features is not None:
            is_sharded = Engine.of(self.args).shards_weights
            with self._model_for_sampling() if is_sharded else nullcontext(self.model) as model:
                generation.rows = self._with_features(generation.rows, model)
        return generation

    # The loss

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        groups = batches.to_groups(inputs[PROMPTS], inputs["completion_ids"], inputs["completion_mask"])
        self.meter.ask(groups, backward=torch.is_grad_enabled())
        passes = self._scorer.plan(groups, batches.wanted(inputs))
        prefills, self._prefills = self._prefills, {}

        known = {"log_probs": inputs.get("old_per_token_logps"), "entropies": inputs.get(SAMPLED_ENTROPIES)}
        scores = Scores.blank(inputs["completion_ids"])
        scores = scores._replace(**{name: values for name, values in known.items() if values is not None})
        if len(passes) > 1 and self.top_entropy_quantile < 1:  # its threshold needs every entropy from the start
            scores = self._scorer.without_gradient(scores, self.model, passes, in_full=True)
        trls_loss = super()._compute_loss

        def loss_of(scores: Scores, is_scored: Tensor) -> Tensor:
            # TRL asks for the log-probs itself, and passes on only a fixed list of keys. Ours travel in one.
            return trls_loss(model, self._loss_inputs(inputs | {SCORED: is_scored}, scores) | {"pixel_values": scores})

        return self._scorer.loss(scores, self._learner(model), passes, loss_of, prefills)

    def _get_per_token_logps_and_entropies(
        self, *trl_inputs: Any, pixel_values: Scores | None = None, **trl_options: Any
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if pixel_values is None:
            return super()._get_per_token_logps_and_entropies(*trl_inputs, **trl_options)
        return pixel_values.log_probs, pixel_values.entropies, pixel_values.router_loss

    def _loss_inputs(self, inputs: Batch, scores: Scores) -> Batch:
        if self.beta == 0.0:
            return inputs
        reference, mask = inputs["ref_per_token_logps"], inputs["completion_mask"]
        bound = scores.log_probs.detach() + MAX_KL_LOG_RATIO
        counts = torch.stack([((reference > bound) * mask).sum(), mask.sum()])
        clipped, tokens = self.accelerator.reduce(counts, reduction="sum").tolist()
        self._report("kl/clipped_ratio", clipped / max(tokens, 1))
        return inputs | {"ref_per_token_logps": torch.minimum(reference, bound)}
