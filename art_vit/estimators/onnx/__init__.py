"""Classifiers in ONNX files. `docs/deployed-models.md` describes them."""

from art_vit.estimators.onnx.classifier import OnnxClassifier
from art_vit.estimators.onnx.conversion import NoGradientsWarning, open_onnx

__all__ = ["NoGradientsWarning", "OnnxClassifier", "open_onnx"]
