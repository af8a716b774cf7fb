"""Made-up videos and recordings."""

import base64
import io
from fractions import Fraction

import av
import numpy as np


class _Pipe(io.RawIOBase):
    """A file that cannot seek, so that its header never gets a duration, as in a browser."""

    data = b""

    def writable(self):
        return True

    def write(self, data):
        self.data += bytes(data)
        return len(data)

    def getvalue(self):
        return self.data


def clip(frames, rate=4, format="mp4", codec="libx264", times=None, rotation=0, live=False):
    """Of PIL images. `times` are in milliseconds."""
    with av.open(file := _Pipe() if live else io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate)
        stream.width, stream.height = frames[0].size
        stream.codec_context.time_base = Fraction(1, 1000 if times else rate)
        stream.set_display_rotation(rotation)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def tone(seconds, rate):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)).astype("f4")


def recording(samples, rate, format="wav", codec="pcm_s16le", live=False):
    """In stereo, with half as much again on the left and half on the right."""
    with av.open(file := _Pipe() if live else io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([samples * 1.5, samples / 2]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def video_part(data):
    """Its type has a comma, as that of a browser's recording does."""
    url = f"data:video/webm;codecs=vp8,opus;base64,{base64.b64encode(data).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}
