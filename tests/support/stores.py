"""What the tests of the store share: its files, and a small disk to put them on."""

import contextlib
import sqlite3
import subprocess
from pathlib import Path

import openai
import pytest

from support import COMMAND, started


def connect(url, key="a"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def said(text):
    return [{"role": "user", "content": text}]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def opened(folder):
    return contextlib.closing(sqlite3.connect(folder / "state.sqlite", isolation_level=None))


class Disk:
    """A file system of 4 MB, which only its own servers see. A test reaches it as `files`."""

    def __init__(self, folder, holder):
        self._folder, self.files = folder, Path(f"/proc/{holder.pid}/root{folder}")
        self._enter = "nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials"

    def serving(self, model, *flags):
        flags = "--port=0", "--threads=1", f"--state-dir={self._folder}", *flags
        return started([*self._enter, *COMMAND, "serve", str(model), *flags])

    def fill(self):
        with pytest.raises(OSError, match="No space"), (self.files / "filler").open("ab") as file:
            file.write(bytes(5 << 20))

    def free(self):
        (self.files / "filler").unlink()

    def make_read_only(self):
        subprocess.run([*self._enter, "mount", "-o", "remount,bind,ro", self._folder], check=True)


@contextlib.contextmanager
def small_disk(folder):
    script = f"unshare -rm sh -c 'mount -t tmpfs -o size=4m disk {folder} && echo && exec cat'"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(f"exec {script}", shell=True, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot mount a file system in a namespace")
        yield Disk(folder, holder)
