"""The commands over downloaded models: pull, list, rm and ps."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.options import Options, format_size

if TYPE_CHECKING:
    from tokenmill.weights.downloads import Download

Names = Annotated[list[str], Argument(metavar="MODEL...", show_default=False)]
AsJson = Annotated[bool, Option("--json", help="Print JSON, not a table.")]


@flags.takes(engine=flags.engine_flags("revision", "download_dir", "device", "memory"))
def pull(models: Names, *, engine: flags.Values) -> None:
    """Download each MODEL, a Hugging Face id or ID:Q4_K_M, so that it starts with no network."""
    from tokenmill.startup import downloads

    for model in models:
        name, size = downloads.pull(Options(model, **engine))
        print(f"{name} is downloaded ({format_size(size)} of weights)")


@flags.takes(engine=flags.engine_flags("download_dir"))
def list_models(*, engine: flags.Values, as_json: AsJson = False) -> None:
    """List the downloaded models, the newest first."""
    from tokenmill.weights.downloads import find_downloads

    options = Options("", **engine)
    rows = [_described(one, options) for one in find_downloads(options.download_dir)]
    if as_json:
        return print(json.dumps(rows, indent=2))
    _show(
        ["NAME", "TASK", "SIZE", "PACKED", "DOWNLOADED"],
        [
            [
                row["name"],
                row["task"] or "cannot run",
                format_size(row["size"]),
                format_size(row["packed_size"]) if row["packed_size"] else "",
                row["modified"][:10],
            ]
            for row in rows
        ],
    )
    if problems := [f"{row['name']}: {row['problem']}" for row in rows if row["problem"]]:
        print("", *problems, sep="\n")


def _described(download: "Download", options: Options) -> dict[str, Any]:
    from tokenmill.startup.downloads import outline_download, packed_copies

    task = problem = None
    try:
        task = outline_download(download, options)[0].task
    except Exception as error:  # Whatever its files hold, the others are listed.
        problem = str(error)
    return {
        "name": download.name,
        "task": task,
        "problem": problem,
        "size": download.size,
        "packed_size": sum(copy.stat().st_size for copy in packed_copies(download)),
        "modified": datetime.fromtimestamp(download.modified).astimezone().isoformat(),
    }


@flags.takes(engine=flags.engine_flags("download_dir"))
def rm(models: Names, *, engine: flags.Values) -> None:
    """Delete each MODEL from the Hugging Face cache, with the weights that were packed from it."""
    from tokenmill.startup.downloads import named_downloads, remove

    for download in named_downloads(models, engine.get("download_dir")):
        print(f"{download.name} is removed ({format_size(remove(download))})")


def ps(
    url: Annotated[str, Option(help="The server.")] = flags.DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """List the models that a server has in memory."""
    from tokenmill.protocols.client import running_models

    models = running_models(url)
    if as_json:
        return print(json.dumps(models, indent=2))
    _show(
        ["NAME", "WEIGHTS", "DEVICE", "CONTEXT", "LEAVES"],
        [
            [
                one["name"],
                format_size(one["size"]) if one["size"] else "",
                "GPU" if one["size_vram"] else "CPU" if one["size"] else "",
                f"{one['context_length']:,}",
                _time_until(datetime.fromisoformat(one["expires_at"])),
            ]
            for one in models
        ],
    )


def _time_until(moment: datetime) -> str:
    left = moment - datetime.now(UTC)
    if left.days > 100 * 365:
        return "when room is needed"
    seconds = max(left.total_seconds(), 0)
    return f"in {seconds:.0f} s" if seconds < 120 else f"in {seconds / 60:.0f} min"


def _show(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A name is never wrapped or cut, so that it can be copied."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in headings, *rows:
        print("   ".join(map(str.ljust, row, widths)).rstrip())
