"""Changing a classifier's weights."""

from art_vit.training.finetuning import finetune

__all__ = ["finetune"]
