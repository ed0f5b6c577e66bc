"""Randomness inside a model or on its input, as a defence against query attacks (Gu et al. 2023)."""

from art_vit.defences.aaa import AAA
from art_vit.defences.base import Defence, InputDefence, ModelDefence
from art_vit.defences.features import ActivationNoise, AttentionPerturbation, RandomFeatureNoise
from art_vit.defences.inputs import PatchShuffle, RandomResizePad, SmallNoise
from art_vit.defences.patches import PatchDrop, PatchPermutation

__all__ = [
    "AAA",
    "ActivationNoise",
    "AttentionPerturbation",
    "Defence",
    "InputDefence",
    "ModelDefence",
    "PatchDrop",
    "PatchPermutation",
    "PatchShuffle",
    "RandomFeatureNoise",
    "RandomResizePad",
    "SmallNoise",
]
