"""Estimating the memory of a training command, from a config and flags alone."""
