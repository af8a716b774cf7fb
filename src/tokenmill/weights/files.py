"""A model's small text files, and the errors for files that cannot be used."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.errors import SetupError

_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def reading(path: Path, remedy: str = "check the path") -> Iterator[None]:
    """Turns a failure to read `path` into a `SetupError`."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; {remedy}") from error


def list_files(folder: Path) -> list[str]:
    with reading(folder):
        return sorted(file.name for file in folder.iterdir() if file.is_file())


def damaged(file: Path, how: str) -> SetupError:
    return SetupError(
        f"{file} is cut off or damaged ({how}); get it again, "
        "with `hf download MODEL --force-download` if it is from Hugging Face"
    )


def check_not_pointer(file: Path) -> None:
    """Refuses what `git clone` leaves in place of a large file when Git LFS is not installed."""
    with contextlib.suppress(OSError), file.open("rb") as stream:  # Its reader will say why.
        if stream.read(len(_POINTER)) == _POINTER:
            raise SetupError(f"{file} is only a Git LFS pointer; run `git lfs pull` in its folder")


def read_text(path: Path) -> str:
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def parse_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path} is not valid JSON ({error}); mend or download it") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    if not isinstance(content := parse_json(path), dict):
        raise SetupError(f"{path} must hold a JSON object; mend or download it")
    return content
