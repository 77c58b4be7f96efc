"""RLOO (Ahmadian et al., 2024), written out: --advantage_func examples/algorithms/rloo.py:leave_one_out

It is also built in, as --advantage_func rloo.
"""

from torch import Tensor


def leave_one_out(rewards: Tensor, **context: object) -> Tensor:
    """Subtract from each reward the mean of the others in its group. `rewards` is (groups, G), NaN where unscored."""
    others = (~rewards.isnan()).sum(dim=1, keepdim=True) - 1
    baselines = (rewards.nansum(dim=1, keepdim=True) - rewards) / others
    return (rewards - baselines).where(others > 0, 0)
