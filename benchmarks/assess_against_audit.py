"""`assess` beside the full audit: the figure under each threat model, and the passes that each took."""

import argparse
from pathlib import Path

from common import counting_passes, labelled_images, print_row

from art_vit import VisionClassifier, assess, audit
from art_vit.opening.defence_names import make_defence, split_defences

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("models", nargs="+", help="FOLDER or FOLDER@DEFENCE, such as checkpoints/vit-thin@SND:0.1")
parser.add_argument("--threat-models", nargs="+")
parser.add_argument("--images", type=int, default=100)
parser.add_argument("--queries", type=int, default=1000)
parser.add_argument("--gradients", type=int, default=10)
arguments = parser.parse_args()
settings = {"eps": 8 / 255, "threat_models": arguments.threat_models, "max_queries": arguments.queries}
settings |= {"nb_gradients": arguments.gradients, "seed": 0, "verbose": False}

for name in arguments.models:
    folder, _, defence = name.partition("@")
    model = VisionClassifier.from_pretrained(folder, precision="float32")
    if defence:
        model = model.with_defences([make_defence(*part, model.input_shape[1]) for part in split_defences(defence)])
    x, y = (values[: arguments.images] for values in labelled_images(arguments.data, model, "test"))
    with counting_passes() as assessing:
        assessed = assess(model, x, y, **settings)
    with counting_passes() as auditing:
        audited = audit(model, x, y, **settings)
    figures = [
        f"{threat} {figure.robust_accuracy:.1%} / {audited[threat].worst_case.robust_accuracy:.1%}"
        for threat, figure in assessed.threat_models.items()
    ]
    cost = f"{assessing.count / len(x):,.0f} / {auditing.count / len(x):,.0f} passes an image"
    print_row(Path(name).name, f"clean {assessed.clean.value:.1%}", *figures, cost)
