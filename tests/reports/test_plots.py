import io

import numpy as np
import pytest
from tiny import images, tiny_vit, wrap

from art_vit.attacks import white_box
from art_vit.defences import SmallNoise
from art_vit.evaluation import Transfer, trade_off
from art_vit.reports import plot_trade_off, plot_transfer


def test_the_heat_map_groups_families_and_marks_white_box_cells():
    fooled = np.arange(10) < np.arange(1, 10).reshape(3, 3, 1, 1)
    names, families = ["a", r"$\bad$", "c"], ["ViT", "ResNet", "ViT"]
    figure = plot_transfer(
        Transfer(names, families, ["PGD"], np.ones((3, 10)), np.ones((3, 3, 10), bool), fooled, ["a"])
    )
    figure.savefig(io.BytesIO(), format="svg")
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "c", r"$\bad$"]
    assert [text.get_text() for text in axes.texts][:6] == ["10%", "30%", "20%", "70%", "(90%)", "80%"]


def test_a_trade_off_curve_has_the_measured_points():
    vit, x = wrap(tiny_vit()), images()
    y = vit.predict(x).argmax(1)
    curve = trade_off(vit, SmallNoise, lambda e: white_box("FGSM", e, 0.002), x, y, strengths=[0.1, 1.0], draws=2)
    figure = plot_trade_off({"_mine": curve})
    points = [point for line in figure.axes[0].lines for point in line.get_xydata().tolist()]
    assert points == [[setting.clean_accuracy.value, setting.result.robust_accuracy] for setting in curve]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["no defence", "_mine"]
    with pytest.raises(ValueError, match="no result for 'robust'"):
        plot_trade_off(curve, measure="robust")
