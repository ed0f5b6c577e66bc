"""What is left of a defence, set to cost two points of clean accuracy, against attackers who know about it."""

import argparse

import numpy as np
from common import first_correct, hardware

from art_vit import VisionClassifier, audit
from art_vit.evaluation import strongest_setting
from art_vit.studies.data import open_dataset
from art_vit.studies.names import DEFENCES, defence_name
from art_vit.studies.streams import ImageStream

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--defence", default="PAttnPert")
parser.add_argument("--images", type=int, default=128)
parser.add_argument("--queries", type=int, default=2000)
parser.add_argument("--eps", type=float, default=0.03)
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model)
data = open_dataset(arguments.data, class_names=model.class_names, nb_classes=model.nb_classes)
assert data.labels is not None
images = ImageStream(data, model)[np.arange(min(len(data), 2000))]
setting = strongest_setting(model, DEFENCES[defence_name(arguments.defence)], images, data.labels[:2000], max_drop=0.02)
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
