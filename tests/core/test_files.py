import os

import numpy as np
import pytest

from apex.core.files import Output
from apex.errors import UsageError


def write(path, content=b"OURS", **options):
    with Output(path, b"OURS", **options).open() as file:
        file.write(content)


@pytest.mark.parametrize("earlier", [b"", b"OURS" + bytes(200_000), bytes(200_000) + b"OURS"], ids=len)
def test_an_output_replaces_an_earlier_one_or_an_empty_file(tmp_path, earlier):
    write(path := tmp_path / "new folder" / "out", earlier)
    write(path, b"OURS again")
    assert path.read_bytes() == b"OURS again"


def test_another_file_is_replaced_only_if_asked(tmp_path):
    (path := tmp_path / "thesis.pdf").write_bytes(b"three years")
    with pytest.raises(UsageError, match="--overwrite"):
        write(path)
    assert path.read_bytes() == b"three years"
    write(path, overwrite=True)
    assert path.read_bytes() == b"OURS"


def test_a_file_that_appears_during_the_writing_is_kept(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(UsageError, match="exists"), Output(path, b"OURS").open():
        path.write_bytes(b"theirs")
    assert path.read_bytes() == b"theirs"
    assert list(tmp_path.iterdir()) == [path]


def test_a_recording_or_a_special_file_is_never_replaced(tmp_path):
    np.savez(tmp_path / "human.npz", obs=np.zeros((50_000, 4)), terminated=np.zeros(50_000, bool))
    with pytest.raises(UsageError, match="is a recording"):
        write(tmp_path / "human.npz", overwrite=True)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        write(tmp_path / "pipe", overwrite=True)
