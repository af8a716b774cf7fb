"""Prints pip's pins for the lowest versions that pyproject.toml allows: its own, or an extra's."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extra = sys.argv[1:] and project["optional-dependencies"][sys.argv[1]]
for requirement in extra or project["dependencies"]:
    assert ">=" in requirement, f"{requirement} has no lowest version"
    print(requirement.replace(">=", "==", 1))
