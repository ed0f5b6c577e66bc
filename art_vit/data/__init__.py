"""Readers of users' images and labels. `docs/data.md` describes the formats."""

from .dataset import Dataset
from .errors import DataError, DataWarning
from .images import prepare_image
from .selection import balanced_order, select_balanced
from .sources import open_dataset

__all__ = ["DataError", "DataWarning", "Dataset", "balanced_order", "open_dataset", "prepare_image", "select_balanced"]
