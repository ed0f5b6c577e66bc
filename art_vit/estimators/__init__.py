"""ART classifiers."""

from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import Ensemble
from art_vit.estimators.surrogates import BPDA, GradientAveraging

__all__ = ["BPDA", "Ensemble", "GradientAveraging", "VisionClassifier"]
