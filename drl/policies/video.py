"""Frames streamed to an MP4 or a GIF, through ffmpeg."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import imageio_ffmpeg
import numpy as np

from drl.core.errors import UserError
from drl.core.records import Array
from drl.storage.files import replacing

_FORMATS = {
    # Players expect even sides, and colour at half the resolution.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -vcodec libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -f mp4",
    # One palette for the whole video would have to wait for its last frame. Browsers play no GIF above 50 a second.
    ".gif": "-vf fps=min(source_fps\\,50),split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1:dither=none -f gif",
}


@contextmanager
def video_file(path: Path, frames_per_second: float) -> Iterator[Callable[[Array], None]]:
    """Gives the function that adds an RGB frame. The file appears only when it is whole."""
    if (options := _FORMATS.get(path.suffix.lower())) is None:
        raise UserError(f"A video's name must end in .mp4 or .gif, and {path.name} does not.")
    encoders: list[subprocess.Popen[bytes]] = []
    shapes = set()

    def add(frame: Array) -> None:
        shapes.add(frame.shape)
        if len(shapes) > 1 or frame.shape[2:] != (3,):
            raise UserError(f"A video needs RGB frames of one size, and these have the shapes {sorted(shapes)}.")
        if not encoders:
            source = f"-f rawvideo -pix_fmt rgb24 -s {frame.shape[1]}x{frame.shape[0]} -r {frames_per_second} -i -"
            line = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error", *source.split(), *options.split()]
            # In a session of its own, so that Ctrl-C stops us first and not it. "file:" keeps a name from being a URL.
            encoder = subprocess.Popen(
                [*line, f"file:{partial}"], stdin=subprocess.PIPE, stderr=errors, start_new_session=True
            )
            encoders.append(running.enter_context(encoder))
        assert encoders[0].stdin is not None
        encoders[0].stdin.write(np.ascontiguousarray(frame, np.uint8).data)

    with replacing(path) as [partial], TemporaryFile() as errors:
        try:
            with ExitStack() as running:
                yield add
        except BrokenPipeError:
            if not (encoders and encoders[0].returncode):
                raise
        if encoders and encoders[0].returncode:
            errors.seek(0)
            raise UserError(f"ffmpeg could not write {path}: {errors.read(500).decode(errors='replace').strip()}")
