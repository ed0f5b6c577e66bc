"""Small models on scikit-learn's digits, so that the notebooks download nothing."""

import numpy as np
import timm
import torch
from sklearn.datasets import load_digits

from art_vit import VisionClassifier, finetune
from art_vit.models import CifarResNet

_digits = load_digits()
_images = (_digits.images[:, None] / 16).astype(np.float32)
x_train, y_train = _images[:1200], _digits.target[:1200]
x_test, y_test = _images[1200:], _digits.target[1200:]


def small_vit(patch_size: int = 2, seed: int = 0) -> VisionClassifier:
    torch.manual_seed(seed)
    shape = {"img_size": 8, "patch_size": patch_size, "embed_dim": 32, "depth": 1, "num_heads": 2, "mlp_ratio": 2}
    return _trained(timm.create_model("vit_tiny_patch16_224", in_chans=1, num_classes=10, **shape), 15, seed)


def small_resnet(seed: int = 0) -> VisionClassifier:
    torch.manual_seed(seed)
    return _trained(CifarResNet(8, in_chans=1), 3, seed)


def _trained(module: torch.nn.Module, nb_epochs: int, seed: int) -> VisionClassifier:
    classifier = VisionClassifier(module, input_shape=(1, 8, 8), nb_classes=10, preprocessing=(0.3, 0.4))
    finetune(classifier, x_train, y_train, nb_epochs=nb_epochs, learning_rate=8e-3, seed=seed, verbose=False)
    return classifier
