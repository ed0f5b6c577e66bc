"""Attacks, defences and robustness figures for Vision Transformers, on the Adversarial Robustness Toolbox."""

from art_vit.estimators import Ensemble, VisionClassifier
from art_vit.evaluation import audit, evaluate, finetune

__all__ = ["Ensemble", "VisionClassifier", "audit", "evaluate", "finetune"]
