"""Moved to art_vit.opening.description."""

from art_vit.opening.description import *  # noqa: F403
