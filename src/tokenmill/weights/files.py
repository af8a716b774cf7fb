"""A model's small text files."""

import json
from pathlib import Path
from typing import Any

from tokenmill.errors import SetupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; check the path") from error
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
