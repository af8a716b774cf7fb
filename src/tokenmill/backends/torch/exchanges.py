"""What a rank trades with the others. Shapes depend on the rows alone, so a graph can hold it."""

import weakref

import torch

from tokenmill.backends.nodes import ReceiveNode, SendNode
from tokenmill.backends.shards.ranks import Shares
from tokenmill.backends.torch.weights import empty_rows

_tables = weakref.WeakKeyDictionary[Shares, torch.Tensor]()


def gather_columns(shares: Shares, part: torch.Tensor) -> torch.Tensor:
    if part.shape[1] < shares.most:
        part = torch.nn.functional.pad(part, (0, shares.most - part.shape[1]))
    every = _gathered(shares, part)
    whole = empty_rows(len(part), shares.held.shape[1], part.dtype, part.device)
    return torch.cat([every[shard, :, places] for shard, places in shares.runs], 1, out=whole)


def gather_rows(shares: Shares, items: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` has a row for each of these tokens or experts, which only its owner has filled."""
    # A row of padding chooses no experts, so its items may be any numbers.
    items = items.flatten().clamp(0, shares.held.shape[1] - 1)
    owners, rows = _table(shares, items)[0, items], torch.arange(len(items), device=items.device)
    return _gathered(shares, values)[owners, rows]


def own_rows(shares: Shares, ids: torch.Tensor) -> torch.Tensor:
    """Where these tokens are in their owners' parts of a table."""
    return _table(shares, ids)[1, ids]


def send(node: SendNode, values: torch.Tensor) -> torch.Tensor:
    node.peers.send(values.float().contiguous())
    return values[:, :0]


def receive(node: ReceiveNode, rows: int, device: torch.device) -> torch.Tensor:
    node.peers.receive(values := torch.empty(rows, node.width, device=device))
    return empty_rows(rows, node.width, values.dtype, device).copy_(values)


def _gathered(shares: Shares, own: torch.Tensor) -> torch.Tensor:
    every = own.new_empty(len(shares.held), *own.shape)
    shares.peers.gather(own.contiguous(), every)
    return every


def _table(shares: Shares, like: torch.Tensor) -> torch.Tensor:
    """Its owners and its places, on the device. A step runs once before a graph captures it."""
    if shares not in _tables:
        _tables[shares] = torch.stack([*map(torch.tensor, (shares.owners, shares.places))]).to(like)
    return _tables[shares]
