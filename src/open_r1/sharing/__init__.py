"""Log-probs of several completions from one pass over their prompt. Needs only torch and transformers.

docs/architecture.md has the idea. These choices hold across the package:

- transformers' KV cache would not do for scoring. Computed under `no_grad`, it sends no gradient to the prompt or the
  tower, and under gradient checkpointing transformers drops it.
- A plan of segment lengths and a key index describes a sequence, and no mask spans it. It reaches the model through
  transformers' `AttentionInterface`, so no model's code is copied.
- On a GPU from Ampere on, in 16 bits, a layer makes one call of torch's variable-length flash attention, once that has
  agreed with SDPA, gradients included. Its twin and fallback is one SDPA call for each segment.
- Indices, offsets and the tower's grid are worked out on the host and copied from pinned memory, so a pass hardly waits
  for the device. LLaVA-OneVision's and Gemma 4's towers, and experts, keep the waits of transformers' own code.
- The tower is called once for all of a sequence's images and frames. The head projects only the places that predict a
  sampled token, a mini-batch at a time, and again in the backward pass in the place of keeping logits.
- A pass happens inside one call of the model's `forward`, so DDP, ZeRO and FSDP see an ordinary step. All ranks make
  the same number of passes, and under a sharded backend one with only text also runs a small blank image.
- Under `--ulysses_size`, a group's processes take turns to own a sequence. Only the owner has a loss for it. The others
  add a zero whose backward pass joins the exchanges, so the backend's reduction adds the parts up with no rescaling.
"""
