"""The clean accuracy that a strong defence costs, and how much of it fine-tuning wins back."""

import argparse

import numpy as np
from common import hardware, labelled_images, print_row

from art_vit import VisionClassifier, finetune
from art_vit.evaluation import paired_p_value
from art_vit.evaluation.intervals import share
from art_vit.opening.defence_names import make_defence, split_defences
from art_vit.randomness import seeded

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("data", help="images with a training and a test split")
parser.add_argument("--defence", default="PAttnPert:0.5")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=1e-3)
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model)
train, (x, y) = (labelled_images(arguments.data, model, split) for split in ("train", "test"))
defences = [make_defence(*part, min(model.input_shape[1:])) for part in split_defences(arguments.defence)]


def right(classifier: VisionClassifier) -> np.ndarray:
    with seeded(0, "accuracy"):
        return np.mean([classifier.predict(x).argmax(1) == y for _ in range(3)], axis=0)


print(f"{arguments.defence}, {arguments.epochs} epochs, {len(x)} test images, {hardware(model.device)}")
print_row("Weights", "Accuracy, defence off", "Accuracy, defence on")
defended = {}
for name, during_training in {"Original": None, "Tuned, defence off": [], "Tuned, defence on": defences}.items():
    model = VisionClassifier.from_pretrained(arguments.model, defences=during_training)
    if during_training is not None:
        finetune(model, *train, nb_epochs=arguments.epochs, learning_rate=arguments.learning_rate, verbose=False)
    defended[name] = right(model.with_defences(defences))
    print_row(name, share(right(model.with_defences(None))), share(defended[name]))
p = paired_p_value(defended["Tuned, defence on"], defended["Tuned, defence off"])
print(f"Tuned with the defence on against off, paired: p = {p:.2g}")
