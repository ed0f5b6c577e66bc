"""Tables, plots and HTML pages."""

from art_vit.reports.assessment_page import write_assessment
from art_vit.reports.curves import plot_accuracy_by_queries, plot_accuracy_by_radius
from art_vit.reports.plots import plot_trade_off, plot_transfer
from art_vit.reports.study_page import write_report

__all__ = [
    "plot_accuracy_by_queries",
    "plot_accuracy_by_radius",
    "plot_trade_off",
    "plot_transfer",
    "write_assessment",
    "write_report",
]
