"""What a step works on, from sampling to the loss."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from open_r1.data.turns import Turn
from open_r1.modeling.prompt import Observation, Placed, Prompt, Transcript, contexts_of
from open_r1.modeling.rows import LoadedRow
from open_r1.sharing.transfers import to_device
from open_r1.tools.episode import Episode


@dataclass(eq=False)
class Trajectory:
    """One completion, and all that the step learns about it. Its tensors are (tokens,), on the CPU.

    Its tokens are those that the model wrote. Observations stand apart, so no loss, KL or length can count them.
    """

    row: LoadedRow  # with the prompt and the images that it continues

    # From sampling
    token_ids: list[int] = field(default_factory=list)  # through the end token
    is_truncated: bool = False
    mask: Tensor = field(default_factory=lambda: torch.ones(0, dtype=torch.bool))  # the tokens that have a loss
    sampler_log_probs: Tensor | None = None  # the built-in sampler's; NaN where not comparable
    vllm_log_probs: Tensor | None = None  # which the loss corrects for
    sampled_entropies: Tensor | None = None  # for the metrics, in case it is not scored
    drawn_at: Tensor | None = None  # under `--max_staleness`, the step whose weights drew each token
    is_stale: Tensor | None = None  # and whether that came before the batch's first

    # From grading
    completion: Any = None  # its text, or its message, as reward functions get it
    rewards: list[float] = field(default_factory=list)  # by reward function; NaN where one does not apply
    logged: dict[str, Any] = field(default_factory=dict)  # what those gave to `log_extra`

    # For the loss
    advantage: float = math.nan
    token_advantages: Tensor | None = None  # if they differ; `advantage` is then their mean
    token_weights: Tensor | None = None
    old_log_probs: Tensor | None = None  # of the policy that sampled it, once that differs from the one in training
    ref_log_probs: Tensor | None = None
    old_values: Tensor | None = None  # PPO's
    returns: Tensor | None = None

    # With tools or an environment
    turns: Sequence[Turn] = ()
    observations: Sequence[Placed] = ()
    histories: Sequence[Placed] = ()  # under a window: see `contexts_of`
    episode: Episode | None = None  # unless it was sampled before a resume

    contrast_prompt: Prompt | None = None  # with the images of `--contrast_images_func`

    @property
    def transcript(self) -> Sequence[int]:
        """The whole completion, with its observations."""
        if not self.turns:
            return self.token_ids
        kept = (pair for pair in self.observations if pair[0] < len(self.token_ids))  # a subclass may have cut it
        return Transcript(tuple(self.token_ids), tuple(kept))

    @property
    def contexts(self) -> list[tuple[int, Sequence[int]]]:
        """The completion as it is scored: in one piece for each context that it was sampled in, with its offset."""
        return contexts_of(self.transcript, self.histories)

    @property
    def prompt_tokens(self) -> int:
        """All that came before its first turn. Under a window, `prompt` is only the start of that."""
        return len(self.prompt) + sum(len(part) for at, part in self.histories if at == 0)

    @property
    def token_turns(self) -> Tensor:
        """For each token, the number of its turn among the model's, from 0."""
        starts = torch.tensor([at for at, _ in self.observations], dtype=torch.long)
        return torch.bucketize(torch.arange(len(self.token_ids)), starts, right=True)

    @property
    def turn_rewards(self) -> list[float]:
        """What the environment paid for each of the model's turns, or NaN."""
        rewards = [turn.reward for turn in self.turns if turn.role == "assistant"] or [None]
        return [math.nan if reward is None else reward for reward in rewards]

    @property
    def states(self) -> list[str]:
        """For each of the model's turns, a digest of what the environment or the tools had just shown."""
        states, shown = [], ""
        for turn in self.turns:
            if turn.role == "assistant":
                states.append(shown)
            shown = "" if turn.role == "assistant" else shown + turn.digest
        return states

    def with_observations(self, change: Callable[[Observation], Observation]) -> "Trajectory":
        """A copy in which each observation has gone through `change`."""
        observations, histories = ([(at, change(p)) for at, p in own] for own in (self.observations, self.histories))
        return replace(self, observations=observations, histories=histories)

    @property
    def prompt(self) -> Prompt:
        return self.row.prompt

    def replace_tokens(self, token_ids: Sequence[int]) -> None:
        """Take other tokens. The sampler's log-probs are kept as far as these are the sampled ones."""
        if self.sampler_log_probs is not None:
            same = sum(itertools.takewhile(bool, map(operator.eq, self.token_ids, token_ids)))
            self.sampler_log_probs = pad(self.sampler_log_probs[:same], (0, len(token_ids) - same), value=math.nan)
        self.token_ids = list(token_ids)

    @property
    def has_advantage(self) -> bool:
        return self.advantage != 0 if self.token_advantages is None else bool(self.token_advantages.any())


@dataclass(eq=False)
class TrajectoryGroup:
    """The completions of one row. Only a plain `trl.GRPOConfig` can leave a part of them on another process."""

    example_id: dict[str, int]  # by which the row is loaded
    row: LoadedRow  # as the dataset has it
    trajectories: list[Trajectory]

    @classmethod
    def unsampled(cls, example_id: dict[str, int], row: LoadedRow, size: int) -> "TrajectoryGroup":
        return cls(example_id, row, [Trajectory(row) for _ in range(size)])


@dataclass(eq=False)
class RolloutBatch:
    """One process's groups, of all that were sampled together or of one micro-batch."""

    groups: list[TrajectoryGroup]
    # The tokens that have a loss, over all processes, in all the groups that were sampled together. PPO averages each
    # update by itself, so it has one count for each, as if the whole batch were like that update.
    loss_tokens: list[float] = field(default_factory=list)
    width: int = 0  # the longest completion that was sampled with these
    extras: dict[str, Any] = field(default_factory=dict)  # a teacher's scores, or what a subclass added
    as_sampled: "RolloutBatch | None" = None  # the groups that this process sampled, if some have moved since

    @property
    def trajectories(self) -> list[Trajectory]:
        return trajectories_of(self.groups)

    def split(self, count: int) -> list["RolloutBatch"]:
        """Equal micro-batches in the same order, which keeps groups whole. TRL would shuffle the completions first."""
        members = [(group, trajectory) for group in self.groups for trajectory in group.trajectories]
        size, parts = len(members) // count, []
        for part in range(count):
            span = slice(part * size, (part + 1) * size)
            groups = [
                TrajectoryGroup(group.example_id, group.row, [trajectory for _, trajectory in pairs])
                for group, pairs in itertools.groupby(members[span], key=lambda pair: pair[0])
            ]
            extras = {name: value[span] if _is_per_completion(value) else value for name, value in self.extras.items()}
            loss_tokens = self.loss_tokens[part * len(self.loss_tokens) // count]
            parts.append(RolloutBatch(groups, [loss_tokens], self.width, extras))
        return parts

    def under_contrast_images(self) -> "RolloutBatch":
        """The same completions, after their prompts with the images of `--contrast_images_func`."""

        def contrasted(one: Trajectory) -> Trajectory:
            return replace(one, row=replace(one.row, prompt=one.contrast_prompt or one.prompt))

        groups = [replace(group, trajectories=list(map(contrasted, group.trajectories))) for group in self.groups]
        return RolloutBatch(groups, self.loss_tokens, self.width)

    def of_turns(self) -> dict[str, Tensor]:
        """What users' functions get of the turns: (completions, width) and (completions, turns)."""
        rewards = [torch.tensor(trajectory.turn_rewards) for trajectory in self.trajectories]
        turns = self._stacked([trajectory.token_turns for trajectory in self.trajectories])
        return {"token_turns": turns, "turn_rewards": pad_sequence(rewards, True, math.nan)}

    def padded(self, name: str) -> Tensor | None:
        """Return one of the trajectories' tensors as (completions, width), if they have it."""
        parts = [getattr(trajectory, name) for trajectory in self.trajectories]
        return None if parts[0] is None else self._stacked(parts)

    def assign(self, name: str, padded: Tensor | None) -> None:
        """Give each trajectory its part of a (completions, width) tensor."""
        parts = itertools.repeat(None) if padded is None else padded.detach().cpu()
        for trajectory, part in zip(self.trajectories, parts, strict=padded is not None):
            setattr(trajectory, name, None if part is None else part[: len(trajectory.token_ids)])

    @property
    def mask(self) -> Tensor:
        return self._stacked([trajectory.mask for trajectory in self.trajectories])

    def completion_ids(self, padding: int) -> Tensor:
        return self._stacked([torch.tensor(trajectory.token_ids) for trajectory in self.trajectories], padding)

    @property
    def advantages(self) -> Tensor:
        """(completions, 1), or (completions, width) if they differ from token to token."""
        by_token = self.padded("token_advantages")
        return torch.tensor([[one.advantage] for one in self.trajectories]) if by_token is None else by_token

    @advantages.setter
    def advantages(self, advantages: Tensor) -> None:
        advantages = advantages.detach().float().cpu()
        is_by_token = advantages.dim() == 2 and advantages.size(1) > 1
        self.assign("token_advantages", advantages if is_by_token else None)
        if is_by_token:
            advantages = advantages.where(self.mask, 0).sum(dim=1) / self.mask.sum(dim=1).clamp(min=1)
        for trajectory, advantage in zip(self.trajectories, advantages.flatten().tolist(), strict=True):
            trajectory.advantage = advantage

    def _stacked(self, parts: Sequence[Tensor], padding: int = 0) -> Tensor:
        return torch.stack([pad(part, (0, self.width - len(part)), value=padding) for part in parts])


@dataclass(frozen=True)
class LossInputs:
    """A micro-batch's tensors, padded to (completions, tokens) and on the device."""

    mask: Tensor
    advantages: Tensor  # or (completions, 1)
    token_weights: Tensor
    is_scored: Tensor  # (completions, 1)
    old_log_probs: Tensor | None
    ref_log_probs: Tensor | None
    sampler_log_probs: Tensor | None
    vllm_log_probs: Tensor | None
    loss_tokens: float
    of_turns: Callable[[], dict[str, Tensor]] = dict  # on the CPU, and only made for a user's loss
    drawn_at: Tensor | None = None
    is_stale: Tensor | None = None

    @property
    def is_fresh(self) -> Tensor:
        """Mark the tokens that the policy of `old_log_probs` drew."""
        return torch.ones_like(self.mask) if self.is_stale is None else ~self.is_stale

    @classmethod
    def of(cls, batch: RolloutBatch, is_scored: Sequence[bool], device: torch.device) -> "LossInputs":
        def padded(name: str) -> Tensor | None:
            tensor = batch.padded(name)
            return None if tensor is None else to_device(tensor, device)

        mask, weights = to_device(batch.mask, device), padded("token_weights")
        return cls(
            mask=mask,
            advantages=to_device(batch.advantages, device),
            token_weights=mask if weights is None else weights,
            is_scored=to_device(torch.tensor(is_scored).unsqueeze(1), device),
            old_log_probs=padded("old_log_probs"),
            ref_log_probs=padded("ref_log_probs"),
            sampler_log_probs=padded("sampler_log_probs"),
            vllm_log_probs=padded("vllm_log_probs"),
            loss_tokens=batch.loss_tokens[0],
            of_turns=batch.of_turns,
            drawn_at=padded("drawn_at"),
            is_stale=padded("is_stale"),
        )


@dataclass
class Terms:
    """What a loss is made of. Shapes are those of `LossInputs`."""

    policy_loss: str  # the name of one in `POLICY_LOSSES`
    log_probs: Tensor
    old_log_probs: Tensor
    entropies: Tensor
    ratio: Tensor
    advantages: Tensor  # times every weight and mask that is in force
    entropy_mask: Tensor
    ref_log_probs: Tensor | None = None  # within `MAX_KL_LOG_RATIO` of the policy's
    kl: Tensor | None = None
    vllm_gaps: Tensor | None = None  # the old log-probs minus vLLM's; NaN where either is unknown
    stale_gaps: Tensor | None = None  # the old log-probs minus those that stale tokens were drawn with; 0 for others
    gamma_weights: Tensor | None = None  # VESPO's
    correction: Tensor | float = 1.0  # the importance weights times the entropy mask, for a loss with no advantage
    divergences: Tensor | None = None  # from a teacher
    contrast_log_probs: Tensor | None = None
    logged: dict[str, float] = field(default_factory=dict)  # by a `loss_func`


@dataclass(frozen=True)
class Loss:
    total: Tensor  # this micro-batch's part of its step's loss
    policy_loss: Tensor
    router_loss: Tensor
    terms: Terms


def trajectories_of(groups: Sequence[TrajectoryGroup]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def rewards_of(trajectories: Sequence[Trajectory]) -> Tensor:
    """Return (completions, reward functions), with NaN where one does not apply."""
    return torch.tensor([trajectory.rewards for trajectory in trajectories])


def _is_per_completion(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)
