"""ART evasion attacks: on ensembles, by queries, and the bridge to torchattacks."""

from art_vit.attacks.arc import ARC
from art_vit.attacks.auto_attack import AutoAttack
from art_vit.attacks.auto_saga import AutoSAGA
from art_vit.attacks.balanced_saga import BalancedSAGA
from art_vit.attacks.boundary import Boundary
from art_vit.attacks.geoda import GeoDA
from art_vit.attacks.hop_skip_jump import HopSkipJump
from art_vit.attacks.nes import NES
from art_vit.attacks.presets import white_box
from art_vit.attacks.rays import RayS
from art_vit.attacks.saga import SAGA
from art_vit.attacks.simba import SimBA
from art_vit.attacks.square import Square
from art_vit.attacks.stock_geoda import StockGeoDA
from art_vit.attacks.substitute import SubstituteAttack
from art_vit.attacks.torchattacks_bridge import TorchAttack

__all__ = [
    "ARC",
    "NES",
    "SAGA",
    "AutoAttack",
    "AutoSAGA",
    "BalancedSAGA",
    "Boundary",
    "GeoDA",
    "HopSkipJump",
    "RayS",
    "SimBA",
    "Square",
    "StockGeoDA",
    "SubstituteAttack",
    "TorchAttack",
    "white_box",
]
