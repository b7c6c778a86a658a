"""Where an evaluation's frames go: a video file, or a window."""

import os
from pathlib import Path
from typing import Protocol

from apex.envs.registry import import_extra
from apex.errors import UsageError
from apex.replay.fields import Array

_SMALLEST_SIDE = 320


class Screen(Protocol):
    def show(self, frame: Array) -> None: ...

    def close(self) -> None: ...


class Video:
    def __init__(self, path: Path, fps: int) -> None:
        if path.suffix.lower() not in (".mp4", ".gif"):
            raise UsageError(f"a video's name must end in .mp4 or .gif, unlike {path}")
        import_extra("imageio_ffmpeg", "video")
        path.parent.mkdir(parents=True, exist_ok=True)
        options = (
            {"duration": 1000 / fps, "loop": 0}
            if path.suffix.lower() == ".gif"
            else {"fps": fps, "macro_block_size": 2}
        )
        self._writer = import_extra("imageio.v2", "video").get_writer(path, mode="I", **options)

    def show(self, frame: Array) -> None:
        self._writer.append_data(_enlarged(frame))

    def close(self) -> None:
        self._writer.close()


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
