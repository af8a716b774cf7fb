"""The kernels in plain torch: slow, and what the Triton ones are tested against.

Torch chooses its order of summation by a tensor's shape, so whatever sums or takes a transcendental
function goes a row at a time.
"""

from tokenmill.backends.torch.reference.attention import attend, rotate_and_store
from tokenmill.backends.torch.reference.convolution import convolution
from tokenmill.backends.torch.reference.delta_rule import delta_rule
from tokenmill.backends.torch.reference.experts import experts
from tokenmill.backends.torch.reference.matmul import decoded, matmul, matmul_by_slot
from tokenmill.backends.torch.reference.norm import add_norm
from tokenmill.backends.torch.reference.row_pass import row_pass
from tokenmill.backends.torch.reference.sampler import sample

__all__ = [
    "add_norm",
    "attend",
    "convolution",
    "decoded",
    "delta_rule",
    "experts",
    "matmul",
    "matmul_by_slot",
    "rotate_and_store",
    "row_pass",
    "sample",
]
