import pickle
import shutil

import pytest
from PIL import Image

from art_vit.data import DataError, open_dataset


def write_images(root, *files):
    """Image i is a flat grey of level 10 i."""
    for index, file in enumerate(files):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 10 * index).save(root / file)
    return root


def levels(dataset):
    return [round(float(level) * 255) for level in dataset.load(range(len(dataset)), (1, 4, 4))[:, 0, 0, 0]]


@pytest.mark.parametrize(
    "folders, model, labels",
    [
        (["n01443537", "n02123045", "n15075141"], {}, [1, 281, 999]),
        (["n01443537", "n02123045"], {"nb_classes": 1000}, [1, 281]),
        (["n01443537", "n02123045"], {"nb_classes": 2}, [0, 1]),
        (["10", "2"], {"nb_classes": 11}, [10, 2]),
        (["10", "2"], {"class_names": ["1", "10", "2"]}, [1, 2]),
        (["Tabby_Cat", "dog"], {"class_names": ["dog", "bird", "tabby, tabby cat"]}, [2, 0]),
        (["cat", "dog"], {}, [0, 1]),
        (["cat", "dog"], {"class_names": ["LABEL_0", "LABEL_1"]}, [0, 1]),
        (["bus", "train"], {"nb_classes": 2}, [0, 1]),
    ],
)
def test_class_folders_map_to_the_models_indices(tmp_path, folders, model, labels):
    dataset = open_dataset(write_images(tmp_path, *(f"{folder}/a.png" for folder in folders)), **model)
    assert dataset.labels.tolist() == labels
    assert dataset.labels.dtype == "int64"
    assert levels(dataset) == [10 * index for index in range(len(folders))]


def test_class_names_are_indexed_by_label(tmp_path):
    dataset = open_dataset(write_images(tmp_path, "n01443537/a.png"))
    assert dataset.class_names[dataset.labels[0]].startswith("goldfish")


@pytest.mark.parametrize(
    "folders, model, message",
    [
        (["cat", "dog"], {"nb_classes": 1000}, "2 classes where the model has 1000"),
        (["cat", "dgo"], {"class_names": ["dog", "cat"]}, "did you mean 'dog'.*do not confirm the order"),
        (["crane"], {"class_names": ["crane", "cat", "crane"]}, r"classes \[0, 2\]"),
        (["1", "2"], {"nb_classes": 2}, "subtract 1"),
        (["0", "1", "misc"], {}, "'misc' is not a class index"),
        (["n01443537", "n99999999"], {"nb_classes": 1000}, "n99999999.*none of ImageNet's 1,000"),
        (["cat", "."], {}, "loose images"),
    ],
)
def test_labels_are_not_guessed(tmp_path, folders, model, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_images(tmp_path, *(f"{folder}/a.png" for folder in folders)), **model)


def test_strays_are_skipped(tmp_path):
    write_images(tmp_path, "cat/a.JPEG", "dog/more/b.png", ".ipynb_checkpoints/c.png", "__MACOSX/cat/d.png")
    for stray in (".DS_Store", "cat/._a.jpg", "dog/Thumbs.db", "README.txt"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    dataset = open_dataset(tmp_path)
    assert (dataset.names, dataset.class_names) == (["cat/a.JPEG", "dog/more/b.png"], ["cat", "dog"])


def test_split_folders_are_not_classes(tmp_path):
    write_images(tmp_path, "train/cat/a.png", "train/dog/b.png", "val/cat/c.png", "val/dog/d.png")
    assert levels(open_dataset(tmp_path)) == [20, 30]
    assert levels(open_dataset(tmp_path, split="train")) == [0, 10]
    with pytest.raises(DataError, match="one of: train, val"):
        open_dataset(tmp_path, split="test")


def test_unlabelled_photographs(tmp_path):
    dataset = open_dataset(write_images(tmp_path, "b.png", "a.png"), nb_classes=10)
    assert (dataset.labels, dataset.names, levels(dataset)) == (None, ["a.png", "b.png"], [10, 0])
    assert levels(open_dataset(tmp_path / "a.png")) == [10]
    assert dataset.load([], (3, 4, 6)).shape == (0, 3, 4, 6)


def test_a_pickle_works_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, "photos/a.png", "photos/b.png"))
    pickled = pickle.dumps(open_dataset("photos"))
    monkeypatch.chdir(tmp_path.parent)
    assert levels(pickle.loads(pickled)) == [0, 10]


def test_the_fingerprint_follows_content_and_labels_only(tmp_path):
    root = write_images(tmp_path / "here", "0/a.png", "1/b.png")
    original = open_dataset(root).fingerprint()
    assert open_dataset(shutil.copytree(root, tmp_path / "there")).fingerprint() == original
    assert open_dataset(root, class_names=["1", "0"]).fingerprint() != original
    write_images(root, "1/b.png")
    assert open_dataset(root).fingerprint() != original


@pytest.mark.parametrize(
    "file, source, message",
    [
        ("a.txt", "absent", "no such file"),
        ("a.txt", ".", "no images"),
        ("a.txt", "a.txt", "not read"),
        ("labels.xlsx", ".", "Save it as CSV"),
    ],
)
def test_unusable_sources_are_explained(tmp_path, file, source, message):
    (tmp_path / file).touch()
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path / source)
