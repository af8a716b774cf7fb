"""The list of a sentence-transformers model's modules, each of which may have a folder."""

import re
from typing import Any, NamedTuple

from tokenmill.errors import SetupError

MODULES, POOLING = "modules.json", "1_Pooling/config.json"


class Module(NamedTuple):
    kind: str  # Its class, such as Dense.
    path: str

    def file(self, name: str) -> str:
        """One in its folder, which must be directly inside the model's."""
        if not re.fullmatch(r"[\w-]+", self.path):
            raise SetupError(
                f"in {MODULES}, the path of a {self.kind} module is {self.path[:100]!r}; "
                "make it the name of a folder beside that file"
            )
        return f"{self.path}/{name}"


def read_modules(listed: Any) -> list[Module]:
    """From what modules.json holds, if there is one."""
    entries = [] if listed is None else listed if isinstance(listed, list) else [listed]
    each = (one if isinstance(one, dict) else {"type": one} for one in entries)
    return [Module(str(one.get("type")).rpartition(".")[2], str(one.get("path"))) for one in each]
