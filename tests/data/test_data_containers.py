"""Sources that hold many images in one file: Parquet, npz and torchvision's CIFAR."""

import hashlib
import io
import json
import pickle
import tarfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from art_vit.data import DataError, open_dataset

SHAPE = (3, 6, 8)
PIXELS = np.random.default_rng(0).integers(0, 256, (7, 6, 8, 3), dtype=np.uint8)
EXPECTED = PIXELS.transpose(0, 3, 1, 2) / 255
LABELS = np.array([2, 0, 1, 1, 0, 2, 2])
ORDER = [6, 0, 3, 3, 5, 1]


def assert_holds_the_images(dataset):
    assert dataset.labels.tolist() == LABELS.tolist()
    assert len(set(dataset.names)) == len(dataset) == 7
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        np.testing.assert_allclose(copy.load(np.array(ORDER), SHAPE), EXPECTED[ORDER], atol=1e-6)


def encode(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "BMP")
    return buffer.getvalue()


def write_parquet(path, pixels=PIXELS, labels=LABELS, names=None, row_group_size=2):
    table = pa.table({"img": [{"bytes": encode(image), "path": None} for image in pixels], "label": labels})
    if names:
        note = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(note)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=row_group_size)
    return path


@pytest.mark.parametrize("pattern", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_parquet_shards_of_a_split_are_joined(tmp_path, pattern):
    root = tmp_path / "shards"
    write_parquet(root / pattern.format("test", 0), PIXELS[:3], LABELS[:3])
    write_parquet(root / pattern.format("test", 1), PIXELS[3:], LABELS[3:])
    write_parquet(root / pattern.format("train", 0), PIXELS[:2], LABELS[:2])
    assert_holds_the_images(open_dataset(root))
    assert open_dataset(root).fingerprint() == open_dataset(write_parquet(tmp_path / "all.parquet")).fingerprint()
    assert len(open_dataset(root, split="train")) == 2
    with pytest.raises(DataError, match="one of: test, train"):
        open_dataset(root, split="validation")


def test_parquet_class_names_map_to_the_models(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", names=["cat", "dog", "eel"])
    assert open_dataset(path).class_names == ["cat", "dog", "eel"]
    assert open_dataset(path, class_names=["eel", "dog", "cat"]).labels.tolist() == (2 - LABELS).tolist()
    with pytest.raises(DataError, match="3 classes where the model has 1000"):
        open_dataset(path, nb_classes=1000)


def test_withheld_parquet_labels_are_no_labels(tmp_path):
    assert open_dataset(write_parquet(tmp_path / "a.parquet", labels=[-1] * 7)).labels is None


@pytest.mark.parametrize(
    "columns, message",
    [
        ({"text": ["a"], "label": [0]}, "which of the columns"),
        ({"image": [encode(PIXELS[0]), b"junk"], "label": [0, 1]}, "row 1: is empty, damaged"),
        ({"image": [encode(PIXELS[0]), None], "label": [0, 1]}, "row 1: holds no image bytes"),
        ({"image": [b"a", b"b"], "label": [0, None]}, "row 1: the label is None"),
        ({"image": [b"a", b"b"], "label": [0, 3]}, "row 1: the label 3 is not"),
    ],
)
def test_bad_parquet_is_explained(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=rf"a\.parquet.*{message}"):
        open_dataset(tmp_path, nb_classes=3).load([0, 1], SHAPE)


@pytest.mark.parametrize("name", ["a.parquet", "a.npz"])
def test_a_file_of_another_kind_is_named(tmp_path, name):
    (tmp_path / name).write_text("a pointer to a file that was never fetched")
    with pytest.raises(DataError, match=f"{name}: cannot be read"):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"images": EXPECTED - 3e-8, "labels": np.eye(3)[LABELS]},
        {"X_test": EXPECTED.astype(">f4"), "y_test": LABELS[:, None], "X_train": PIXELS[:1], "y_train": LABELS[:1]},
        {"val_images": np.asfortranarray(PIXELS), "val_labels": LABELS.astype(float)},
        {"arr_0": PIXELS.astype(np.int64), "arr_1": np.array(["a", "b", "c"])[LABELS]},
    ],
)
def test_npz_layouts_give_the_same_images(tmp_path, save, arrays):
    save(tmp_path / "a.npz", **arrays)
    assert_holds_the_images(open_dataset(tmp_path / "a.npz"))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]])
def test_float_images_are_resized_like_their_8_bit_twins(tmp_path, pixels, channels):
    np.savez(tmp_path / "a.npz", x_train=pixels, x_test=pixels / 255)
    coarse, fine = (
        open_dataset(tmp_path / "a.npz", split=split).load(ORDER, (channels, 4, 4), interpolation="bilinear")
        for split in ("train", "test")
    )
    np.testing.assert_allclose(fine, coarse, atol=1.5 / 255)


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": EXPECTED * 4 - 2}, r"x\[0\]: has values from -.*Undo any normalisation"),
        ({"x": PIXELS.astype(float)}, r"must lie in 0\.\.1"),
        ({"x": EXPECTED * np.nan}, "nan"),
        ({"x": PIXELS.reshape(7, -1)}, "Reshape"),
        ({"x": PIXELS[0]}, "one colour image"),
        ({"x": PIXELS.astype(object)}, "type object"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "not of Python objects"),
        ({"x": PIXELS, "y": LABELS[:3]}, "for 7 images"),
        ({"x": PIXELS, "y": LABELS + 0.5}, r"y\[0\]: the label 2.5"),
        ({"x": PIXELS, "y": np.ones((7, 3))}, "not one-hot"),
        ({"pictures": PIXELS}, "Call the images 'x'"),
    ],
)
def test_bad_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=rf"a\.npz.*{message}"):
        open_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.parquet"])
def test_pixels_stay_out_of_memory_and_pickles(tmp_path, name):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (1500, 64, 64, 3), dtype=np.uint8), np.arange(1500) % 3
    if name == "a.npz":
        np.savez(tmp_path / name, x=pixels, y=labels)
    else:
        write_parquet(tmp_path / name, pixels, labels, row_group_size=1500)
    tracemalloc.start()
    dataset = open_dataset(tmp_path / name)
    image = dataset.load([1499], (3, 64, 64))[0]
    dataset.fingerprint()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(image, pixels[1499].transpose(2, 0, 1) / 255, atol=1e-6)
    assert peak < pixels.nbytes / 3
    assert len(pickle.dumps(dataset)) < 15_000


@pytest.mark.parametrize("name, label_key", [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_torchvision_fetches_and_reads_cifar(tmp_path, monkeypatch, name, label_key):
    from torchvision import datasets

    loader = getattr(datasets, name.upper())
    rows = np.random.default_rng(0).integers(0, 256, (5, 3072), dtype=np.uint8)
    files = {
        "train": pickle.dumps({"data": rows[:3], label_key: [0, 1, 0]}),
        "test": pickle.dumps({"data": rows[3:], label_key: [1, 0]}),
        "meta": pickle.dumps({loader.meta["key"]: ["cat", "dog"]}),
    }
    archive = tmp_path / "mirror.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for file, content in files.items():
            (tmp_path / file).write_bytes(content)
            tar.add(tmp_path / file, f"{loader.base_folder}/{file}")
    md5 = {file: hashlib.md5(content).hexdigest() for file, content in files.items()}

    def serve_archive(request):
        response = io.BytesIO(archive.read_bytes())
        response.url, response.length = request.full_url, archive.stat().st_size
        return response

    monkeypatch.setattr("urllib.request.urlopen", serve_archive)
    monkeypatch.setattr(loader, "url", archive.as_uri())
    monkeypatch.setattr(loader, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    monkeypatch.setattr(loader, "train_list", [["train", md5["train"]]])
    monkeypatch.setattr(loader, "test_list", [["test", md5["test"]]])
    monkeypatch.setattr(loader, "meta", {**loader.meta, "filename": "meta", "md5": md5["meta"]})

    dataset = open_dataset(f"{name}:{tmp_path / 'root'}")
    archive.unlink()
    assert (dataset.labels.tolist(), dataset.class_names) == ([1, 0], ["cat", "dog"])
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 2000
    images = pickle.loads(pickled).load([0, 1], (3, 32, 32))
    np.testing.assert_allclose(images, rows[3:].reshape(2, 3, 32, 32) / 255, atol=1e-6)
    assert len(open_dataset(f"{name}:{tmp_path / 'root'}", split="train")) == 3
    with pytest.raises(DataError, match="Without a network"):
        open_dataset(f"{name}:{tmp_path / 'empty'}")


def write_container(folder, suffix, **columns):
    path = folder / f"a.{suffix}"
    if suffix == "npz":
        np.savez(path, x=PIXELS, **columns)
    else:
        columns = {name: values.tolist() for name, values in columns.items()}
        pq.write_table(pa.table({"image": [encode(image) for image in PIXELS], **columns}), path)
    return path


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
@pytest.mark.parametrize("name", ["y_true", "class_id", "groundTruth"])
@pytest.mark.parametrize("labels", [LABELS, np.eye(3, dtype=int)[LABELS], LABELS[:, None]])
def test_labels_under_other_usual_names_are_read(tmp_path, suffix, name, labels):
    assert_holds_the_images(open_dataset(write_container(tmp_path, suffix, y_pred=LABELS * 0, **{name: labels})))


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_labels_under_an_unusual_name_are_refused_until_named(tmp_path, suffix):
    path = write_container(tmp_path, suffix, id=np.arange(7), species=LABELS, age=LABELS + 1)
    with pytest.raises(DataError, match=r"one of: 'species', 'age'.*'none'"):
        open_dataset(path)
    assert_holds_the_images(open_dataset(path, labels="species"))
    assert open_dataset(path, labels="none").labels is None
    with pytest.raises(DataError, match="no labels called 'kind'"):
        open_dataset(path, labels="kind")
    assert open_dataset(write_container(tmp_path, suffix, id=np.arange(7))).labels is None


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_several_labels_are_refused_by_name(tmp_path, suffix):
    with pytest.raises(DataError, match="several labels for one image"):
        open_dataset(write_container(tmp_path, suffix, labels=np.tile([1, 0, 1], (7, 1))))


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_digests_and_an_overwritten_file(tmp_path, suffix):
    data = open_dataset(write_container(tmp_path, suffix, label=LABELS))
    stored = [image.tobytes() if suffix == "npz" else encode(image) for image in PIXELS]
    assert data.digests() == [hashlib.sha256(each).hexdigest() for each in stored]
    write_container(tmp_path, suffix, other=LABELS, more=LABELS)
    with pytest.raises(DataError, match=rf"a\.{suffix}: was changed"):
        data.load([0], SHAPE)


def test_a_parquet_split_is_chosen_by_its_own_name(tmp_path):
    write_parquet(tmp_path / "seen/0.parquet", PIXELS[:2], LABELS[:2])
    write_parquet(tmp_path / "unseen/0.parquet")
    assert_holds_the_images(open_dataset(tmp_path, split="unseen"))


def test_parquet_splits_that_share_a_word_are_not_joined(tmp_path):
    write_parquet(tmp_path / "test-00000-of-00001.parquet")
    write_parquet(tmp_path / "test_ood-00000-of-00001.parquet", PIXELS[:2], LABELS[:2])
    assert_holds_the_images(open_dataset(tmp_path))
    assert_holds_the_images(open_dataset(tmp_path, split="test"))
    assert len(open_dataset(tmp_path, split="test_ood")) == 2
    (tmp_path / "test-00000-of-00001.parquet").rename(tmp_path / "test_seen-00000-of-00001.parquet")
    with pytest.raises(DataError, match="one of: test_ood, test_seen"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("own", "other"), [("test", "test_ood"), ("test-0000", "test_ood-0000"), ("test-0-of-1", "test_dev-0-of-1")]
)
def test_the_test_split_is_read_alone_however_its_files_are_numbered(tmp_path, own, other):
    write_parquet(tmp_path / f"{own}.parquet")
    write_parquet(tmp_path / f"{other}.parquet", PIXELS[:2], LABELS[:2])
    assert_holds_the_images(open_dataset(tmp_path))
    assert len(open_dataset(tmp_path, split=other.partition("-")[0])) == 2


def test_parquet_files_that_number_their_classes_differently_are_not_joined(tmp_path):
    write_parquet(tmp_path / "a.parquet", names=["cat", "dog", "eel"])
    write_parquet(tmp_path / "b.parquet", names=["eel", "dog", "cat"])
    with pytest.raises(DataError, match=r"b\.parquet: has other classes than a\.parquet"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, labels="none")) == 14
