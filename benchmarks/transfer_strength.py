"""The share of images on which MIM, BSR and MEF, made on one model, fool others. Each takes 10 steps."""

import argparse

from common import SMALL_CNN, SMALL_VIT, first_correct, hardware, print_row

from art_vit import VisionClassifier
from art_vit.attacks import BSR, MEF, white_box
from art_vit.evaluation import judge, paired_p_value
from art_vit.evaluation.intervals import share

STEPS = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="labelled images")
parser.add_argument("--source", default=SMALL_CNN)
parser.add_argument("--targets", nargs="+", default=[SMALL_VIT])
parser.add_argument("--images", type=int, default=32)
parser.add_argument("--eps", type=float, default=16, help="in grey levels")
parser.add_argument("--bsr-copies", type=int, default=20)
parser.add_argument("--mef-copies", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=4)
arguments = parser.parse_args()

source, *targets = (VisionClassifier.from_pretrained(name) for name in (arguments.source, *arguments.targets))
x, y = first_correct(arguments.data, [*targets, source], arguments.images)
eps, common = arguments.eps / 255, {"max_iter": STEPS, "batch_size": arguments.batch_size, "verbose": False}
attacks = {
    "MIM": white_box("MIM", source, eps, **common),
    f"BSR, {arguments.bsr_copies} copies": BSR(source, eps, nb_copies=arguments.bsr_copies, seed=0, **common),
    f"MEF, {arguments.mef_copies} copies": MEF(source, eps, nb_copies=arguments.mef_copies, seed=0, **common),
}
print(f"{len(x)} images, from {arguments.source}, ε = {arguments.eps:g}/255, {hardware(source.device)}")
print_row("Attack", "Target", "Fooled", "p, paired with MIM")
fooled = {}
for name, attack in attacks.items():
    x_adv = attack.generate(x, y)
    for title, target in zip(arguments.targets, targets, strict=True):
        fooled[name, title] = 1 - judge(target, x, x_adv, y, eps=eps, draws=1, batch_size=arguments.batch_size).held
        p_value = paired_p_value(fooled[name, title], fooled["MIM", title])
        print_row(name, title, share(fooled[name, title]), f"{p_value:.2g}")
