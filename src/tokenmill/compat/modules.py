"""Makes vLLM's module paths importable under `tokenmill`, with no file for each."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

# From vLLM's module to the one that has its names here. None is a package on the way to others.
MODULES = {
    "sampling_params": "params",
    "pooling_params": "params",
    "lora": None,
    "lora.request": "params",
    "inputs": "llm.prompts",
    "inputs.data": "llm.prompts",
    "entrypoints": None,
    "entrypoints.llm": "llm",
    "engine.arg_utils": "compat.engine_args",
    "engine.llm_engine": "llm",
    "engine.async_llm_engine": "llm",
    "v1": None,
    "v1.engine": None,
    "v1.engine.async_llm": "llm",
    "v1.engine.llm_engine": "llm",
    "distributed": "compat.utils",
    "utils": "compat.utils",
    "utils.argparse_utils": "compat.utils",
    "utils.print_utils": "compat.utils",
}


class AliasImporter:
    """A finder and loader for `sys.meta_path`. An alias holds the very objects of its original."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "tokenmill" or rest not in MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        if original := MODULES[module.__name__.removeprefix("tokenmill.")]:
            names = vars(importlib.import_module(f"tokenmill.{original}"))
            vars(module).update({name: one for name, one in names.items() if name[0] != "_"})
