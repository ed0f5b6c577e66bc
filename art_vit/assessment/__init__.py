"""From any model to a verdict. `docs/assess.md` describes it."""

from art_vit.assessment.results import Assessment, ThreatFigure
from art_vit.assessment.session import assess

__all__ = ["Assessment", "ThreatFigure", "assess"]
