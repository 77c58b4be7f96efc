"""What a memory estimate is made from."""

from dataclasses import dataclass

from open_r1.plan.anatomy import Anatomy
from open_r1.sampling.decoding import records


@dataclass(frozen=True)
class Teacher:
    model: Anatomy
    prompt_tokens: int
    image_tokens: int
    is_the_student: bool
    gives_logits: bool  # for the full divergence


@dataclass(frozen=True)
class PlannedRun:
    """A training run, as far as its memory goes. Most fields are the training flags of the same name."""

    model: Anatomy
    trainer: str
    devices: int
    device_bytes: float
    on_cpu: bool

    prompt_tokens: int
    image_tokens: int  # among those
    prompts: int  # in a micro-batch
    micro_batches: int  # in a step
    sampled_prompts: int  # at once, on one device; 0 for a trainer that samples nothing
    batches_in_flight: int  # of those, under `--max_staleness`
    group_size: int
    completion_tokens: int

    zero_stage: int  # 0 without DeepSpeed
    fsdp: bool
    shard_size: int  # the devices that share one copy
    offloads_optimizer: bool
    offloads_weights: bool
    sums_in_fp32: bool  # DeepSpeed's gradients
    half_compute: bool
    dtype_bytes: int
    pure_bf16: bool
    optimizer_bytes: float  # for each trained parameter
    lora_rank: int  # 0 without an adapter
    lora_dropout: float
    quantized_bits: int

    has_reference: bool
    offload_ref_model: bool
    sync_ref_model: bool
    ds3_gather_for_generation: bool
    vllm_share: float  # of the device, for a colocated vLLM engine
    uses_vllm: bool
    vllm_sleeps: bool
    vllm_tensor_parallel_size: int

    share_prompt: bool
    reuse_prefill: bool
    freeze_vision: bool
    gradient_checkpointing: bool
    max_tokens_per_pass: int
    logit_computation_mini_batch_size: int
    ulysses_size: int

    # What training would refuse with the other flags, so that no remedy offers it.
    allows_pure_bf16: bool
    allows_adapter: bool
    allows_more_devices: bool
    allows_vllm: bool
    has_own_shard_size: bool

    decoding: str = "auto"
    max_running_completions: int | None = None
    tool_image_tokens: int = 0  # among a completion's
    contexts: int = 1  # of a completion, under a window. Each may have `completion_tokens`
    teacher: Teacher | None = None
    offload_teacher: bool = True

    @property
    def shards_weights(self) -> bool:
        return self.fsdp or self.zero_stage == 3

    @property
    def is_plain(self) -> bool:
        return not (self.fsdp or self.zero_stage)

    @property
    def records_decoding(self) -> bool:
        has_whole_weights = self.ds3_gather_for_generation or not self.shards_weights
        can = self.sampled_prompts > 0 and self.share_prompt and not self.uses_vllm and self.quantized_bits != 8
        device, language = "cpu" if self.on_cpu else "cuda", self.model.parameters - self.model.in_vision
        return can and has_whole_weights and records(self.decoding, device, self.completion_tokens, language)

    @property
    def has_dropout(self) -> bool:
        return bool(self.lora_rank and self.lora_dropout)

    @property
    def trains_vision(self) -> bool:
        has_any = self.model.tower is not None and not self.freeze_vision
        return has_any and (self.model.adapts_vision or not self.lora_rank)

    @property
    def trained(self) -> int:
        """The number of trained parameters."""
        if self.lora_rank:
            return self.lora_rank * self.model.adapter_width + self.model.beside_adapter
        return self.model.parameters - self.model.in_vision * self.freeze_vision

    @property
    def compute_bytes(self) -> int:
        return 2 if self.half_compute or self.pure_bf16 else self.dtype_bytes

    @property
    def weight_bytes(self) -> int:
        """The bytes of one weight on the device, once the model is set up and the backend has cast it."""
        if self.pure_bf16 or (self.zero_stage and self.half_compute):
            return 2
        return 4 if self.half_compute and not self.lora_rank else self.dtype_bytes

    @property
    def casts(self) -> bool:
        """Whether autocast makes 16-bit copies of fp32 weights and states. FSDP gathers in 16 bits instead."""
        return self.weight_bytes > self.compute_bytes and not self.fsdp
