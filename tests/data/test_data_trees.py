"""Which folders are splits and which are classes, and the labels that lie beside the images."""

import hashlib
import json
import os
import pickle
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from art_vit.data import DataError, DataWarning, open_dataset

pytestmark = pytest.mark.filterwarnings("error::art_vit.data.DataWarning")
PETS = {"class_names": ["dogs", "cats"]}


def expand(pattern):
    """The paths that a shell makes of `{a,b}/{c,d}`, for patterns that spaces separate."""
    for word in pattern.split():
        start, brace, rest = word.partition("{")
        options, _, end = rest.partition("}")
        yield from (p for option in options.split(",") for p in expand(start + option + end)) if brace else [word]


@pytest.fixture
def tree(tmp_path):
    """Writes images of different greys and text files, and reads back each image's path with its class."""

    def write(pattern, texts=None):
        paths = list(expand(pattern))
        for file in [*paths, *(texts or {})]:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        for level, file in enumerate(paths):
            Image.new("L", (2, 2), level).save(tmp_path / file)
        for file, text in (texts or {}).items():
            (tmp_path / file).write_text(text, encoding="utf-8")

        def read(**options):
            data = open_dataset(tmp_path, **options)
            levels = (data.load(range(len(data)), (1, 2, 2))[:, 0, 0, 0] * 255).round().astype(int)
            labels = [None] * len(data) if data.labels is None else data.labels.tolist()
            if data.class_names:
                labels = [data.class_names[label] for label in labels]
            return {paths[level]: label for level, label in zip(levels, labels, strict=True)}

        return read

    return write


def pets(pattern):
    return {path: "cats" if "cats" in path else "dogs" for path in expand(pattern)}


@pytest.mark.parametrize("model", [{}, {"nb_classes": 2}, PETS])
@pytest.mark.parametrize(
    "train, test, others",
    [
        ("training_set", "test_set", ""),
        ("Training", "Testing", "preview.png"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred/1.png"),
        ("dataset/training_set", "dataset/test_set", "dataset/single_prediction/cat_or_dog.png"),
        ("archive/PetsV2/trainset", "archive/PetsV2/TestImages", ""),
        ("pets_train_2020", "holdout", ""),
        ("train/images", "val/images", "figures/plot.png"),
    ],
)
def test_splits_are_not_classes(tree, train, test, others, model):
    train, test = (f"{split}/{{cats,dogs}}/{{1,2}}.png" for split in (train, test))
    read = tree(f"{train} {test} {others}")
    assert read(**model) == pets(test)
    assert read(split="train", **model) == pets(train)
    assert read(split="train", labels="folders", **model) == pets(train)


@pytest.mark.parametrize("model", [{}, {"nb_classes": 2}, PETS])
@pytest.mark.parametrize("test", ["test", "test1", "test/test", "test/unknown", "test_set/images"])
def test_an_unlabelled_test_folder_beside_a_labelled_one(tree, test, model):
    read = tree(f"train/{{cats,dogs}}/1.png {test}/1.png")
    assert read(**model) == {f"{test}/1.png": None}
    assert read(split="train", **model) == pets("train/{cats,dogs}/1.png")


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize(
    "pattern, model",
    [
        ("{cats,dogs}/images/1.png", {}),
        ("PetImages/{cats,dogs}/1.png", {}),
        ("cats/{siamese,tabby}/1.png dogs/{pug,collie}/1.png", {}),
        ("cats/{indoor,outdoor}/1.png dogs/1.png", PETS),
        ("{cats,dogs}/{indoor,outdoor}/1.png", PETS),
        ("{cats,dogs}/{indoor,outdoor,studio}/1.png", {"nb_classes": 2}),
        ("cats/{indoor,outdoor}/1.png", PETS),
        ("cats/images/1.png", {}),
    ],
)
def test_classes_may_hold_folders(tree, pattern, model, split):
    assert tree(pattern)(default_split=split, **model) == pets(pattern)


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize("names", ["bullet_train,test_tube", "bus,train", "invalid,valid", "cat,test_tube,train"])
def test_classes_may_sound_like_splits(tree, names, split):
    assert list(tree(f"{{{names}}}/1.png")(default_split=split).values()) == names.split(",")


def test_classes_may_hold_their_own_splits(tree):
    read = tree("{cats,dogs}/{train,test}/1.png")
    assert read() == pets("{cats,dogs}/test/1.png")
    assert read(split="train", **PETS) == pets("{cats,dogs}/train/1.png")


def test_a_tree_with_two_readings_is_refused_with_the_way_to_choose(tree):
    read = tree("{lernen,prüfen}/{cats,dogs}/1.png")
    for options in ({}, {"split": "train"}, {"nb_classes": 2}):
        with pytest.raises(DataError, match=r"lernen, prüfen may be classes.*'folders'.*set the split"):
            read(**options)
    with pytest.raises(DataError, match="one of: lernen, prüfen"):
        read(**PETS)
    assert read(split=unicodedata.normalize("NFD", "prüfen")) == pets("prüfen/{cats,dogs}/1.png")
    assert list(read(labels="folders").values()) == ["lernen", "lernen", "prüfen", "prüfen"]


def test_one_folder_called_train_is_a_split_only_if_the_user_says_so(tree):
    read = tree("{train,unseen}/{cats,dogs}/1.png")
    with pytest.raises(DataError, match="may be classes, or splits"):
        read(default_split="train")
    assert read(split="train") == pets("train/{cats,dogs}/1.png")
    assert read(split="train", **PETS) == pets("train/{cats,dogs}/1.png")


def test_one_deeper_folder_is_not_guessed_to_be_a_class(tree):
    read = tree("learn/{cats,dogs}/1.png check/1.png")
    with pytest.raises(DataError, match="check, learn may be classes"):
        read()
    assert set(read(labels="folders").values()) == {"check", "learn"}
    assert read(split="learn") == pets("learn/{cats,dogs}/1.png")
    with pytest.raises(DataError, match="one of: check, learn"):
        read(**PETS)


def test_class_indices_may_hold_the_same_folders(tree):
    assert list(tree("{0,7}/{day,night}/1.png")(nb_classes=10).values()) == [0, 0, 7, 7]


def test_an_unclear_table_beside_folders_is_not_passed_over(tree, tmp_path):
    read = tree("part1/{a,b}.png part2/c.png", {"meta.csv": "image_id,dx\na,y\nb,x\nc,x\n"})
    with pytest.raises(DataError, match=r"one of: 'dx'.*'folders'"):
        read()
    assert list(read(labels="dx").values()) == ["y", "x", "x"]
    (tmp_path / "part1").rename(tmp_path / "cats")
    with pytest.raises(DataError, match=r"one of: 'dx'.*'folders'"):
        read()
    assert list(read(labels="folders").values()) == ["cats", "cats", "part2"]


def test_tiny_imagenet(tree, tmp_path):
    texts = {
        "train/n01443537/n01443537_boxes.txt": "n01_0.JPEG\t0\t1\t2\t3\n",
        "val/val_annotations.txt": "val_0.JPEG\tn02123045\t0\t1\t2\t3\nval_1.JPEG\tn01443537\t0\t1\t2\t3\n",
        "wnids.txt": "n01443537\nn02123045\n",
    }
    pattern = "train/n01443537/images/n01_0.JPEG train/n02123045/images/n02_0.JPEG val/images/val_{0,1}.JPEG"
    tree(f"{pattern} test/images/test_0.JPEG", texts)
    names = ["n02123045", "n01443537"]
    train, val, test = (open_dataset(tmp_path, split=split, class_names=names) for split in ("train", "val", None))
    assert (train.names[0], train.labels.tolist()) == ("n01443537/images/n01_0.JPEG", [1, 0])
    assert (val.names, val.labels.tolist()) == (["val_0.JPEG", "val_1.JPEG"], [0, 1])
    assert (test.names, test.labels) == (["test_0.JPEG"], None)


def test_yolo_labels_are_read_and_several_classes_refused(tree):
    box = " 0.5 0.5 0.1 0.1\n"
    texts = {
        "labels/train/a.txt": f"1{box}1{box}",
        "labels/train/b.txt": f"0{box}",
        "labels/val/a.txt": f"2{box}0{box}",
    }
    read = tree("images/train/{a,b}.png images/val/a.png", texts)
    assert read(split="train") == {"images/train/a.png": 1, "images/train/b.png": 0}
    with pytest.raises(DataError, match=r"val.a\.txt: has several labels"):
        read()
    assert read(labels="none") == {"images/val/a.png": None}


@pytest.mark.parametrize(
    "file, text",
    [
        ("metadata.csv", "file_name,label\nimages/1.png,dogs\nimages/2.png,cats\n"),
        (
            "images/metadata.jsonl",
            '{"file_name": "1.png", "label": "dogs"}\n\n{"file_name": "2.png", "label": ["cats"]}',
        ),
        ("images/_classes.csv", "filename, Unlabeled, cats, dogs\n1.png, 0, 0, 1\n2.png, 0, 1, 0\n"),
        ("images/_annotations.csv", "filename,width,class\n1.png,2,dogs\n2.png,2,cats\n"),
        ("notes/truth.tsv", "id\ty_true\n1\tdogs\n2\tcats\n"),
        ("labels.csv", "id,label\n1,dogs\n2,cats\n"),
        ("list.txt", "images/1.png dogs\nimages/2.png cats\n"),
        ("answers.json", '{"1.png": "dogs", "2.png": "cats"}'),
        ("answers.json", '[{"picture": "1.png", "class": "dogs"}, {"picture": "2.png", "class": "cats"}]'),
    ],
)
@pytest.mark.parametrize("model", [{}, PETS])
def test_any_table_that_names_the_images_is_read(tree, file, text, model):
    read = tree("images/{1,2}.png", {file: text, "log.csv": "epoch,loss\n1,0.5\n2,0.4\n"})
    assert read(**model) == read(labels=file, **model) == {"images/1.png": "dogs", "images/2.png": "cats"}
    assert read(labels="none") == {"images/1.png": None, "images/2.png": None}


def test_a_parquet_table_beside_the_images(tree, tmp_path):
    read = tree("{a,b}.png")
    pq.write_table(pa.table({"file_name": ["b.png", "a.png"], "label": [3, 5]}), tmp_path / "metadata.parquet")
    assert read() == {"a.png": 5, "b.png": 3}


def test_an_unusual_column_is_refused_until_it_is_named(tree, tmp_path):
    read = tree("{a,b}.png", {"metadata.csv": "image_id,dx,sex\na,nv,f\nb,mel,m\n"})
    with pytest.raises(DataError, match=r"metadata\.csv.*one of: 'dx', 'sex'.*'none'"):
        read()
    assert read(labels="dx") == read(labels="metadata.csv:DX") == {"a.png": "nv", "b.png": "mel"}
    assert open_dataset(tmp_path / "metadata.csv", labels="sex").class_names == ["f", "m"]
    with pytest.raises(DataError, match="no labels called 'dy'"):
        read(labels="dy")


@pytest.mark.parametrize(
    "texts, message",
    [
        ({"_classes.csv": "filename,cats,dogs\na.png,1,0\nb.png,1,1\n"}, r"line 3, b\.png: has several labels"),
        ({"_classes.csv": "filename,cats,dogs\na.png,1,0\nb.png,0,0\n"}, "line 3: no class is marked"),
        ({"_classes.csv": "filename,cats,dogs,\na.png,1e+00,0,\nb.png,0,x,\nc.png,0,1,\n"}, "line 3: 'dogs' is 'x'"),
        ({"m.jsonl": '{"file": "a.png", "labels": [1]}\n{"file": "b.png", "labels": [1, 2]}'}, "line 2: has several"),
        ({"m.csv": "file,label\na.png,cats;dogs\nb.png,dogs\n"}, "line 2: has several labels"),
        ({"m.csv": 'file,label\na.png,"[1, 2]"\nb.png,[1]\n'}, "line 2: has several labels"),
        ({"m.csv": "file,label\na.png,1\nb.png,1 2\n"}, "line 3: has several labels"),
        ({"m.csv": "file,label\na.png,1\na.png,2\n"}, "Several labels for one image"),
        ({"m.csv": "file,label\na.png,1\n", "n.csv": "file,label\na.png,2\n"}, "one of: 'm.csv', 'n.csv'"),
        ({"m.csv": "picture,guess\na.png,1\nb.png,2\n"}, "one of: 'guess'"),
        ({"m.jsonl": '{"file": "a.png", "label": 1}\n{"file": "b.png", '}, "line 2: cannot be read"),
        ({"coco.json": '{"images": [{"file_name": "a.png"}, {"file_name": "b.png"}]}'}, "coco.json: is not a list"),
        ({"labels.txt": "1\n0\n"}, r"labels\.txt: may hold the labels"),
        ({"study.xlsx": ""}, r"study\.xlsx: may hold the labels"),
        ({"Annotations/a.xml": "", "Annotations/b.xml": ""}, r"a\.xml: may hold a label"),
    ],
)
def test_labels_that_cannot_be_read_are_not_dropped(tree, texts, message):
    read = tree("{a,b}.png", texts)
    with pytest.raises(DataError, match=message):
        read()
    assert read(labels="none") == {"a.png": None, "b.png": None}


def test_files_without_labels_leave_photographs_unlabelled(tree):
    texts = {
        "notes.txt": "Three photographs.\nThe first is\na.png and it shows\na cat.",
        "list.txt": "a.png\nb.png\nc.png\n",
        "ids.txt": "a\nb\nc\n",
        "sizes.csv": "file,width,height\na.png,2,2\n",
        "sample_submission.csv": "id,label\na,0\nb,0\nc,0\n",
    }
    assert set(tree("{a,b,c}.png", texts)().values()) == {None}


def test_a_table_of_one_split_does_not_label_the_namesakes_in_another(tree, tmp_path):
    read = tree("{train,test}_images/{1,2}.png", {"train.csv": "id,label\n1,7\n2,8\n"})
    assert read(split="train") == {"train_images/1.png": 7, "train_images/2.png": 8}
    assert set(read().values()) == {None}
    (tmp_path / "train.csv").rename(tmp_path / "answers.csv")
    with pytest.raises(DataError, match=r"'1' may be 'test_images/1\.png' or 'train_images/1\.png'"):
        read()


@pytest.mark.parametrize(
    "texts",
    [
        {"metadata.csv": "file,label\ntrain/a.png,1\ntest/b.png,2\n"},
        {"labels.csv": "file,label\ntrain/a.png,1\ntest/b.png,2\n"},
        {"metadata.csv": "file,label,split\na.png,1,train\nb.png,2,test\n"},
        {"train/metadata.csv": "file,label\na.png,1\n", "test/metadata.csv": "file,label\nb.png,2\n"},
        {"meta/all.csv": "file,label\n../train/a.png,1\n../test/b.png,2\n"},
        {"Train.csv": "ClassId,Path\n1,train/a.png\n", "Test.csv": "ClassId,Path\n2,test/b.png\n"},
    ],
)
def test_tables_follow_the_split(tree, texts):
    read = tree("train/a.png test/b.png", texts)
    assert (read(split="train"), read()) == ({"train/a.png": 1}, {"test/b.png": 2})


@pytest.mark.parametrize("table", ["labels.csv", "metadata.csv"])
@pytest.mark.parametrize(
    ("train", "test"), [("seg_train", "seg_test"), ("images/train", "images/val"), ("TrainSet/x", "TestSet/x")]
)
def test_every_table_follows_the_splits_that_folders_have(tree, table, train, test):
    read = tree(f"{train}/a.png {test}/b.png", {table: f"file,label\n{train}/a.png,1\n{test}/b.png,2\n"})
    assert (read(split="train"), read()) == ({f"{train}/a.png": 1}, {f"{test}/b.png": 2})


def test_a_table_follows_the_splits_inside_classes(tree):
    rows = [f"{path},{path.partition('/')[0]}" for path in expand("{cats,dogs}/{train,test}/a.png")]
    read = tree("{cats,dogs}/{train,test}/a.png", {"labels.csv": "\n".join(["file,label", *rows])})
    assert read() == {"cats/test/a.png": "cats", "dogs/test/a.png": "dogs"}


def test_tables_split_one_folder_of_images(tree):
    read = tree("images/{a,b}.png", {"train.csv": "file,label\na.png,1\n", "test.csv": "file,label\nb.png,2\n"})
    assert (read(split="train"), read()) == ({"images/a.png": 1}, {"images/b.png": 2})


def test_images_that_a_table_omits_are_left_out_only_on_request(tree):
    read = tree("{a,b}.png", {"metadata.csv": "file,label\nb.png,2\n"})
    with pytest.raises(DataError, match=r"1 of the 2 images.*'metadata\.csv'"):
        read()
    with pytest.warns(DataWarning, match="1 of the 2 images"):
        assert read(labels="metadata.csv") == {"b.png": 2}


def test_a_split_that_the_data_lacks_is_refused(tree, tmp_path):
    read = tree("{cats,dogs}/1.png")
    np.savez(tmp_path / "all.npz", x=np.zeros((2, 4, 4), np.uint8))
    (tmp_path / "all.csv").write_text("file,label\ncats/1.png,cats\n")
    for source in ".", "all.npz", "all.csv", "cats/1.png":
        with pytest.raises(DataError, match="has no splits"):
            open_dataset(tmp_path / source, split="train")
    assert read(default_split="train") == pets("{cats,dogs}/1.png")
    assert len(open_dataset((tmp_path / "all.npz").rename(tmp_path / "test.npz"), split="test")) == 2


def test_a_column_of_splits_divides_class_folders(tree):
    rows = "".join(
        f"{pet}/{n}.png,{pet},{split}\n" for pet in ("cats", "dogs") for n, split in enumerate(["train", "test"])
    )
    read = tree("{cats,dogs}/{0,1}.png", {"metadata.csv": f"file,label,split\n{rows}"})
    assert (read(split="train"), read()) == (pets("{cats,dogs}/0.png"), pets("{cats,dogs}/1.png"))


@pytest.mark.parametrize("table", ["labels.csv", "metadata.csv"])
def test_a_column_of_splits_holds_where_the_labels_are_ignored(tree, table):
    read = tree("{a,b}.png", {table: "file,label,split\na.png,0,train\na.png,1,train\nb.png,1,test\n"})
    assert read(labels="none") == {"b.png": None}
    assert read(labels="none", default_split="train") == read(labels="none", split="train") == {"a.png": None}


@pytest.mark.parametrize(
    ("rows", "left"),
    [
        ("a.png,0,train\nb.png,1,test\ngone.png,1,test", "b"),
        ("a.png,0,\nb.png,1,test", "ab"),
        ("a.png,0,Test.\nb.png,1,test", "ab"),
        ("a.png,0,train\nb.png,1,train", "ab"),
        ("a.png,0,0\nb.png,1,1", "ab"),
    ],
)
def test_a_faulty_table_does_not_stop_those_who_ignore_it(tree, rows, left):
    read = tree("{a,b}.png", {"labels.csv": f"file,label,split\n{rows}\n"})
    assert list(read(labels="none")) == [f"{name}.png" for name in left]


def test_ignored_labels_do_not_join_the_test_split_to_one_of_an_unknown_name(tree):
    read = tree("{a,b}.png", {"labels.csv": "file,label,split\na.png,0,trn\nb.png,1,test\n"})
    with pytest.raises(DataError, match="one of: test, trn"):
        read(labels="none", default_split="train")


@pytest.mark.parametrize("names", ["reds greens blues", "reds green blues", "one two three"])
def test_the_models_names_are_not_dropped_for_the_sorted_order(tree, names):
    with pytest.raises(DataError, match="--classes"):
        tree("{red,green,blue}/1.png")(class_names=names.split())


@pytest.mark.parametrize("names", ["blues greens reds", "LABEL_0 LABEL_1 LABEL_2", "blue lime red"])
def test_the_sorted_order_holds_where_the_models_names_confirm_it_or_say_nothing(tree, tmp_path, names):
    tree("{red,green,blue}/1.png")
    assert open_dataset(tmp_path, class_names=names.split()).labels.tolist() == [0, 1, 2]


def test_placeholders_that_count_from_1_are_not_given_the_models_names(tree):
    with pytest.raises(DataError, match="do not confirm the order"):
        tree("{class_1,class_2}/a.png")(**PETS)


def test_a_first_synonym_wins_over_another_class_in_other_case(tree):
    names = ["cardigan", "Cardigan, Cardigan Welsh corgi"]
    assert tree("Cardigan/1.png")(class_names=names) == {"Cardigan/1.png": names[1]}


def test_a_table_that_contradicts_the_folders_is_refused(tree):
    read = tree("part1/{a,b}.png part2/c.png", {"metadata.csv": "file,label\na.png,y\nb.png,x\nc.png,x\n"})
    with pytest.raises(DataError, match=r"line 2.*'metadata\.csv' or to 'folders'"):
        read()
    assert list(read(labels="metadata.csv").values()) == ["y", "x", "x"]
    assert list(read(labels="folders").values()) == ["part1", "part1", "part2"]


def test_masks_are_not_a_class(tree):
    with pytest.raises(DataError, match="images and their masks"):
        tree("{images,labels}/1.png")()


@pytest.mark.parametrize(
    "texts",
    [
        {},
        {"index.csv": "file,label\ndogs/1.png,Dogs\ncats/1.png,Cats\n"},
        {"index.csv": "file,label\ndogs/1.png,2\ncats/1.png,1\n"},
        {"cats/1.txt": "a cat on a mat"},
    ],
)
def test_class_folders_keep_their_released_fingerprint(tree, tmp_path, texts):
    tree("{cats,dogs}/1.png", texts)
    contents = [(tmp_path / name / "1.png").read_bytes() for name in ("cats", "dogs")]
    stored = b"".join(len(each).to_bytes(8, "little") + each for each in contents) + bytes(8) + b"\1" + bytes(7)
    data = open_dataset(tmp_path)
    assert data.fingerprint() == hashlib.sha256(stored).hexdigest()
    assert data.digests() == [hashlib.sha256(each).hexdigest() for each in contents]


@pytest.mark.parametrize("marks", [["run.json"], [".run.lock"], ["config.json", "model.safetensors"]])
@pytest.mark.parametrize("out", ["runs/first", "test", "cats/out"])
def test_outputs_inside_the_data_are_not_data(tree, tmp_path, marks, out):
    read = tree(f"{{cats,dogs}}/1.png {out}/report/figure.png", {f"{out}/{mark}": "" for mark in marks})
    pq.write_table(pa.table({"image": [b"a"]}), tmp_path / out / "shard.parquet")
    assert read() == pets("{cats,dogs}/1.png")


@pytest.mark.parametrize("on_disk", ["NFC", "NFD"])
@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_accents_give_the_same_indices_in_either_form(tree, tmp_path, on_disk, typed):
    read = tree(unicodedata.normalize(on_disk, "{éléphant,fox}/é.png"))
    assert open_dataset(tmp_path).class_names == ["fox", "éléphant"]
    assert sorted(read().values()) == ["fox", "éléphant"]
    names = [unicodedata.normalize(typed, name) for name in ("éléphant", "Éléphant", "fox")]
    data = open_dataset(tmp_path, class_names=names)
    assert {name[0] == "f": label for name, label in zip(data.names, data.labels, strict=True)} == {False: 0, True: 2}
    table = "file,label\néléphant/é.png,éléphant\nfox/é.png,fox\n"
    (tmp_path / "labels.csv").write_text(unicodedata.normalize(typed, table), encoding="utf-8")
    assert open_dataset(tmp_path).labels.tolist() == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_latin_1_name_works_and_can_be_written(tree, tmp_path):
    cafe = os.fsdecode(b"caf\xe9")
    read = tree(f"{cafe}/{cafe}.png dogs/1.png")
    assert list(read()) == [f"{cafe}/{cafe}.png", "dogs/1.png"]
    data = open_dataset(tmp_path)
    assert json.dumps([data.names, data.class_names], ensure_ascii=False).encode()
    (tmp_path / "labels.csv").write_text("file,label\ncafé/café.png,1\n", encoding="utf-8")
    with pytest.raises(DataError, match=r"not in UTF-8.*rename") as raised:
        read()
    assert str(raised.value).encode()


def test_an_overwritten_image_is_noticed_and_a_touched_one_is_not(tree, tmp_path):
    tree("{a,b}.bmp")
    data = open_dataset(tmp_path)
    data.fingerprint()
    data = pickle.loads(pickle.dumps(data))
    Image.new("L", (2, 2), 200).save(tmp_path / "a.bmp")
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    assert round(data.load([1], (1, 2, 2)).max() * 255) == 1
    with pytest.raises(DataError, match=r"a\.bmp: was changed"):
        data.load([0], (1, 2, 2))
    (tmp_path / "b.bmp").unlink()
    with pytest.raises(DataError, match=r"b\.bmp"):
        data.load([1], (1, 2, 2))
