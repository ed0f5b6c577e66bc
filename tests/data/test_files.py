import errno

import pytest

from art_vit.files import replacing


def test_a_failed_write_names_the_file_and_keeps_the_old_one(tmp_path):
    path = tmp_path / "index.html"
    path.write_text("old")
    with pytest.raises(OSError, match=r"No space left.*index\.html") as raised, replacing(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert raised.value.errno == errno.ENOSPC
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
