"""Moved to art_vit.opening.plug_ins."""

from art_vit.opening.plug_ins import *  # noqa: F403
