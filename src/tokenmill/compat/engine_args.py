"""`EngineArgs`, and the flags that it adds to a script's own parser."""

import argparse
import os
from typing import Any, Self

from tokenmill.compat.argument_table import NO_EFFECT_SWITCHES
from tokenmill.compat.arguments import NAMES, is_vllms, read_options, read_value
from tokenmill.options import SPECS, Options


class EngineArgs(Options):
    """The arguments of `LLM`, checked, as a dataclass that can be edited."""

    __setattr__ = object.__setattr__

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        vars(self).update(vars(read_options(model, arguments)))

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each argument, whose default is None. Help shows only our own."""
        group = parser.add_argument_group("the engine")
        group.add_argument("--model", help="A Hugging Face id, a folder or a GGUF file.")
        for name in *SPECS, *(name for name in NAMES if "*" not in name):
            spec, how = SPECS.get(name), dict[str, Any]()
            if name in NO_EFFECT_SWITCHES or isinstance(getattr(Options, name, None), bool):
                how = {"action": argparse.BooleanOptionalAction}
            elif name.startswith("allowed_media_"):
                how = {"nargs": "+"}
            elif not spec:
                how = {"type": read_value, "nargs": "?", "const": True}
            elif spec.bounds:
                how = {"type": read_value}
            help = spec.help if spec else argparse.SUPPRESS
            group.add_argument(f"--{name.replace('_', '-')}", help=help, **how)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Leaves out the script's own flags."""
        given = {name: one for name, one in vars(args).items() if name in SPECS or is_vllms(name)}
        return cls(args.model, **given)


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that scripts use beside `AsyncLLM`."""
