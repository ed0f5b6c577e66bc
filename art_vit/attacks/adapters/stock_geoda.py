"""ART's own GeoDA loop, mended."""

import contextlib
import tempfile
from typing import Any

import numpy as np
import torch
from art.attacks import evasion

from art_vit.attacks.adapters.checked_art import art_norm
from art_vit.attacks.base import refuse_unknown
from art_vit.attacks.dct import cosine_waves


class StockGeoDA(evasion.GeoDA):
    """Runs on NumPy 2, and leaves no basis file behind. All else is upstream's, its unbounded loops included."""

    @staticmethod
    def _generate_2d_dct_basis(sub_dim: int, res: int) -> np.ndarray:
        waves = cosine_waves(res, torch.device("cpu"))[:sub_dim].numpy()
        return np.einsum("vy,ux->yxuv", waves, waves).reshape(res * res, -1)

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        refuse_unknown(self, kwargs)
        # Upstream writes the basis to the working directory, and trusts any file of that name there.
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            return super().generate(x, y)

    def set_params(self, **kwargs: Any) -> None:
        super().set_params(**kwargs)
        # Upstream plans its queries only in the constructor.
        super().__init__(self.estimator, **{name: getattr(self, name) for name in self.attack_params})

    def _check_params(self) -> None:
        self.norm: Any = art_norm(self.norm)
        super()._check_params()
