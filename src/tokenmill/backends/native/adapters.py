"""An adapter's matrices, laid out as the kernels read them. See `LowRank` in csrc/kernels.h."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import PANEL
from tokenmill.backends.native.layout import WeightPlan, layouts
from tokenmill.backends.native.machine import Words, padded
from tokenmill.backends.nodes import LinearNode
from tokenmill.weights.adapter import LoRAAdapter


def pack_adapter(
    adapter: LoRAAdapter, plan: WeightPlan, machine: _kernels.Machine
) -> _kernels.Adapter:
    linears = layouts(plan, LinearNode)
    packed = _kernels.Adapter(len(linears))
    for number, layout in enumerate(linears):
        columns = {m.name: layout.columns(index) for index, m in enumerate(layout.matrices)}
        if not (joined := adapter.joined(columns, layout.shape[0] * PANEL)):
            continue
        down, up = joined
        ranks = padded(len(down))
        up = np.pad(up, ((0, 0), (0, ranks - len(down)))).reshape(-1, PANEL, ranks)
        used = np.asarray(up.any(1))
        starts, ends = used.argmax(1), ranks - used[:, ::-1].argmax(1)
        window = padded(int((ends - starts).max(initial=1, where=used.any(1))))
        starts = np.minimum(starts, ranks - window)
        up = np.take_along_axis(up, starts[:, None, None] + np.arange(window), 2)
        panels = _panels(down, machine), _panels(up.reshape(-1, window), machine)
        packed.set(number, *panels, starts.astype(np.int32))
    return packed


def _panels(matrix: NDArray[np.float32], machine: _kernels.Machine) -> Words:
    rows, depth = matrix.shape
    panels = np.zeros((padded(rows) // PANEL, padded(depth) // 2, PANEL), np.uint32)
    machine.pack(matrix.view(np.uint8), _kernels.Dtype.F32, np.arange(rows), panels)
    return panels
