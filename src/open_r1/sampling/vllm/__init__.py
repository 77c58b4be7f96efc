"""Sampling with vLLM, in our own processes or on a server.

Samples from old weights or another prompt would bias the gradient without a sign. So:

- A prompt is one request with `n` completions, and carries its images once, each placeholder unexpanded. A prompt
  that comes out differently stops the run, as does a sampled placeholder.
- A colocated engine runs a copy of the trainer's own processor, on the CPU. A video arrives as the trainer's frames.
- Before every rollout all weights are sent, and the prefix and encoder caches are cleared. A weight without a place in
  the engine, or a place without a weight, is an error.
- An adapter is merged into a copy of each weight, which is gathered by itself, so the base weights never change.
"""
