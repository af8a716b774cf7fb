"""The Triton kernels. `reference` has the same functions in plain torch, and describes them."""

from tokenmill.backends.torch.kernels.attention import attend
from tokenmill.backends.torch.kernels.convolution import convolution
from tokenmill.backends.torch.kernels.decoding import look_up
from tokenmill.backends.torch.kernels.entries import pool, store
from tokenmill.backends.torch.kernels.entry_attention import attend_entries
from tokenmill.backends.torch.kernels.experts import experts
from tokenmill.backends.torch.kernels.indexer import choose
from tokenmill.backends.torch.kernels.low_rank import matmul_by_adapter
from tokenmill.backends.torch.kernels.matmul import matmul
from tokenmill.backends.torch.kernels.norm import add_norm
from tokenmill.backends.torch.kernels.recurrence import recurrence
from tokenmill.backends.torch.kernels.rotary import rotate_and_store
from tokenmill.backends.torch.kernels.row_pass import row_pass
from tokenmill.backends.torch.kernels.sampler import sample

__all__ = [
    "add_norm",
    "attend",
    "attend_entries",
    "choose",
    "convolution",
    "experts",
    "look_up",
    "matmul",
    "matmul_by_adapter",
    "pool",
    "recurrence",
    "rotate_and_store",
    "row_pass",
    "sample",
    "store",
]
