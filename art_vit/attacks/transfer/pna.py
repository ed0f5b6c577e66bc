"""Pay No Attention with PatchOut (Wei et al. 2022): https://arxiv.org/abs/2109.04176"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.settings import Count, Flag, PositiveShare, with_settings
from art_vit.attacks.transfer.transfer_attack import Batch, TransferAttack, single_models
from art_vit.errors import UserError
from art_vit.estimators.views import as_tensor_classifier
from art_vit.models.switches import without_compiling
from art_vit.portable.attention import is_attention_softmax

_FUSED_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
_NO_ATTENTION = "PNA needs a transformer, but it reaches no attention in any surrogate. Use BSR or MEF."


class ConstantAttention(TorchFunctionMode):
    """Makes the backward pass treat each attention map as a constant, and changes no result of the forward pass.

    :ivar applied: Whether a gradient was stopped.
    """

    applied = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FUSED_ATTENTION:
            args = (*map(self._stopped, args[:2]), *args[2:])
            kwargs = kwargs | {name: self._stopped(kwargs[name]) for name in ("query", "key") if name in kwargs}
        elif is_attention_softmax(func, args, kwargs):
            args = (self._stopped(args[0]), *args[1:])
        return func(*args, **kwargs)

    def _stopped(self, tensor: Tensor) -> Tensor:
        # Detaching would change what the pass saves, which a model with checkpoints refuses.
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor.view_as(tensor)
            tensor.register_hook(torch.zeros_like)
            self.applied = True
        return tensor


@register_attack("PNA", "PNA-PatchOut")
@with_settings
class PNA(TransferAttack):
    """Follows a transformer's gradient around its attention maps, on copies that carry a random part of the change.

    Where a ViT looks is particular to it, so a gradient that leaves the attention out suits other models better.
    The paper has one copy, and a reward for the size of the change, for which momentum stands in here.
    The other arguments are those of `TransferAttack`.

    :param nb_patches: The patches along each side of the image.
    :param patch_share: The share of the patches that carry the change in each copy. With 1 there is no PatchOut.
    :param skip_attention: With False there is only PatchOut, which needs no transformer.
    """

    nb_patches: Count = 14
    patch_share: PositiveShare = 130 / 196
    skip_attention: Flag = True

    def _gradient(self, batch: Batch, x: Tensor, copies: slice) -> Tensor:
        masks = torch.stack([self._masks(x, batch.generator) for _ in range(copies.start, copies.stop)])
        return (masks * self._directions(batch, batch.clean + masks * (x - batch.clean))).sum(0)

    def _directions(self, batch: Batch, copies: Tensor) -> Tensor:
        if not self.skip_attention:
            return batch.directions(copies)
        with without_compiling(), ConstantAttention() as mode:
            directions = batch.directions(copies)
        if not mode.applied:
            raise UserError(_NO_ATTENTION)
        return directions

    def _masks(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """For each image, 1 on a random choice of its patches."""
        channels = 1 if self.estimator.channels_first else 3
        side = self.nb_patches
        ranks = torch.rand(len(x), side**2, generator=generator, device=x.device).argsort(1)
        chosen = (ranks < max(1, round(self.patch_share * side**2))).view(-1, 1, side, side)
        return F.interpolate(chosen.to(x.dtype), x.movedim(channels, 1).shape[2:]).movedim(1, channels)

    def _check_params(self) -> None:
        super()._check_params()
        has_attention = (as_tensor_classifier(model).has_attention for model in single_models(self.estimator))
        if self.skip_attention and not any(has_attention):
            raise UserError(_NO_ATTENTION)
