"""Changing a classifier's weights."""

from art_vit.training.finetuning import finetune
from art_vit.training.hardening import Hardening

__all__ = ["Hardening", "finetune"]
