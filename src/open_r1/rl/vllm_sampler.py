"""vLLM as the part that samples. Scoring stays on the shared-prompt path."""

import logging
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import trl
from torch import Tensor

from open_r1.modeling.prompt import Group
from open_r1.rl.context import StepContext
from open_r1.rl.metrics import DROPPED_TOKENS, SCORED_TOKENS
from open_r1.rl.policy import Policy
from open_r1.rl.samplers import Flight, OnEnd, Part, RolloutSampler
from open_r1.runs.model_setup import half_dtype
from open_r1.runs.options import batch_lifetime, batches_in_flight, options_of
from open_r1.runs.saved_model import files_for_vllm
from open_r1.runs.setup import RunSetup
from open_r1.runs.summary import LARGEST_DROPPED_RATIO
from open_r1.sampling.capacity import MAX_SLOTS
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.colocated import ColocatedVLLM, EngineSettings
from open_r1.sampling.vllm.overlap import ColocatedOverlap, Overlap, ServerOverlap
from open_r1.sampling.vllm.requests import (
    VLLMEngine,
    VLLMSampler,
    check_image_count,
    check_model,
    log_probs_mode,
    require_vllm,
)
from open_r1.sampling.vllm.server import ServedVLLM, server_url, wait_for_server
from open_r1.sampling.vllm.weights import check_weights, policy_weights, saved_buffers
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced
from open_r1.utils.processes import ONE_PROCESS

logger = logging.getLogger(__name__)


class VLLMRolloutSampler(RolloutSampler):
    """Sends vLLM the weights and the prompts, and watches how far its log-probs are from the trainer's."""

    _overlap: Overlap | None = None  # while batches are in flight
    _is_holding_weights = False
    _has_warned_of_drops = False
    is_vllm = True
    _metric_prefix = "vllm"
    _name = "vLLM"

    def __init__(self, run: RunSetup, sampling: SamplingSettings, model: Any) -> None:
        super().__init__(run, sampling, model)
        args, setup = run.args, run.setup
        _check_options(args, sampling)
        self._log_probs_mode = log_probs_mode(sampling)
        longest = max(rows.longest_prompt for rows in self._run.rows.checked)
        needed = min(longest + sampling.max_new_tokens, sampling.context_length or sys.maxsize)
        spare = run.interaction.room_for_reset(sampling.max_new_tokens, longest) if run.interaction else 0
        self._context_length = args.vllm_max_model_length or needed + spare
        if self._context_length < needed:
            raise UsageError(
                f"--vllm_max_model_length is {self._context_length}, and the longest prompt with its completion needs "
                f"{needed}. Leave it out, or lower --max_prompt_length."
            )
        check_model(setup.config, half_dtype(args) or setup.dtype)
        check_image_count(setup.config.model_type, run.max_images)
        require_vllm()
        if args.vllm_mode == "server":
            if hasattr(setup.config, "vision_config") and not setup.encoder.image_limits():
                raise UsageError(f"--vllm_mode server cannot size images for {setup.config.model_type}. Use colocate.")
            if setup.config.model_type.startswith("qwen3") and any(rows.most_videos for rows in self._run.rows.checked):
                raise UsageError(
                    "--vllm_mode server cannot place this model's frames between their times. Use colocate."
                )
            if setup.config.model_type == "qwen3_vl_moe":
                raise UsageError("--vllm_mode server would take Qwen3-VL's experts transposed. Use colocate.")
            wait_for_server(url := server_url(args), args.vllm_server_timeout)
            limits = setup.encoder.image_limits()
            self._server = ServedVLLM(url, args.vllm_group_port, self._run.processes, setup.config, limits)
            self._server.check(self._log_probs_mode, needed)
            if run.interaction is None:  # new weights wait for every request, so a third batch would only grow older
                self.most_batches = 2

    def connect(self, context: StepContext, policy: Policy, sampling: SamplingSettings) -> None:
        super().connect(context, policy, sampling)
        check_weights(policy.model)
        if self._log_probs_mode == "processed_logprobs":
            policy.head = replace(policy.head, suppressed=sampling.suppress_tokens)
        self.engine = self._connect() if self._run.args.vllm_mode == "server" else self._start()
        shares_engine = self._run.args.vllm_tensor_parallel_size > 1
        self.sampler = VLLMSampler(sampling, self.engine, self._run.processes if shares_engine else ONE_PROCESS)

    def _connect(self) -> VLLMEngine:
        logger.info(f"vLLM runs on the server at {server_url(self._run.args)}.")
        self._server.connect(self._policy.accelerator.device)
        return self._server

    def _start(self) -> VLLMEngine:
        args, ignored = self._run.args, getattr(self._run.args, "vllm_device", None)
        logger.info(
            f"vLLM runs beside the trainer on each of the {args.world_size} training device(s), in "
            f"{args.vllm_gpu_memory_utilization:.0%} of a GPU's memory"
            + (f"; --vllm_device {ignored} sets none aside." if ignored else ".")
        )
        options = {"model_impl": args.vllm_model_impl, "trust_remote_code": args.trust_remote_code}
        # vLLM sets memory aside for every slot, so later batches get no more than the built-in sampler would have.
        batch = args.per_device_train_batch_size * args.steps_per_generation
        staleness = self._run.options.max_staleness
        in_flight = batches_in_flight(staleness, args.gradient_accumulation_steps, batch_lifetime(args))
        slots = max(batch, min(batch * in_flight, MAX_SLOTS["gpu"]))
        settings = EngineSettings(
            self._compute_dtype,
            self._context_length,
            most_images=self._run.max_images or 1,
            most_videos=max(rows.most_videos for rows in self._run.rows.checked),
            sequences=slots,
            log_probs_mode=self._log_probs_mode,
            memory_share=args.vllm_gpu_memory_utilization,
            tensor_parallel_size=args.vllm_tensor_parallel_size,
            sleeps=args.vllm_enable_sleep_mode,
            options=options | (getattr(args, "vllm_engine_kwargs", None) or {}),
        )
        config, revision = self._run.setup.config, self._run.setup.init_kwargs.get("revision")
        files = [] if hasattr(config, "quantization_config") else files_for_vllm(config.name_or_path, revision)
        self._colocated = engine = ColocatedVLLM(
            config, self._run.setup.encoder.processor, settings, args.device, self._run.processes, files
        )
        engine.rest()
        return engine

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from policy_weights(self._policy.model, self._compute_dtype, self._policy.device)
        if self._run.args.vllm_mode == "server":  # from vLLM 0.35, it rejects an update that lacks them
            yield from saved_buffers(self._policy.model)

    @contextmanager
    def weights(self) -> Iterator[None]:
        # Every time: the weights may have changed without a step, by resuming or by loading the best checkpoint.
        if not self._is_holding_weights:
            with self._overlap.between_requests(self._context.global_step) if self._overlap else nullcontext():
                self.engine.load_weights(self._weights)
        yield
        if not self._is_holding_weights:
            self.engine.rest()

    @contextmanager
    def holding_weights(self) -> Iterator[None]:
        """One sync for all of the calls."""
        with self.weights(), replaced(self, _is_holding_weights=True):
            yield

    def begin_flights(self) -> None:
        runner = self._run.interaction.runner if self._run.interaction else None
        if self._run.args.vllm_mode == "server":
            self._overlap = ServerOverlap(self.sampler, runner, self._server)
        else:
            self._overlap = ColocatedOverlap(self.sampler, runner, self._colocated)

    def finish_flight(self, due: Flight, ahead: Sequence[Flight], on_end: OnEnd | None) -> None:
        if due.started is not None and self._run.args.vllm_mode == "server":
            with self._policy.meter.phase("sampling"):
                wait(due.started.futures)  # sending the weights sooner would hold up its requests
        super().finish_flight(due, ahead, on_end)

    def _draw_in_flight(
        self, due: Flight, ahead: Sequence[Flight], sampler: Any, model: Any, parts: Sequence[Part]
    ) -> list[Group]:
        return super()._draw_in_flight(due, ahead, self._overlap, model, parts)

    def drop_flights(self) -> None:
        if self._overlap is not None:
            self._overlap.close()
        self._overlap = None

    def before_log(self, waiting: dict[str, list[float]]) -> None:
        super().before_log(waiting)
        if SCORED_TOKENS in waiting:
            share = sum(waiting.pop(DROPPED_TOKENS)) / sum(waiting.pop(SCORED_TOKENS))
            waiting["vllm/dropped_ratio"] = [share]
            self._warn_of_drops(share)

    def _warn_of_drops(self, share: float) -> None:
        if share <= LARGEST_DROPPED_RATIO or self._has_warned_of_drops or not self._context.is_training:
            return
        self._has_warned_of_drops = True
        step, mode = self._context.global_step, self._run.args.vllm_importance_sampling_mode
        logger.warning(
            f"Step {step}: the importance correction ({mode}) "
            f"dropped {share:.1%} of the tokens, so their rewards teach nothing. Use --vllm_importance_sampling_mode "
            "token_truncate, which bounds each token's ratio and keeps it. Watch vllm/dropped_ratio."
        )

    def _causes_of_gap(self) -> Iterator[str]:
        yield from super()._causes_of_gap()
        if self._run.args.vllm_mode == "server":
            yield "a server with another model, dtype or processor"
        if getattr(self._run.args, "vllm_engine_kwargs", None):
            yield "quantization in --vllm_engine_kwargs"
        yield "a vLLM release that computes this model or its images differently"


def _check_options(args: trl.GRPOConfig, sampling: SamplingSettings) -> None:
    if args.vllm_mode not in ("colocate", "server"):
        raise UsageError(f"--vllm_mode cannot be {args.vllm_mode}. Use colocate or server.")
    modes = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
    if args.vllm_importance_sampling_mode not in modes:
        raise UsageError(f"--vllm_importance_sampling_mode must be one of {', '.join(modes)}.")
    if sampling.generate_options:
        raise UsageError(
            f"--use_vllm cannot honour {', '.join(sampling.generate_options)}, which is transformers' own."
        )
    if args.vllm_structured_outputs_regex is not None:
        raise UsageError("--vllm_structured_outputs_regex cannot be honoured: samples would not follow the policy.")
    if not args.ds3_gather_for_generation:
        raise UsageError(
            "--ds3_gather_for_generation false has no effect with --use_vllm, which holds its own weights."
        )
    Decoding.of(options_of(args)).refuse_for_vllm()
    if args.cast_lm_head_to_fp32:
        raise UsageError("--cast_lm_head_to_fp32 cannot be honoured with --use_vllm: vLLM's head would differ.")
    size = args.vllm_tensor_parallel_size
    if args.vllm_mode == "server":
        colocated_only = {
            "--vllm_tensor_parallel_size": size != 1,
            "--vllm_enable_sleep_mode": args.vllm_enable_sleep_mode,
            "--vllm_engine_kwargs": getattr(args, "vllm_engine_kwargs", None),
        }
        for name, is_given in colocated_only.items():
            if is_given:
                raise UsageError(f"{name} has no effect with --vllm_mode server. Set it where the server is started.")
    elif size < 1 or args.world_size % size:
        sizes = [n for n in range(1, args.world_size + 1) if args.world_size % n == 0]
        raise UsageError(f"--vllm_tensor_parallel_size must divide the number of processes: use one of {sizes}.")
    elif size > 1 and options_of(args).max_staleness:
        raise UsageError(
            "--max_staleness cannot be honoured with --vllm_tensor_parallel_size, whose processes would have to pause "
            "together. Use --vllm_mode server, or the built-in sampler."
        )
    elif args.vllm_enable_sleep_mode and args.device.type == "cpu":
        raise UsageError("--vllm_enable_sleep_mode needs a GPU.")
    if not 0 < args.vllm_gpu_memory_utilization <= 1:
        raise UsageError(f"--vllm_gpu_memory_utilization is a share up to 1, not {args.vllm_gpu_memory_utilization}.")
