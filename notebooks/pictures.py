"""The notebooks' two kinds of picture."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import PercentFormatter

from art_vit.evaluation import Share


def show_images(rows: Mapping[str, np.ndarray], captions: Mapping[str, list[str]] | None = None) -> None:
    """A row for each array, of images (N, C, H, W) or of attention maps (N, H, W), all in 0…1."""
    count = min(map(len, rows.values()))
    size = (1.6 + 0.9 * count, 1.05 * len(rows))
    _, grid = plt.subplots(len(rows), count, figsize=size, dpi=80, layout="constrained", squeeze=False)
    for row, (name, images) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(name, rotation=0, ha="right", va="center")
        for index, axes in enumerate(row):
            is_map = images.ndim == 3
            picture = images[index] if is_map else np.moveaxis(images[index], 0, 2)
            axes.imshow(picture, cmap="inferno" if is_map else "gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            if captions and name in captions:
                axes.set_xlabel(captions[name][index], size=9)


def show_shares(shares: Mapping[str, Share], label: str) -> None:
    """A bar for each share, with its 95% interval."""
    _, axes = plt.subplots(figsize=(7.5, 0.8 + 0.3 * len(shares)), dpi=80, layout="constrained")
    values, low, high = np.array([(share.value, share.low, share.high) for share in shares.values()]).T
    axes.barh(list(shares), values, xerr=[values - low, high - values], color="#56B4E9")
    axes.set(xlabel=label, xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
