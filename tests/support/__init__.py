"""Tiny checkpoints, data and plain reference computations for the tests."""
