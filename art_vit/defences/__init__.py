"""Defences inside a model, on its input and on its scores. Importing one here registers it, and makes it public."""

# ruff: noqa: F401

from art_vit.defences.aaa import AAA
from art_vit.defences.base import DeclaredDefence, Defence, InputDefence, ModelDefence
from art_vit.defences.features import ActivationNoise, AttentionPerturbation, RandomFeatureNoise
from art_vit.defences.inputs import PatchShuffle, RandomResizePad, SmallNoise
from art_vit.defences.patches import PatchDrop, PatchPermutation
from art_vit.defences.placement import RandomMirror, RandomShift
from art_vit.defences.strength import StrengthRange

__all__ = [name for name in globals() if name[0].isupper()]
