"""Merging a LoRA adapter in PEFT's format into its base weights (Hu et al. 2021, https://arxiv.org/abs/2106.09685)."""

import math
from typing import Any

from torch import Tensor

from art_vit.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_IT = "Merge it with PEFT's `merge_and_unload`, and save the result in a folder of its own."
_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"
# With any of these, the adapter is more than one scaled product for each layer.
_VARIANTS = ("use_dora", "use_qalora", "alpha_pattern", "fan_in_fan_out", "layer_replication", "target_parameters")
# PEFT's other initialisations, such as PiSSA, change the base weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def merged(weights: dict[str, Tensor], config: dict[str, Any], adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` with the adapter applied. `config` and `adapter` are the contents of its two files."""
    is_plain = config.get("peft_type") == "LORA" and config.get("init_lora_weights", True) in _PLAIN_STARTS
    if not is_plain or any(map(config.get, _VARIANTS)) or not isinstance(config.get("lora_alpha"), int | float):
        raise UserError(f"its adapter is not a plain LoRA. {MERGE_IT}")
    parts = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): part for name, part in adapter.items()
    }
    weights = dict(weights)
    for layer in [name.removesuffix(_DOWN) for name in parts if name.endswith(_DOWN)]:
        base = weights.get(f"{layer}.weight")
        down = parts.pop(layer + _DOWN).float().flatten(1)
        up = parts.pop(layer + _UP, None)
        if base is None or up is None or base.flatten(1).shape != (len(up), down.shape[1]):
            raise UserError(f"its adapter changes {layer!r}, which fits no layer of the base weights. {MERGE_IT}")
        rank = len(down)
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        weights[f"{layer}.weight"] = (base + scale * (up.float().flatten(1) @ down).view(base.shape)).to(base.dtype)
    # What is left was trained whole. The base weights may lack the head.
    if unknown := [name for name in parts if name not in weights and name.rpartition(".")[0] != "classifier"]:
        raise UserError(f"its adapter has {unknown[0]!r}, which the base weights do not. {MERGE_IT}")
    return weights | parts
