"""From attacks to figures that can be trusted."""

from art_vit.evaluation.attackers import attackers_of
from art_vit.evaluation.audits import Audit, audit
from art_vit.evaluation.cautions import EvaluationWarning
from art_vit.evaluation.curves import QueryCurve, accuracy_by_queries, accuracy_by_radius
from art_vit.evaluation.ensembles import compare_ensemble_attacks, ensemble_outcome, search_saga_weights
from art_vit.evaluation.intervals import Share, paired_p_value
from art_vit.evaluation.judging import Judge
from art_vit.evaluation.results import Evaluation
from art_vit.evaluation.strength import compare_defences, strongest_setting, trade_off
from art_vit.evaluation.transfer import Transfer, transfer_matrix
from art_vit.evaluation.verdicts import evaluate, judge
from art_vit.threats.constraint import Constraint
from art_vit.threats.goal import Goal

__all__ = [
    "Audit",
    "Constraint",
    "Evaluation",
    "EvaluationWarning",
    "Goal",
    "Judge",
    "QueryCurve",
    "Share",
    "Transfer",
    "accuracy_by_queries",
    "accuracy_by_radius",
    "attackers_of",
    "audit",
    "compare_defences",
    "compare_ensemble_attacks",
    "ensemble_outcome",
    "evaluate",
    "judge",
    "paired_p_value",
    "search_saga_weights",
    "strongest_setting",
    "trade_off",
    "transfer_matrix",
]
