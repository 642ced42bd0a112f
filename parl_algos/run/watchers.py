"""What an evaluation can write besides its scores: a video, and a data set."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
from gymnasium.vector import VectorEnv
from PIL import Image

from parl_algos._base.checks import require
from parl_algos._base.files import StrPath, atomic_path, check_output
from parl_algos._base.nest import map_nest, take_rows
from parl_algos.data import Experience, save_dataset
from parl_algos.data.teams import PRESENT
from parl_algos.env.vector import local_copies
from parl_algos.errors import InputError

_GIF_FPS, _GIF_FRAMES, _GIF_SIDE, _GIF_COLORS, _PALETTE_FRAMES = 30, 2000, 320, 128, 32
_DEFAULT_FPS = 30
_Writer = Iterator[Callable[[np.ndarray], object]]


class Video(contextlib.ExitStack):
    """Films the first episode of the first copy. The file appears when the block succeeds."""

    def __init__(self, path: StrPath) -> None:
        super().__init__()
        self._path = check_output("video", path, (".gif", ".mp4"))
        self._done = False
        self._writer = _gif if self._path.suffix.lower() == ".gif" else _mp4
        if self._writer is _mp4:
            _ffmpeg()
        self._add: Callable[[np.ndarray], object] | None = None

    def watch(self, env: VectorEnv, step: Experience, counted: np.ndarray) -> None:
        """Add the frame that followed ``step``."""
        if self._done:
            return
        # After an episode's last step the environment already shows the next one.
        self._done = bool(step.last[0])
        if self._done and self._add:
            return
        self.add_frame(env, _first_frame(env))

    def add_frame(self, env: VectorEnv, frame: np.ndarray) -> None:
        """Add a frame ``[height, width, 3]``, to be shown at the rate that ``env`` asks for."""
        frame = np.asarray(frame, np.uint8)
        if self._add is None:
            fps = env.metadata.get("render_fps") or _DEFAULT_FPS
            scratch = self.enter_context(atomic_path(self._path))
            self._add = self.enter_context(self._writer(scratch, frame.shape[1::-1], fps))
        self._add(frame)

    def end_round(self, env: VectorEnv) -> None:
        """Film no more: all copies are about to start anew."""
        self._done = True


def _first_frame(env: VectorEnv) -> np.ndarray:
    # Drawing the other copies too would take many times as long.
    copies = local_copies(env)
    frames = [copies[0].render()] if copies else env.render()
    frame = np.asarray(frames[0] if frames is not None else None)
    if frame.shape[2:] != (3,):
        raise InputError("video needs an environment that renders; give make_env render=True")
    return np.asarray(frame, np.uint8)


def _ffmpeg() -> ModuleType:
    return require("imageio_ffmpeg", "video", "Writing an MP4")


@contextlib.contextmanager
def _mp4(path: Path, size: tuple[int, ...], fps: float) -> _Writer:
    width, height = size
    padding = (0, height % 2), (0, width % 2), (0, 0)  # H.264 needs even sides.
    # An absolute path, or ffmpeg would take a colon in it for a protocol.
    frames = _ffmpeg().write_frames(
        str(path.absolute()),
        (width + width % 2, height + height % 2),
        fps=fps,
        macro_block_size=2,
        ffmpeg_log_level="error",
    )
    with contextlib.closing(frames):
        next(frames)
        yield lambda frame: frames.send(np.pad(frame, padding, "edge").tobytes())
    try:  # The writer does not say whether ffmpeg succeeded.
        with contextlib.closing(_ffmpeg().read_frames(str(path.absolute()))) as written:
            next(written)
    except OSError as error:
        raise InputError("ffmpeg could not finish the video; is the disk full?") from error


@contextlib.contextmanager
def _gif(path: Path, size: tuple[int, ...], fps: float) -> _Writer:
    """Write a small GIF that plays in real time, by shrinking frames and skipping some."""
    shrink = math.ceil(max(size) / _GIF_SIDE)
    stride = math.ceil(fps / _GIF_FPS)
    seen = 0
    width, height = (math.ceil(side / shrink) for side in size)
    packed: list[bytes] = []

    def add(frame: np.ndarray) -> None:
        nonlocal seen, stride
        if seen % stride == 0:
            packed.append(zlib.compress(Image.fromarray(frame).reduce(shrink).tobytes(), 1))
        seen += 1
        if len(packed) > _GIF_FRAMES:
            del packed[1::2]
            stride *= 2

    def stacked(frames: list[bytes]) -> Image.Image:
        pixels = b"".join(map(zlib.decompress, frames))
        return Image.frombytes("RGB", (width, height * len(frames)), pixels)

    yield add
    # With one palette and no dither, a frame stores only the pixels that changed.
    sample = stacked(packed[:: math.ceil(len(packed) / _PALETTE_FRAMES)] + packed[-1:])
    palette = sample.quantize(_GIF_COLORS, Image.Quantize.MAXCOVERAGE)
    first, *rest = (
        stacked([f]).quantize(palette=palette, dither=Image.Dither.NONE) for f in packed
    )
    # A GIF counts hundredths of a second, so each frame makes up for the rounding before it.
    ends = np.rint(np.arange(len(packed) + 1) * 100 * stride / fps).astype(int)
    durations = (10 * np.diff(ends)).tolist()
    first.save(
        path,
        save_all=True,
        append_images=rest,
        duration=durations if rest else durations[0],
        loop=0,
        optimize=True,
    )


class Recorder:
    """Keeps the episodes that count, and writes them as a data set when the block succeeds."""

    def __init__(self, path: StrPath) -> None:
        self._path = check_output("record", path, (".npz",))
        self._steps: list[Experience] = []
        self._copies: list[np.ndarray] = []
        self._earlier_copies = 0

    def watch(self, env: VectorEnv, step: Experience, counted: np.ndarray) -> None:
        """Keep the rows of ``step`` that are ``counted``."""
        extras = {name: column for name, column in dict(step.extras).items() if name != PRESENT}
        self._steps.append(take_rows(step._replace(extras=extras or ()), counted))
        self._copies.append(self._earlier_copies + np.flatnonzero(counted))

    def end_round(self, env: VectorEnv) -> None:
        """Take any further rows for those of other copies, since all start anew."""
        self._earlier_copies += env.num_envs

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        copies = np.concatenate(self._copies)
        order = np.argsort(copies, kind="stable")
        rows = map_nest(lambda *parts: np.concatenate(parts)[order], *self._steps)
        # A copy's last row ends an episode, even one that was cut for being too long.
        rows.last[np.diff(copies[order], append=-1) != 0] = True
        save_dataset(self._path, rows)
