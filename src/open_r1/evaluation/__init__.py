"""Scoring a checkpoint, with training's own prompts, images and grader."""
