"""A first run of a new estimator, so that it fails at once and not in the middle of an attack."""

import itertools

import torch
from torch import Tensor

from art_vit.errors import UserError
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.inputs import clip_bounds
from art_vit.estimators.precision import DTYPES, full_precision
from art_vit.estimators.repeatability import probe_images
from art_vit.estimators.scores import relative_gap
from art_vit.randomness import seeded

# Half precision may move a score by this share of the largest one.
_ROUNDING_LIMIT = 0.1


def any_images(classifier: TensorClassifier, count: int) -> Tensor:
    return probe_images(classifier.input_shape, *clip_bounds(classifier, classifier.device), count)


@torch.no_grad()
def try_out(classifier: TensorClassifier, may_fall_back: bool) -> None:
    """Raise if a defence does not fit or is never reached, or if the model fails in its precision.

    With `may_fall_back`, a model that fails in half precision, or answers differently in it, gets float32.
    """
    images = any_images(classifier, 2)
    if classifier.defences:
        with seeded(0, "try out"), full_precision():
            classifier.scores(images)
    if classifier.precision == "float32":
        return
    try:
        if not may_fall_back:
            with seeded(0, "try out"):
                classifier.scores(images)
        elif not _agrees_with_float32(classifier, images):
            classifier.model.use_float32()
    except (RuntimeError, FloatingPointError, ValueError) as error:
        if not may_fall_back:
            raise UserError(f'The model fails in {classifier.precision}; try "float32". {error}') from error
        classifier.model.use_float32()


def _agrees_with_float32(classifier: TensorClassifier, images: Tensor) -> bool:
    plain = classifier.model.plain
    dtype = DTYPES[classifier.precision]
    # An overflow may silence a channel that these two images happen not to need. Masks are meant to be very negative.
    stored = [t for t in itertools.chain(plain.parameters(), plain.buffers()) if t.is_floating_point() and t.numel()]
    if any(torch.finfo(dtype).max < tensor.max() < torch.inf for tensor in stored):
        return False
    with seeded(0, "try out"), full_precision():
        exact = classifier.logits(images)
    with seeded(0, "try out"):
        half = classifier.logits(images)
    return relative_gap(exact, half) <= _ROUNDING_LIMIT
