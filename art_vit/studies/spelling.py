"""Moved to art_vit.opening.spelling."""

from art_vit.opening.spelling import *  # noqa: F403
