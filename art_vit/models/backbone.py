"""A known model inside a twin, and the changes that the defences can make to it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from art_vit.models.attention import OpenAttention, pad_to_tokens
from art_vit.models.families import Family, KeyLayout, UnsupportedModelError, family_names, family_of
from art_vit.models.sites import Draws, Effect, InputSite, MaskedAttention, OutputSite, Sampler, Site


class _Slot(NamedTuple):
    path: str
    parent: nn.Module
    name: str
    module: nn.Module


def known_models(module: nn.Module) -> list[tuple[nn.Module, Family]]:
    """The outermost modules of a known family; where there are transformers among them, only those."""
    family = family_of(module)
    if family is not None:
        return [(module, family)]
    found = list({id(pair[0]): pair for child in module.children() for pair in known_models(child)}.values())
    return [pair for pair in found if pair[1].attention] or found


class Backbone:
    """Finds the one known model in `twin`, however deep in a user's wrapper, and changes it in place."""

    def __init__(self, twin: nn.Module) -> None:
        found = known_models(twin)
        if not found:
            raise UnsupportedModelError(
                f"{type(twin).__name__} holds no model of a known family ({', '.join(family_names())}). "
                "Describe yours with `art_vit.models.register_family`."
            )
        if len(found) > 1:
            raise UnsupportedModelError(
                f"{type(twin).__name__} holds {len(found)} models. Wrap each, and join them in an `Ensemble`."
            )
        self.model, self.family = found[0]
        self.draws = Draws()
        self._sites: dict[Site, str] = {}
        self.family.prepare(self.model)
        for slot in _slots(self.model):
            if isinstance(slot.module, nn.MultiheadAttention):
                slot.parent._modules[slot.name] = OpenAttention(slot.module)
        self._slots = _slots(self.model)
        self._key_slots = [
            (slot, layout) for path, layout in (self.family.keys or {}).items() for slot in self._find(path)
        ]
        self.blocks = [slot.module for slot in self._find(self.family.blocks)]
        self.patch_embeddings = [slot.module for slot in self._find(self.family.patches)]
        self.nb_attention_layers = len(self._find(self.family.attention))

    @property
    def nb_key_layers(self) -> int:
        self.require("keys")
        if len(self._key_slots) != self.nb_attention_layers:
            raise UnsupportedModelError(f"This {self.family.name} has attention layers whose keys cannot be reached.")
        return len(self._key_slots)

    def reorder_patches(self, sampler: Sampler) -> None:
        """`sampler((B, P))` gives, for each position, the patch that goes there."""

        def effect(patches: Tensor) -> Tensor:
            if self.family.patches_channels_first:
                return self._gather(patches.flatten(2).transpose(1, 2), sampler).transpose(1, 2).reshape(patches.shape)
            return self._gather(patches.flatten(1, -2), sampler).reshape(patches.shape)

        self._wrap_all(self.require("patches"), partial(OutputSite, effect=effect))

    def select_patches(self, sampler: Sampler) -> None:
        """`sampler((B, P))` gives the indices (B, K) of the patches that stay."""
        slots = self.require("tokens")
        prefix = self.family.prefix_tokens(self.model)

        def shorten(tokens: Tensor) -> Tensor:
            return torch.cat([tokens[:, :prefix], self._gather(tokens[:, prefix:], sampler)], dim=1)

        def as_mask(shape: tuple[int, ...]) -> Tensor:
            index = sampler(shape)
            return index.new_zeros(shape, dtype=torch.bool).scatter_(1, index, True)

        if self.family.shortens(self.model):
            self._wrap_all(slots, partial(OutputSite, effect=shorten))
        else:
            self.mask_patches(as_mask)

    def mask_patches(self, sampler: Sampler) -> None:
        """`sampler((B, P))` says which patches stay. Shapes stay static, though each image keeps its own number."""
        slots = self.require("tokens")
        family = self.family
        draws = self.draws
        prefix = family.prefix_tokens(self.model)

        def choose(tokens: Tensor) -> Tensor:
            draws.kept = draws.take(sampler, (tokens.shape[0], tokens.shape[1] - prefix))
            return tokens

        def silence(weights: Tensor) -> Tensor:
            assert draws.kept is not None
            return weights * pad_to_tokens(draws.kept, weights.shape[-1])[:, None, None, :]

        def fill_with_mean(tokens: Tensor) -> Tensor:
            # The mean of the others leaves an average or a maximum as if the dropped patches were gone.
            assert draws.kept is not None
            pooled = pad_to_tokens(draws.kept, tokens.shape[1]).clone()
            if not getattr(self.model, "pool_include_prefix", False):
                pooled[:, : tokens.shape[1] - draws.kept.shape[1]] = False
            mean = (tokens * pooled[..., None]).sum(1, keepdim=True) / pooled.sum(1)[:, None, None]
            return torch.where(pad_to_tokens(draws.kept, tokens.shape[1])[..., None], tokens, mean)

        self._wrap_all(slots, partial(OutputSite, effect=choose))
        self._wrap_all(self.require("attention"), partial(MaskedAttention, draws=draws))
        self._wrap_all(self._find(family.mixed_attention), partial(OutputSite, effect=silence))
        readout = family.readout(self.model)
        if readout == "attention":
            self._wrap_all(self.require("attention_pool"), partial(MaskedAttention, draws=draws))
        elif "mean" in readout:
            self._wrap_all(self.require("last_tokens"), partial(OutputSite, effect=fill_with_mean))

    def mask_keys(self, layer: int, sampler: Sampler) -> None:
        """`sampler((B, C))` says which dimensions of the keys stay, over all heads of one layer."""
        slot, layout = self._key_slots[layer]
        sampler = partial(sampler)  # Draws are told apart by their sampler, and one may serve several layers.
        self._wrap_all([slot], partial(OutputSite, effect=partial(self._mask_keys, sampler, layout)))

    def change_block(self, layer: int, effect: Effect, *, at_input: bool) -> None:
        site = InputSite if at_input else OutputSite
        self._wrap_all([self._find(self.family.blocks)[layer]], partial(site, effect=effect))

    @contextmanager
    def proving_sites(self) -> Iterator[None]:
        """Raise unless the forward pass inside the block goes through every inserted module."""
        called: set[nn.Module] = set()
        with ExitStack() as hooks:
            for site in self._sites:
                hooks.enter_context(site.register_forward_pre_hook(lambda module, _: called.add(module)))
            yield
        if silent := [path for site, path in self._sites.items() if site not in called]:
            raise UnsupportedModelError(
                f"The model never calls `{silent[0]}`, so the defence there would be off. If it "
                f"differs from a stock {self.family.name}, describe it with `art_vit.models.register_family`."
            )

    def _mask_keys(self, sampler: Sampler, layout: KeyLayout, keys: Tensor) -> Tensor:
        if layout == "heads":
            B, heads, _, D = keys.shape
            return keys * self.draws.take(sampler, (B, heads * D)).view(B, heads, 1, D)
        # Swin's leading axis is images × windows, and an image's windows share one draw.
        B = self.draws.nb_images if self.family.windows else keys.shape[0]
        C = keys.shape[-1] // 3 if layout == "fused" else keys.shape[-1]
        kept = self.draws.take(sampler, (B, C))
        if layout == "fused":
            kept = nn.functional.pad(kept, (C, C), value=True)
        return (keys.reshape(B, -1, keys.shape[-1]) * kept[:, None]).reshape(keys.shape)

    def _gather(self, patches: Tensor, sampler: Sampler) -> Tensor:
        B, P, _ = patches.shape
        index = self.draws.take(sampler, (B, P))
        self.draws.routes.append((index, P))
        return patches[torch.arange(B, device=index.device)[:, None], index]

    def _find(self, paths: str) -> list[_Slot]:
        return [
            slot
            for path in paths.split()
            for slot in self._slots
            if slot.path.count(".") == path.count(".") and fnmatchcase(slot.path, path)
        ]

    def require(self, part: str) -> list[_Slot]:
        family = self.family
        reason = family.refuses(self.model).get(part)
        paths = " ".join(family.keys or {}) if part == "keys" else getattr(family, part)
        if reason is None and not paths:
            reason = f"its family names no `{part}`" if family.attention else "it has no patch tokens or attention"
        if reason is None and not self._find(paths):
            reason = f"it has no module at `{paths}`"
        if reason is not None:
            raise UnsupportedModelError(f"This {family.name} cannot take this defence: {reason}.")
        return self._find(paths)

    def _wrap_all(self, slots: list[_Slot], make_site: Callable[[nn.Module], Site]) -> None:
        for slot in slots:
            site = slot.parent._modules[slot.name] = make_site(getattr(slot.parent, slot.name))
            self._sites[site] = slot.path


def _slots(parent: nn.Module, prefix: str = "") -> list[_Slot]:
    slots = []
    for name, child in parent._modules.items():
        if child is not None:
            slots += [_Slot(prefix + name, parent, name, child), *_slots(child, f"{prefix}{name}.")]
    return slots
