"""Changing a classifier's weights."""

from art_vit.estimators.training import TrainingFailed
from art_vit.training.finetuning import finetune
from art_vit.training.results import Hardening

__all__ = ["Hardening", "TrainingFailed", "finetune"]
