"""A Llama-like decoder layer in twelve kernels, for recorded steps. The model's own code takes twice as many."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from open_r1.sampling.layers import FusedLinear, FusedPart
from open_r1.sharing.packing import Attend
from open_r1.sharing.transfers import device_of

# They normalize before attention and before a gated MLP, and rotate the two halves of each head.
_LLAMA_LIKE = {f"{name}DecoderLayer" for name in ("Llama", "Qwen2", "Qwen3", "Qwen2VL", "Qwen2_5_VL", "Qwen3VLText")}


class Rotation:
    """The rotary embedding as a matrix for each row, which is computed once in a step for all layers."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._cos: Tensor | None = None
        self._same = torch.eye(size, dtype=dtype, device=device)
        self._turned = torch.cat([-self._same[:, size // 2 :], self._same[:, : size // 2]], dim=1)

    def matrices(self, cos: Tensor, sin: Tensor) -> Tensor:
        """(rows, head size, head size), from the model's own (1, rows, head size) angles."""
        if cos is not self._cos:
            self._cos = cos
            self._matrices = torch.addcmul(self._same * cos.transpose(0, 1), self._turned, sin.transpose(0, 1))
        return self._matrices


class FusedBlock(nn.Module):
    """Queries and keys are rotated in one product, and each residual is added by the product before it."""

    def __init__(self, layer: Any, rotation: Rotation) -> None:
        """`layer` is a copy whose projections are fused."""
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.first_norm, self.second_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.qkv, self.output = attention.q_proj.fused, attention.o_proj
        self.gate_up, self.down = mlp.gate_proj.fused, mlp.down_proj
        self._layer, self._size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        self._heads, self._key_heads, _ = (outputs // self._size for outputs in self.qkv.sizes)
        self._rotation, self._head_norm = rotation, None
        if hasattr(attention, "q_norm"):  # Qwen3's, whose weights become one for each head
            counts = (attention.q_norm, self._heads), (attention.k_norm, self._key_heads)
            self._head_norm = torch.cat([norm.weight.expand(count, -1) for norm, count in counts]), attention.q_norm.eps

    @staticmethod
    def suits(layer: Any) -> bool:
        if type(layer).__name__ not in _LLAMA_LIKE or layer.mlp.config.hidden_act != "silu":
            return False
        attention, mlp = layer.self_attn, layer.mlp
        widening = attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj
        are_fused = all(isinstance(projection, FusedPart) for projection in widening)  # not with DoRA
        return are_fused and all(isinstance(one, FusedLinear) for one in (attention.o_proj, mlp.down_proj))

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **unused: Any
    ) -> Tensor:
        """`hidden` is (1, rows, width), and is updated in place."""
        rows = hidden[0]
        heads = self.qkv(self.first_norm(rows)).view(len(rows), -1, self._size)
        rotated, value = heads.split([self._heads + self._key_heads, self._key_heads], dim=1)
        if self._head_norm is not None:
            rotated = torch.rms_norm(rotated, [self._size], eps=self._head_norm[1]).mul_(self._head_norm[0])
        rotated = torch.bmm(rotated, self._rotation.matrices(*position_embeddings))
        query, key = rotated.split([self._heads, self._key_heads], dim=1)
        mixed = attend(self._layer, *(part.transpose(0, 1).unsqueeze(0) for part in (query, key, value)), self._scale)
        self.output.add_to(rows, mixed.reshape(len(rows), -1))
        gate, up = self.gate_up(self.second_norm(rows)).chunk(2, dim=1)
        self.down.add_to(rows, silu(gate).mul_(up))
        return hidden


def fuse_blocks(decoder: Any, dtype: torch.dtype) -> None:
    """Replace those layers of a decoder's copy that a `FusedBlock` can stand for."""
    rotation, device = None, device_of(decoder)
    for index, layer in enumerate(getattr(decoder, "layers", ())):
        if FusedBlock.suits(layer):
            rotation = rotation or Rotation(layer.self_attn.head_dim, dtype, device)
            decoder.layers[index] = FusedBlock(layer, rotation)
