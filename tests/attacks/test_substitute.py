import tracemalloc

import numpy as np
from art.estimators.classification import BlackBoxClassifier
from tiny import all_right, digit_model, digits, images, tiny_cnn, trained, wrap

from art_vit import Ensemble, evaluate
from art_vit.attacks import SubstituteAttack, white_box


def test_learns_the_target_from_counted_hard_labels():
    asked, substitute = [], wrap(digit_model("mlp", 5), (1, 8, 8), 10)
    target = BlackBoxClassifier(
        lambda x: asked.append(len(x)) or np.eye(10)[trained("mlp").predict(x).argmax(1)],
        (1, 8, 8),
        10,
        clip_values=(0, 1),
    )
    x, y = all_right([trained("mlp")], 60)
    before = substitute.predict(x)
    attack = SubstituteAttack(target, substitute, digits()[0], share=0.25, eps=0.2, nb_rounds=2, seed=0, verbose=False)
    # Not inside `evaluate`, whose own calls check that a black box stays the same.
    attack.generate(x, y)
    assert attack.total_queries == sum(asked) == 350 * 4
    attack.generate(x)
    assert attack.total_queries == sum(asked) == 350 * 4 + 60
    adaptive = evaluate(trained("mlp"), attack, x, y)
    untrained = evaluate(trained("mlp"), white_box("MIM", substitute, 0.2, verbose=False), x, y)
    assert adaptive.robust_accuracy < 0.3 and untrained.robust_accuracy > 0.7
    np.testing.assert_array_equal(substitute.predict(x), before)


def test_rejections_are_paid_for_and_not_learned():
    strict, x = Ensemble([trained("mlp"), trained("vit")], "consensus"), digits()[2]
    attack = SubstituteAttack(
        strict, wrap(digit_model("mlp"), (1, 8, 8), 10), x, nb_rounds=1, nb_epochs=1, verbose=False
    )
    attack.train()
    assert attack.total_queries == len(x) + (strict.predict_labels(x) >= 0).sum() < 2 * len(x)


def test_memory_does_not_grow_with_the_augmented_set():
    x, peaks = images(32, (3, 64, 64)), []
    for nb_rounds in (1, 1, 4):
        attack = SubstituteAttack(
            wrap(tiny_cnn(), x.shape[1:]), wrap(tiny_cnn(1)), x, nb_rounds=nb_rounds, nb_epochs=1, verbose=False
        )
        tracemalloc.start()
        attack.train()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert attack.total_queries == 512 and peaks[2] < 1.5 * peaks[1] < 16 * x.nbytes
