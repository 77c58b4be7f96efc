"""The kinds of decoder layer, and how each shares a prompt. `interface.py` says what a kind provides.

- Full attention follows the plan, and a prefix leaves its keys and values.
- Under a sliding window, each segment gathers only the keys within reach along its own path.
- Gemma's two-way images are segments of their own, in a second call with no causal mask. A layer that reuses an earlier
  one's keys reads that layer's state, and holds none.
- For a gated delta net the tree is cut at its forks, and the runs at one depth go through the kernel together. A prefix
  leaves a matrix for each head and the convolution's last inputs, with their gradient. transformers has no interface
  for it, so the two functions that the layer calls are replaced for the length of a call.

In decoding on a GPU, a group's completions each read their prompt's pages, as in vLLM. A second call for those would
add five kernels to a layer, and could not split a long prompt among the GPU's cores. The plain form does meet them in
one product, and merges the tiles of a long path by their log-sum-exp.
"""
