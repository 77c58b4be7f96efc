"""The released names of two functions in `rl.advantages`."""

from open_r1.rl.advantages import has_signal, total_rewards

__all__ = ["has_signal", "total_rewards"]
