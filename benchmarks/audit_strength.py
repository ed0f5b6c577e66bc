"""What is left of a defence, set to cost two points of clean accuracy, against attackers who know about it."""

import argparse

from common import first_correct, hardware, labelled_images

from art_vit import VisionClassifier, audit
from art_vit.evaluation import strongest_setting
from art_vit.studies.names import DEFENCES, defence_name

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--defence", default="PAttnPert")
parser.add_argument("--images", type=int, default=128)
parser.add_argument("--queries", type=int, default=2000)
parser.add_argument("--eps", type=float, default=0.03)
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model)
kind = DEFENCES[defence_name(arguments.defence)]
setting = strongest_setting(model, kind, *labelled_images(arguments.data, model, "test"), max_drop=0.02)
print(
    setting.classifier.defences,
    setting.clean_accuracy,
    "against",
    setting.undefended_accuracy,
    hardware(model.device),
    flush=True,
)
x, y = first_correct(arguments.data, [model], arguments.images)
print(audit(setting.classifier, x, y, eps=arguments.eps, max_queries=arguments.queries, nb_gradients=10, seed=0))
