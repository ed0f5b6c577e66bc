"""What is left of a defence against attackers who know about it."""

import argparse

from common import first_correct, hardware, labelled_images

from art_vit import VisionClassifier, audit
from art_vit.evaluation import strongest_setting
from art_vit.opening.defence_names import DEFENCES, defence_name
from art_vit.opening.spelling import parse_number
from art_vit.threats import THREAT_MODELS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--defence", default="PAttnPert")
parser.add_argument("--strength", type=parse_number, help="by default, what costs two points of clean accuracy")
parser.add_argument(
    "--threat-models", nargs="+", choices=THREAT_MODELS, default=["queries", "public_weights", "white_box"]
)
parser.add_argument("--surrogates", nargs="+", default=[])
parser.add_argument("--images", type=int, default=128)
parser.add_argument("--queries", type=int, default=2000)
parser.add_argument("--eps", type=parse_number, default="0.03")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--gradients", type=int, default=10, help="averaged in each step")
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model)
kind = DEFENCES[defence_name(arguments.defence)]
if arguments.strength is None:
    setting = strongest_setting(model, kind, *labelled_images(arguments.data, model, "test"), max_drop=0.02)
    print("Clean accuracy", setting.clean_accuracy, "against", setting.undefended_accuracy)
    defended = setting.classifier
else:
    defended = model.with_defences(kind(arguments.strength))
print(defended.defences, hardware(model.device), flush=True)
report = audit(
    defended,
    *first_correct(arguments.data, [model], arguments.images),
    eps=arguments.eps,
    max_queries=arguments.queries,
    threat_models=arguments.threat_models,
    surrogates=[VisionClassifier.from_pretrained(name) for name in arguments.surrogates],
    max_iter=arguments.steps,
    nb_gradients=arguments.gradients,
    seed=0,
)
print(report)
