"""Moved to `art_vit.estimators.traits`."""

from art_vit.estimators.traits import NB_OBSERVED, Traits, mean_margins, observe, why_only_queries, witness

__all__ = ["NB_OBSERVED", "Traits", "mean_margins", "observe", "why_only_queries", "witness"]
