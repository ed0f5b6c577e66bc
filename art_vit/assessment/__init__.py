"""From any model to a verdict. `docs/assess.md` describes it."""

from art_vit.assessment.results import Assessment
from art_vit.assessment.session import assess
from art_vit.evaluation.worst_case import ThreatFigure

__all__ = ["Assessment", "ThreatFigure", "assess"]
