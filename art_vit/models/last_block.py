"""A ViT's head reads only the prefix tokens, so its last block need not compute the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from art_vit.models.sites import Site

# The parts that the two classes below know of. A block with any other is left as it is.
_BLOCK_PARTS = {"norm1", "attn", "ls1", "drop_path1", "norm2", "mlp", "ls2", "drop_path2"}
_ATTENTION_PARTS = {"qkv", "q_norm", "k_norm", "attn_drop", "norm", "proj", "proj_drop"}
_TOKENWISE = {"Block", "Attention", "Mlp", "GluMlp", "SwiGLU", "LayerScale", "DropPath", "LayerNorm", "RmsNorm"}
_TOKENWISE |= {"GELU", "GELUTanh", "QuickGELU", "SiLU", "ReLU", "Linear", "Identity", "Dropout"}

_allowed: ContextVar[bool] = ContextVar("art_vit_skips_unread_tokens", default=False)


@contextmanager
def skipping_unread_tokens(allowed: bool = True) -> Iterator[None]:
    """The logits then differ in their last bits, so this is for an attack's queries and not for verdicts."""
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def skipping_is_allowed() -> bool:
    return _allowed.get() and not torch.is_grad_enabled()


def may_have_unread_tokens(model: nn.Module) -> bool:
    """Only timm's own ViT and DeiT are known. A subclass or a wrapper may read any token."""
    return type(model) in (VisionTransformer, VisionTransformerDistilled)


class _PrefixAttention(Attention):
    def forward(self, x: Tensor, *args: Any, nb_queries: int | None = None, **kwargs: Any) -> Tensor:
        if nb_queries is None:
            return super().forward(x, *args, **kwargs)
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.q_norm(q[:, :, :nb_queries]), self.k_norm(k), v)
        return self.proj(self.norm(mixed.transpose(1, 2).flatten(2)))


class _PrefixBlock(Block):
    """Passes the patch tokens through unchanged, so that a defence behind it draws as it would have."""

    nb_read: int
    skips = False

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self.skips:
            return super().forward(x, *args, **kwargs)
        read = x[:, : self.nb_read] + self.ls1(self.attn(self.norm1(x), nb_queries=self.nb_read))
        return torch.cat([read + self.ls2(self.mlp(self.norm2(read))), x[:, self.nb_read :]], dim=1)


class LastBlock:
    """Switches a twin's last block between its two ways of running."""

    def __init__(self, twin: nn.Module) -> None:
        self._twin = twin
        self._found: tuple[Any, list[nn.Module]] | None = None

    def prepare_pass(self, wanted: bool) -> None:
        # A checkpointed block runs again in the backward pass, by when another pass may have switched it.
        is_recomputed = torch.is_grad_enabled() and getattr(self._twin, "grad_checkpointing", False)
        wanted = wanted and not is_recomputed and not torch_module._global_forward_hooks
        if wanted and self._found is None:
            self._found = _converted(self._twin)
        block, downstream = self._found or (None, [])
        if block is not None:
            vars(block)["skips"] = wanted and not any(map(_is_watched_or_training, downstream))


def _converted(model: Any) -> tuple[Any, list[nn.Module]]:
    """The last block, and what sees its output."""
    if not may_have_unread_tokens(model) or type(model.blocks) is not nn.Sequential:
        return None, []
    if model.global_pool != "token" or model.attn_pool is not None or not len(model.blocks):
        return None, []
    block = _bare(model.blocks[-1])
    if type(block) is not Block or type(attention := _bare(block.attn)) is not Attention:
        return None, []
    parts = [{name for name, _ in each.named_children()} for each in (block, attention)]
    is_shared = sum(each is block for _, each in model.named_modules(remove_duplicate=False)) > 1
    is_stock = parts == [_BLOCK_PARTS, _ATTENTION_PARTS] and attention.scale == attention.head_dim**-0.5
    layers = [*model.blocks[-1].modules(), *model.norm.modules()]
    if is_shared or not is_stock or not all(map(_acts_on_each_token, layers)):
        return None, []
    block.__class__ = _PrefixBlock
    attention.__class__ = _PrefixAttention
    block.nb_read = model.num_prefix_tokens
    return block, [model.blocks, *layers]


def _bare(module: nn.Module) -> Any:
    return _bare(module.inner) if isinstance(module, Site) else module


def _acts_on_each_token(module: nn.Module) -> bool:
    """Only layers that are known not to mix tokens, other than the attention itself."""
    is_stock = type(module).__module__.startswith(("torch.nn.", "timm."))
    return isinstance(module, Site) or (is_stock and type(module).__name__ in _TOKENWISE)


def _is_watched_or_training(module: nn.Module) -> bool:
    """A user's hook would see tokens that were not computed. Our sites have hooks only while they are being proved."""
    hooks = module._forward_hooks or module._forward_pre_hooks
    return module.training or bool(hooks and not isinstance(module, Site))
