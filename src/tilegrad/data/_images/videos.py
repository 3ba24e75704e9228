"""Reads and writes the frames of video files, through PyAV."""

import contextlib
import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from tilegrad._errors import InputError, extra

SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"}
_USUAL_RATE = Fraction(25)


class VideoFrame(NamedTuple):
    """An upright frame, and its time in seconds from the first."""

    picture: Image.Image
    time: float


class Video(NamedTuple):
    """`rate` is the mean number of frames a second."""

    frames: Iterator[VideoFrame]
    rate: Fraction


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _frames(decoded: Iterator[Any], rate: Fraction) -> Iterator[VideoFrame]:
    start = None
    for number, frame in enumerate(decoded):
        time = float(number / rate) if frame.time is None else frame.time
        start = time if start is None else start
        yield VideoFrame(frame.to_image().rotate(frame.rotation, expand=True), time - start)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Video]:
    av = extra("av", "video", f"reading {path}")
    if not path.is_file():
        raise InputError(f"{path} does not exist; check the path")
    try:  # Given no name, FFmpeg cannot take it for a URL.
        with (
            path.open("rb") as file,
            av.open(file, container_options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.video:
                raise InputError(f"{path} holds no pictures; give a video")
            rate = container.streams.video[0].average_rate or _USUAL_RATE
            yield Video(_frames(container.decode(video=0), rate), rate)
    except av.FFmpegError as error:
        raise InputError(
            f"cannot read {path} as a video ({error.strerror}); fetch it again, or save it as MP4"
        ) from error


class VideoWriter:
    """Encodes pictures as H.264 in an MP4 file, at the size of the first."""

    def __init__(self, rate: Fraction) -> None:
        self._av, self._file = extra("av", "video", "writing a video"), io.BytesIO()
        self._container = self._av.open(self._file, "w", format="mp4")
        self._stream = self._container.add_stream("h264", rate.limit_denominator(1001))
        self._is_empty = True

    def add(self, picture: Image.Image) -> None:
        if self._is_empty:  # The usual pixel format needs even sides.
            self._stream.width, self._stream.height = (side + side % 2 for side in picture.size)
            self._is_empty = False
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_image(picture)))

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()
