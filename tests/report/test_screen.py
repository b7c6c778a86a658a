import imageio.v2 as imageio
import numpy as np
import pytest

from apex.errors import UsageError
from apex.report.screen import Video


def film(path, frames, **options):
    video = Video(path, 30, **options)
    for shade in range(frames):
        video.show(np.full((320, 320, 3), 50 * shade, np.uint8))
    video.close()


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_a_video_replaces_an_earlier_one_but_no_other_file(tmp_path, suffix):
    path = tmp_path / f"game{suffix}"
    path.write_bytes(b"a holiday film")
    with pytest.raises(UsageError, match="--overwrite"):
        film(path, 2)
    assert path.read_bytes() == b"a holiday film"
    film(path, 2, overwrite=True)
    film(path, 3)
    film(path, 0)  # An evaluation that fails before its first frame.
    assert len(imageio.mimread(path)) == 3
    assert list(tmp_path.iterdir()) == [path]
