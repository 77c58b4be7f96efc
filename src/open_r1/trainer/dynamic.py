"""Groups with no signal, and dynamic sampling, which replaces them."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from open_r1.processes import Processes
from open_r1.trainer.batches import Generation


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of those that apply, or NaN if none does. `rewards` is (completions, functions)."""
    return (rewards * weights.to(rewards.device)).nansum(dim=1).masked_fill(rewards.isnan().all(dim=1), torch.nan)


def has_signal(rewards: Tensor, weights: Tensor, group_size: int, is_summed_first: bool) -> Tensor:
    """For each completion, whether its group's rewards differ."""
    values = total_rewards(rewards, weights).unsqueeze(1) if is_summed_first else rewards * weights.to(rewards.device)
    by_group = values.unflatten(0, (-1, group_size))
    differ = by_group.nan_to_num(-torch.inf).amax(dim=1) > by_group.nan_to_num(torch.inf).amin(dim=1)
    return differ.any(dim=1).repeat_interleave(group_size)


@dataclass(frozen=True)
class DynamicSampling:
    """As in DAPO. Further rows are drawn at random, so an epoch keeps its order and resuming needs no state."""

    group_size: int
    rounds: int
    row_count: int
    processes: Processes

    def replace_groups(
        self, first: Generation, seed: str, roll_out: Callable[[Sequence[int]], Generation]
    ) -> tuple[Generation, list[Generation]]:
        """The batch to train on, and the groups that were left out. `roll_out` samples and grades rows by index."""
        kept, left_out = first.groups(self.group_size), []
        tried = set(itertools.chain(*self.processes.gather(first.indexes)))
        for round_ in range(self.rounds):
            vacant = [place for place, group in enumerate(kept) if not group.has_signal[0]]
            # TRL gathers rewards, so every rank samples as many rows as the one that lacks the most.
            count = min(max(self.processes.gather(len(vacant))), (self.row_count - len(tried)) // self.processes.count)
            if count == 0:
                break
            needed = count * self.processes.count
            drawn = random.Random(f"{seed}/{round_}").sample(range(self.row_count), needed + len(tried))
            fresh = [index for index in drawn if index not in tried][:needed]
            tried.update(fresh)
            for group in roll_out(self.processes.share(fresh)).groups(self.group_size):
                if group.has_signal[0] and vacant:
                    place = vacant.pop(0)
                    group, kept[place] = kept[place], group
                left_out.append(group)
        return Generation.joined(kept), left_out
