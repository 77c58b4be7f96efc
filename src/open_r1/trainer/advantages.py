"""The released name of `rl.gae`."""

from open_r1.rl.gae import clipped_value_losses, generalised_advantages, moments, token_rewards, whitened

__all__ = ["clipped_value_losses", "generalised_advantages", "moments", "token_rewards", "whitened"]
