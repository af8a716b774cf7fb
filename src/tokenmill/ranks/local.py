"""Ranks on the engine's own machine."""

import socket
from contextlib import ExitStack

from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.ranks.launcher import LOOPBACK, Site, Sockets, measure, start_process


class LocalLauncher:
    """The `Launcher` of `mp`. The engine reaches its ranks through socket pairs, with no port."""

    def __init__(self, options: Options) -> None:
        devices = _devices(options.device, options.ranks)
        # Each GPU is taken to be like the first, since asking would use up some of its memory.
        memory = measure(devices[0], devices.count(devices[0]))
        self._sites = [Site("", LOOPBACK, device, options.threads, *memory) for device in devices]

    def survey(self) -> list[Site]:
        return self._sites

    def launch(self, until: ExitStack) -> list[tuple[Site, Sockets]]:
        launched = []
        for site in self._sites:
            ours, theirs = zip(*(socket.socketpair() for _ in Sockets._fields), strict=True)
            with ExitStack() as handed_over:
                for own, other in zip(ours, theirs, strict=True):
                    until.enter_context(own)
                    handed_over.enter_context(other)
                start_process(theirs, until)
            launched.append((site, Sockets(*ours)))
        return launched


def _devices(device: str, count: int) -> list[str]:
    if device == "cpu":
        return ["cpu"] * count
    import torch

    first = int(device.partition(":")[2] or 0)
    if (present := torch.cuda.device_count() - first) < count:
        raise SetupError(
            f"{count} ranks need a GPU each, but there are {present} from cuda:{first} on; "
            "use fewer, or more machines with --distributed-executor-backend ray"
        )
    return [f"cuda:{first + number}" for number in range(count)]
