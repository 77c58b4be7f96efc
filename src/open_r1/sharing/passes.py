"""Splitting a batch into passes of a bounded number of tokens, so that memory is bounded whatever the lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from open_r1.modeling.prompt import Group, Prompt, Transcript, full_length, hashable
from open_r1.sharing.packing import PrefixTree

MAX_TOKENS_PER_PASS = 8192


@dataclass
class Pass:
    """One call of the model. A group that is split has its pieces in consecutive passes."""

    groups: list[Group] = field(default_factory=list)
    indexes: list[int] = field(default_factory=list)  # each completion's index among those of the batch
    tokens: int = 0
    # Under a window, the groups and `indexes` have contexts in the place of completions. For each of the batch's
    # contexts, this then has its completion's index and its first token's.
    origins: Sequence[tuple[int, int]] = ()
    finishes: Prompt | None = None  # in place of groups: a split group's prompt, whose backward pass this is
    owner: int | None = None  # under sequence parallelism: the rank, in its group, that has the groups


def shared_passes(groups: Sequence[Group], budget: int, wanted: Sequence[bool] | None = None) -> list[Pass]:
    """Divide the wanted completions into passes, in order. A group is split only if it fits no pass of its own.

    Equal completions of one prompt stay together and count once, since `score` computes them once. Neither a
    prompt nor a completion is ever cut, and a long prompt still gets half the budget for its completions: more
    passes would save little of its memory.
    """
    passes: list[Pass] = []
    first = 0
    for group in groups:
        indexes_of: dict[Sequence[int], list[int]] = {}
        for index, completion in enumerate(group.completions, first):
            if wanted is None or wanted[index]:
                indexes_of.setdefault(hashable(completion), []).append(index)
        pieces = _trees_within(list(indexes_of), max(budget - len(group.prompt), budget // 2))
        for piece, added in pieces:
            tokens = len(group.prompt) + added
            if not passes or len(pieces) > 1 or passes[-1].tokens + tokens > budget:
                passes.append(Pass())
            indexes = sorted(index for completion in piece for index in indexes_of[completion])
            passes[-1].groups.append(Group(group.prompt, [group.completions[index - first] for index in indexes]))
            passes[-1].indexes += indexes
            passes[-1].tokens += tokens
        first += len(group.completions)
    return passes


def _trees_within(completions: Sequence[Sequence[int]], room: int) -> list[tuple[list[Sequence[int]], int]]:
    """Split completions into runs whose prefix trees have at most `room` tokens, and count those."""
    pieces: list[tuple[list[Sequence[int]], int]] = []
    tree = PrefixTree()
    for completion in completions:
        tree.add(completion)
        if pieces and tree.tokens <= room:
            pieces[-1] = [*pieces[-1][0], completion], tree.tokens
            continue
        if pieces:
            (tree := PrefixTree()).add(completion)
        pieces.append(([completion], tree.tokens))
    return pieces


def with_finishing_passes(passes: Sequence[Pass]) -> list[Pass]:
    """Add a pass after the last piece of each split group, for its prompt's backward pass.

    In that piece's own backward pass, every weight's gradient would wait for the prompt's: a second copy of them all.
    """
    prompts = [[], *([group.prompt for group in one_pass.groups] for one_pass in passes), []]
    extended = []
    for one_pass, earlier, present, later in zip(passes, prompts, prompts[1:], prompts[2:], strict=False):
        extended += [
            one_pass,
            *(Pass(finishes=prompt) for prompt in present if prompt in earlier and prompt not in later),
        ]
    return extended


def unshared_passes(groups: Sequence[Group], budget: int) -> list[Pass]:
    """Divide completions into padded passes, each completion with a copy of its prompt, and one prompt to a pass."""
    passes, first = [], 0
    for group in groups:
        width, count = len(group.prompt) + max(map(full_length, group.completions)), len(group.completions)
        has_turns = any(isinstance(completion, Transcript) for completion in group.completions)  # each is a call
        for piece in runs_within([width] * count, 0 if has_turns else budget):
            indexes = list(range(first, first + count)[piece])
            passes.append(Pass([Group(group.prompt, group.completions[piece])], indexes, width * len(indexes)))
        first += count
    return passes


def runs_within(sizes: Sequence[int], budget: int) -> list[slice]:
    """Split items into consecutive runs that add up to at most `budget`. A larger item stands alone."""
    runs: list[slice] = []
    total = 0
    for index, size in enumerate(sizes):
        if not runs or total + size > budget:
            runs.append(slice(index, index))
            total = 0
        runs[-1], total = slice(runs[-1].start, index + 1), total + size
    return runs
