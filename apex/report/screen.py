"""Where an evaluation's frames go: a video file, or a window."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Protocol

from apex.core.arrays import Array
from apex.core.files import Output, writing
from apex.core.lazy import import_extra
from apex.errors import UsageError

_SMALLEST_SIDE = 320
_COMMENT = "Made by apex eval"


class Screen(Protocol):
    def show(self, frame: Array) -> None: ...

    def close(self) -> None: ...


class Video:
    """An .mp4 or .gif file, which appears when this is closed."""

    def __init__(self, path: Path, fps: int, *, overwrite: bool = False) -> None:
        suffix = path.suffix.lower()
        if suffix not in (".mp4", ".gif"):
            raise UsageError(f"a video's name must end in .mp4 or .gif, unlike {path}")
        self._output = Output(path, _COMMENT.encode(), overwrite)
        self._output.check()
        import_extra("imageio_ffmpeg", "video")
        imageio = import_extra("imageio.v2", "video")
        options = {
            ".gif": {"duration": 1000 / fps, "loop": 0, "comment": _COMMENT},
            ".mp4": {"fps": fps, "macro_block_size": 2, "output_params": ["-metadata", f"comment={_COMMENT}"]},
        }
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent)
        self._encoded = Path(self._scratch.name, f"video{suffix}")
        self._writer = imageio.get_writer(self._encoded, mode="I", **options[suffix])
        self._has_frames = False

    def show(self, frame: Array) -> None:
        self._writer.append_data(_enlarged(frame))
        self._has_frames = True

    def close(self) -> None:
        with self._scratch:
            self._writer.close()
            if self._has_frames:
                with self._output.open() as file, self._encoded.open("rb") as encoded:
                    shutil.copyfileobj(encoded, file)


class Window:
    """Plays at the game's own speed. Closing it lets the evaluation finish at full speed."""

    def __init__(self, title: str, fps: int) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame = pygame = import_extra("pygame", "video")
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UsageError(f"cannot open a window ({error}): record with --video instead") from None
        if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
            raise UsageError("there is no display to show a window on: record with --video instead")
        pygame.display.set_caption(title)
        self._clock = pygame.time.Clock()
        self._fps = fps

    def show(self, frame: Array) -> None:
        pygame = self._pygame
        if not pygame.display.get_init() or pygame.event.get(pygame.QUIT):
            return self.close()
        image = pygame.surfarray.make_surface(_enlarged(frame).swapaxes(0, 1))
        (pygame.display.get_surface() or pygame.display.set_mode(image.get_size())).blit(image, (0, 0))
        pygame.display.flip()
        self._clock.tick(self._fps)
        return None

    def close(self) -> None:
        self._pygame.display.quit()


def _enlarged(frame: Array) -> Array:
    factor = -(-_SMALLEST_SIDE // min(frame.shape[:2]))
    return frame.repeat(factor, axis=0).repeat(factor, axis=1)
