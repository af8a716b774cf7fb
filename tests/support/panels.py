"""One matrix, packed and run by the native kernels."""

import numpy as np

from tokenmill.backends.layers import Matrix
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.layout import Layout
from tokenmill.backends.native.machine import open_machine
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.nodes import Node


def packed(tensor, machine):
    layout = Layout((Matrix("m", *tensor.shape),), False, tensor.coding)
    weights = PackedWeights({Node(1, ()): [layout]}, {"m.weight": tensor})
    weights.pack(machine)
    return weights, layout


def held_by_the_kernels(tensor, machine=None):
    machine, (rows, width) = machine or open_machine(1), tensor.shape
    weights, layout = packed(tensor, machine)
    program, out = _kernels.Program(machine, rows), np.zeros((rows, layout.depth), np.float32)
    program.embed(weights.panels[layout], layout.coding, width, out)
    program.run(rows, list(range(rows)), [])
    return out[:, :width]


def multiply(machine, weights, layout, x):
    program, out = _kernels.Program(machine, len(x)), np.zeros((len(x), layout.outputs), np.float32)
    operands = np.zeros((len(x) + 16) * (x.shape[1] + 256), np.float32)
    program.linear(x, None, weights.product(layout), _kernels.Epilogue.store, out, 0, operands, 0)
    program.run(len(x), [], [])
    return out
