"""A classifier behind a URL or a function. `docs/deployed-models.md` describes it."""

from art_vit.estimators.remote.classifier import RemoteClassifier
from art_vit.estimators.remote.errors import BadAnswerError, CallLimitError, RemoteError, UnknownLabelWarning

__all__ = ["BadAnswerError", "CallLimitError", "RemoteClassifier", "RemoteError", "UnknownLabelWarning"]
