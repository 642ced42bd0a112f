"""What an evaluation can write besides its scores: a video, and a data set."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from parl_algos._checks import require
from parl_algos.data import Experience, save_dataset
from parl_algos.data._nest import map_nest
from parl_algos.errors import InputError
from parl_algos.files._atomic import StrPath, atomic_path

# Viewers slow down GIFs whose frames last under 20 ms. The writer holds all frames in memory.
_GIF_FPS, _GIF_FRAMES = 50, 2000


def check_output(name: str, path: StrPath, suffixes: tuple[str, ...]) -> Path:
    """Refuse, before any work is done, a file name of the wrong kind or that is a folder."""
    path = Path(path)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(
            f"{name} must be a file whose name ends in {' or '.join(suffixes)}, got {path}"
        )
    return path


class Video(contextlib.ExitStack):
    """Films the first episode of the first copy. The file appears when the block succeeds."""

    def __init__(self, path: StrPath) -> None:
        super().__init__()
        self._path, self._done = check_output("video", path, (".gif", ".mp4")), False
        is_gif = self._path.suffix.lower() == ".gif"
        self._ffmpeg = None if is_gif else require("imageio_ffmpeg", "video", "Writing an MP4")
        self._add: Any = None

    def watch(self, env: Any, step: Experience, counted: np.ndarray) -> None:
        """Add the frame that followed ``step``."""
        if self._done:
            return
        # After an episode's last step the environment already shows the next one.
        self._done = bool(step.last[0])
        if self._done and self._add:
            return
        frame = np.ascontiguousarray(env.render()[0])
        if self._add is None:
            writer = self._mp4 if self._ffmpeg else self._gif
            scratch = self.enter_context(atomic_path(self._path))
            self._add = self.enter_context(writer(scratch, frame.shape, env.metadata["render_fps"]))
        self._add(frame)

    @contextlib.contextmanager
    def _mp4(self, path: Path, shape: tuple[int, ...], fps: float) -> Iterator[Any]:
        ffmpeg: Any = self._ffmpeg
        frames = ffmpeg.write_frames(
            str(path), (shape[1], shape[0]), fps=fps, macro_block_size=2, ffmpeg_log_level="error"
        )
        with contextlib.closing(frames):
            next(frames)
            yield frames.send

    @contextlib.contextmanager
    def _gif(self, path: Path, shape: tuple[int, ...], fps: float) -> Iterator[Any]:
        images: list[Image.Image] = []
        seen, stride = 0, int(np.ceil(fps / _GIF_FPS))

        def add(frame: np.ndarray) -> None:
            nonlocal seen, stride
            if seen % stride == 0:
                images.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
            seen += 1
            if len(images) > _GIF_FRAMES:
                del images[1::2]
                stride *= 2

        yield add
        images[0].save(
            path, save_all=True, append_images=images[1:], duration=1000 * stride / fps, loop=0
        )


class Recorder:
    """Keeps the episodes that count, and writes them as a data set when the block succeeds."""

    def __init__(self, path: StrPath) -> None:
        self._path = check_output("record", path, (".npz",))
        self._steps: list[Experience] = []
        self._counted: list[np.ndarray] = []

    def watch(self, env: Any, step: Experience, counted: np.ndarray) -> None:
        """Keep ``step``, of which the rows in ``counted`` will be written."""
        self._steps.append(step)
        self._counted.append(counted)

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            counted = np.stack(self._counted, axis=1)
            rows = map_nest(lambda *parts: np.stack(parts, axis=1)[counted], *self._steps)
            rows.last[np.cumsum(counted.sum(1))[counted.any(1)] - 1] = (
                True  # Episodes that were cut.
            )
            save_dataset(self._path, rows)
