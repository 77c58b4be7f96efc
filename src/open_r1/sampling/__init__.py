"""Sampling completions. Needs only torch and transformers. Start at the loop in `shared.py`.

docs/architecture.md has the idea. The host looks at the tokens every few steps, and then knows all that the cache
holds. So a batch that runs out of memory, whose recording fails, or that an update interrupts goes on from its tokens.

A recorded step needs four things:

- Fixed shapes. Positions, lengths and pages are tensors that the host writes at each look. There is a recording for
  each bucket of rows and of pages, and the pool never moves.
- Fixed addresses, and no hooks. It runs on a copy of the language model in the compute dtype, with 4-bit weights
  dequantized and projections fused. Adapters stay apart, since 16-bit weights would round a young one away.
- No wait for the host. torch's grouped product for experts waits, except in bf16 on the newest data-centre cards.
  Elsewhere every expert runs on every token.
- The current weights. The copy is made for each batch and dropped before the backward pass, so none can be stale under
  any backend, and it takes room that activations will need anyway.
"""
