"""Moved to art_vit.opening.defence_names."""

from art_vit.opening.defence_names import *  # noqa: F403
