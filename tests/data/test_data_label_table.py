import pytest
from PIL import Image

from art_vit.data import DataError, open_dataset


@pytest.fixture
def read(tmp_path):
    (tmp_path / "sub").mkdir()
    for file in ("é.png", "sub/b.png", "c.png"):
        Image.new("L", (2, 2)).save(tmp_path / file)

    def read_table(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return open_dataset(tmp_path, **options)

    return read_table


@pytest.mark.parametrize(
    "text",
    [
        "file,label\né.png,281\nsub/b.png,1\n",
        "\ufeffFile Name;Class\r\né.png;281,0\r\nsub\\b.png;1,00\r\n;\r\n",
        'sep=;\n"label";"file"\n"281";"é.png"\n"1";"./sub/b.png"',
        "My photos,,\n\n,file,label\n0, é.png , 281.0\n\n# checked\n,file,label\n1,sub/b.png,1\n",
        "file\tlabel\re\u0301.png\t2.81E+02\rsub/b.png\t1.000000000000000000e+00\r",
        'file,note,label\né.png,"two,\nlines",281\nsub/b.png,,1,,\n',
        "é.png,281\nsub/b.png,1\n",
        "c and two others\nfile,label\né.png,281\nsub/b.png,1\n",
        "picture,kind\né,281\nb.png,1\n",
        "file,label\né.png,n02123045\nsub/b.png,n01443537\n",
        "file,label,split\né.png,281,test\nc.png,5,train\nsub/b.png,1,Test\n",
    ],
)
def test_every_spelling_gives_the_same_table(read, text):
    dataset = read(text)
    assert (dataset.names, dataset.labels.tolist()) == (["é.png", "sub/b.png"], [281, 1])


def test_class_names_and_the_path_of_the_table(read, tmp_path):
    names = ["dog", "tench, Tinca tinca", "cat"]
    dataset = read('file,label\nc.png,Cat\né.png,"tench, Tinca tinca"\n', class_names=names)
    assert dataset.labels.tolist() == [2, 1]
    assert open_dataset(tmp_path / "labels.csv", class_names=names).fingerprint() == dataset.fingerprint()


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "header 'file,label'"),
        ("file,author\nc.png,Ann\n", "header 'file,label'"),
        ("c.png,1,Ann\né.png,2\n", "header 'file,label'"),
        ("file,label\n", "lists no images"),
        ("file,label,label\nc.png,1,2\n", "line 1: two columns"),
        ("file,label\nc.png,\n", "line 2: the label is missing"),
        ("file,label\n\nd.png,1\n", "line 3: there is no file 'd.png'"),
        ("file,label\nc.png,1\nc.png,2\n", "line 3: 'c.png' is already on line 2"),
        ("file,label\nc.png,1\né.png,n/a\n", "line 3: 'n/a' is not a class index"),
        ("file,label\nc.png,1.000\n", "line 2: the label 1.000 is not"),
        ("file,label\nc.png,1.23E+03\n", "line 2: the label 1.23E.03 is not"),
        ("file,label\nc.png,-1\n", "line 2: the label -1 is not"),
        ("file,label\nc.png,cat\né.png,Cat\n", "line 2: 'cat' is also spelt 'Cat'"),
        ("file,label\nc.png,tench, Tinca\n", "line 2: has 3 cells for 2 columns"),
        ('file,label,note\nc.png,1,"oops\né.png,2,fine\n', "line 2.*Close each double quote"),
    ],
)
def test_faults_are_named_with_their_line(read, text, message):
    with pytest.raises(DataError, match=rf"labels\.csv.*{message}"):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_get_the_cure(read, encoding):
    with pytest.raises(DataError, match="CSV UTF-8"):
        read("file,label\né.png,1\n", encoding)
