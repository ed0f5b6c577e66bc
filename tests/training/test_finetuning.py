import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from tiny import digit_model, digits, trained, wrap

from art_vit import finetune
from art_vit.defences import PatchPermutation, SmallNoise
from art_vit.evaluation.strength import clean_accuracy

X, Y, TEST_X, TEST_Y = digits()


def test_wins_back_more_than_the_same_steps_without_the_defence():
    accuracies = []
    for during in (None, PatchPermutation(0.4)):
        model = copy.deepcopy(trained("vit"))
        finetune(model.with_defences(during), X, Y, nb_epochs=6, learning_rate=4e-3, verbose=False)
        accuracies.append(clean_accuracy(model.with_defences(PatchPermutation(0.4)), TEST_X, TEST_Y).value)
    assert accuracies[1] > accuracies[0] + 0.05


class Interrupted:
    def __init__(self, loads):
        self.loads = loads

    def __len__(self):
        return 128

    def __getitem__(self, indices):
        self.loads -= 1
        if self.loads < 0:
            raise KeyboardInterrupt
        return X[indices]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_resumes_to_the_same_weights_which_load_into_the_plain_model(precision, tmp_path):
    def run(x, **files):
        classifier = wrap(
            digit_model("vit"), (1, 8, 8), 10, defences=[PatchPermutation(0.2), SmallNoise(0.1)], precision=precision
        )
        return classifier, finetune(
            classifier, x, Y[:128], nb_epochs=3, learning_rate=3e-3, augment=True, verbose=False, **files
        )

    unbroken, losses = run(X[:128])
    with pytest.raises(KeyboardInterrupt):
        run(Interrupted(4), checkpoint=tmp_path / "state.pt")
    assert run(Interrupted(5), checkpoint=tmp_path / "state.pt", save_to=tmp_path / "model.safetensors")[1] == losses
    plain = digit_model("vit")
    assert not torch.equal(plain.head.weight, unbroken.model.head.weight)
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert all(torch.equal(value, unbroken.model.state_dict()[key]) for key, value in plain.state_dict().items())


def test_a_foreign_checkpoint_is_refused_and_kept(tmp_path):
    classifier, path = wrap(digit_model("cnn"), (1, 8, 8), 10), tmp_path / "state.pt"
    finetune(classifier, X[:65], Y[:65], checkpoint=path, verbose=False)
    with pytest.raises(ValueError, match="other values of defences, data"):
        finetune(classifier.with_defences(SmallNoise()), X[:65], np.roll(Y[:65], 1), checkpoint=path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        finetune(classifier, X[:65], Y[:65], checkpoint=path)
    assert path.stat().st_size == 100
