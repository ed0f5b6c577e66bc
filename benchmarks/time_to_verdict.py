"""The README's first command: the passes and the time that it has taken when each figure has got further.

A pass is one image through the model, and a gradient costs two more.
"""

import argparse
import time

from common import SMALL_VIT, counting_passes, hardware, print_row

from art_vit import VisionClassifier, assess
from art_vit.data import open_dataset
from art_vit.data.streams import ImageStream

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--model", default=SMALL_VIT)
parser.add_argument("--images", type=int, default=200)
parser.add_argument("--max-minutes", type=float, default=30)
parser.add_argument("--max-calls", type=int)
arguments = parser.parse_args()

model = VisionClassifier.from_pretrained(arguments.model)
data = open_dataset(arguments.data, class_names=model.class_names, nb_classes=model.nb_classes)
limits = {"max_images": arguments.images, "max_minutes": arguments.max_minutes, "max_calls": arguments.max_calls}
print(hardware(model.device), model.precision)
began = time.process_time()


def show(result):
    figures = [f"{name} {each.share.value:.1%} of {each.share.count}" for name, each in result.figures.items()]
    print_row(
        f"{passes.count:,} passes", f"{result.seconds:.0f} s", f"{time.process_time() - began:.0f} CPU s", *figures
    )


with counting_passes() as passes:
    show(assess(model, ImageStream(data, model), data.labels, eps=8 / 255, on_stage=show, **limits))
