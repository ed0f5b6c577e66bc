"""The kinds of cell. Each module holds all of one: its settings, its planning, its work and its reading back."""

# ruff: noqa: F401

from art_vit.studies.protocols import attack, audit, clean, ensemble_attacks, transfer
from art_vit.studies.protocols.base import PROTOCOLS
