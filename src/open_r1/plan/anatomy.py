"""How many parameters a model has, and where. It is built on torch's meta device, so no weights exist."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from open_r1.modeling.adapters import default_lora_targets
from open_r1.modeling.loading import auto_class, reads_images
from open_r1.modeling.parameters import vision_parameters
from open_r1.modeling.shapes import TowerShape, experts_for_a_token, head_size, key_width, layer_config
from open_r1.sampling.weights import WITH_ONE_INPUT
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.stack import LayerStack
from open_r1.utils.errors import UsageError, first_line


@dataclass(frozen=True)
class Anatomy:
    parameters: int
    in_vision: int
    in_a_layer: int  # of the decoder
    in_quantizable: int  # the decoder's linear layers
    in_embeddings: int  # with the head's, unless they are tied
    adapter_width: int  # the inputs and outputs of the adapted layers: times the rank, an adapter's parameters
    adapts_vision: bool
    beside_adapter: int  # parameters of --lora_modules_to_save, of which a copy trains
    layers: int
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # that one token meets, as a mean over the layers
    heads: int
    vocabulary: int
    has_experts: bool
    tower: TowerShape | None
    tower_is_gated: bool
    file_bytes: int  # of one weight
    in_linear_layers: int = 0  # all but the head
    in_fusable: int = 0  # the decoder's projections that share an input
    in_experts: int = 0  # which are no linear layers
    stack: LayerStack | None = None  # None for full attention in every layer

    @property
    def layer_stack(self) -> LayerStack:
        size = self.query_width // self.heads
        plain = Attention(self.heads, self.key_width // size, size)
        return self.stack or LayerStack([plain] * self.layers, list(range(self.layers)))

    @classmethod
    def of(cls, config: Any, lora_targets: Any = None, trained_whole: Sequence[str] = ()) -> "Anatomy":
        try:
            with torch.device("meta"):
                model = auto_class(config).from_config(copy.deepcopy(config))
            anatomy = cls._of_model(model, lora_targets, trained_whole)
        except (AttributeError, ValueError) as error:
            raise UsageError(f"Model type {config.model_type} cannot be planned for: {first_line(error)}") from error
        except re.error as error:
            raise UsageError(f"--lora_target_modules is neither a name nor a regular expression: {error}.") from error
        if lora_targets and not anatomy.adapter_width:
            raise UsageError(f"--lora_target_modules matches no layer of {config.model_type}.")
        return anatomy

    @classmethod
    def _of_model(cls, model: Any, lora_targets: Any, trained_whole: Sequence[str]) -> "Anatomy":
        config, text, decoder = model.config, layer_config(model.config.get_text_config(), 0), model.get_decoder()
        lora_targets = lora_targets or default_lora_targets(config)
        vision = vision_parameters(model) if reads_images(config) else {}
        tables = [module for module in decoder.modules() if isinstance(module, nn.Embedding)]  # Gemma 4 has two
        embeddings = {id(module.weight): module.weight for module in (*tables, model.get_output_embeddings())}
        linears = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and name != "lm_head"
        }
        adapted = {name: module for name, module in linears.items() if _is_adapted(name, lora_targets)}
        fusable = tuple(f".{name}" for names in WITH_ONE_INPUT for name in names)
        experts = experts_for_a_token(text)
        routed = experts and experts * (getattr(text, "moe_intermediate_size", None) or text.intermediate_size)
        # Qwen3.5 has a shared expert beside the routed ones, and Gemma 4 its usual MLP.
        has_mlp = not experts or getattr(text, "enable_moe_block", False)
        dense = text.intermediate_size if has_mlp else getattr(text, "shared_expert_intermediate_size", 0)
        if getattr(text, "use_double_wide_mlp", False):  # in the layers that reuse keys
            dense += dense * text.num_kv_shared_layers // text.num_hidden_layers
        return cls(
            parameters=model.num_parameters(),
            in_vision=sum(parameter.numel() for parameter in vision.values()),
            in_a_layer=decoder.num_parameters(exclude_embeddings=True) // text.num_hidden_layers,
            in_quantizable=sum(
                module.weight.numel() for name, module in linears.items() if f"{name}.weight" not in vision
            ),
            in_embeddings=sum(parameter.numel() for parameter in embeddings.values()),
            adapter_width=sum(module.in_features + module.out_features for module in adapted.values()),
            adapts_vision=any(f"{name}.weight" in vision for name in adapted),
            beside_adapter=sum(
                parameter.numel()
                for name, part in model.named_modules()
                if name.endswith((*trained_whole,))
                for parameter in part.parameters()
            ),
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            query_width=text.num_attention_heads * head_size(text),
            key_width=key_width(text),
            mlp_width=routed + dense,
            heads=text.num_attention_heads,
            vocabulary=text.vocab_size,
            has_experts=bool(experts),
            tower=TowerShape.of(config) if vision else None,
            tower_is_gated=any("gate_proj" in name and "audio" not in name for name in vision),
            file_bytes=(config.dtype or torch.float32).itemsize,
            in_linear_layers=sum(module.weight.numel() for module in linears.values()),
            in_fusable=sum(module.weight.numel() for name, module in decoder.named_modules() if name.endswith(fusable)),
            in_experts=sum(parameter.numel() for name, parameter in decoder.named_parameters() if ".experts." in name),
            stack=LayerStack.of(config),
        )


def _is_adapted(name: str, targets: Any) -> bool:
    targets = [targets] if isinstance(targets, str) else targets
    return any(
        target == "all-linear" or name.endswith(f".{target}") or re.fullmatch(target, name) for target in targets
    )
