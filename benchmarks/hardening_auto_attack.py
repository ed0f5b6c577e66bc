"""Clean accuracy, and robust accuracy under the standard AutoAttack, of all test images.

It takes seconds for each image that holds. The attack therefore runs on a copy of the timm ViT that skips the work on
which no logit depends. The verdicts are those of the model itself.
"""

import argparse

import numpy as np
import torch
from common import ClassTokenOnly, hardware, labelled_images, print_row

from art_vit import VisionClassifier, evaluate
from art_vit.attacks import AutoAttack
from art_vit.evaluation.intervals import share
from art_vit.models import load_pretrained
from art_vit.opening.spelling import parse_number

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--eps", type=parse_number, default=8 / 255)
parser.add_argument("--batch-size", type=int, default=400)
arguments = parser.parse_args()

model, copy = VisionClassifier.from_pretrained(arguments.model, precision="float32"), load_pretrained(arguments.model)
copy.module.blocks[-1] = ClassTokenOnly(copy.module.blocks[-1])
quick = VisionClassifier.from_pretrained(copy, precision="float32")
x, y = labelled_images(arguments.data, model, "test")
torch.testing.assert_close(quick.predict(x), model.predict(x), atol=1e-4, rtol=0)

print(f"L∞ radius {arguments.eps:.4g}; {hardware(model.device)}")
print_row("Images so far", "Clean accuracy", "Robust accuracy")
attack = AutoAttack(quick, arguments.eps, batch_size=arguments.batch_size, seed=0, verbose=False)
order, right, held, void = np.random.default_rng(0).permutation(len(x)), [], [], False
for start in range(0, len(x), arguments.batch_size):
    batch = order[start : start + arguments.batch_size]
    result = evaluate(model, attack, x[batch], y[batch], draws=1, seed=0)
    right += result.records["clean_correct"].tolist()
    held += result.held.tolist()
    void |= bool(result.void)
    print_row(len(held), share(np.array(right)), share(np.array(held), void))
