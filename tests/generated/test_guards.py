"""A kernel that is one byte off dies at a guard page, whichever kind of buffer it strays from."""

import faulthandler
import multiprocessing
import signal
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from engines import HOST, graph_of, tensor, weights
from generated.guards import Guards

from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.language import Kernel
from planish.codegen import Build, Trial
from planish.ir import records
from planish.ir.tensors import Load
from planish.ir.types import U8
from planish.lowering import lower
from planish.ops import Scan
from planish.ops.build import matmul


def exit_code(graph, arrays, in_front, kind=None, shift=0):
    def lower_astray(*arguments):
        lowered = lower(*arguments)
        kinds = ["input"] * len(graph.inputs) + ["output"] * len(graph.outputs) + ["weight"] * len(lowered.weights)
        kinds += ["slot"] * lowered.program.slots

        def moved(load):
            position = replace(load.position, offset=load.position.offset + shift)
            return Load(load.buffer, position) if kinds[load.buffer.slot] == kind else load

        return replace(lowered, work=records.replace(lowered.work, Load, moved))

    def run():
        faulthandler.disable()
        with Guards(in_front).everywhere(shares_slots=False), patch("planish.codegen.lower", lower_astray):
            Trial(Build(graph, CpuDevice(HOST, 1))).runner.run(arrays)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(("in_front", "shift"), [(False, 1), (True, -1)])
@pytest.mark.parametrize("kind", [None, "input", "output", "weight", "slot"])
def test_one_byte_beyond_a_buffer(kind, in_front, shift):
    graph = graph_of(lambda x: [(y := Scan("add", 0)(x + weights(7, dtype=U8))) * 2, y * 3], tensor(7, dtype=U8))
    assert exit_code(graph, [np.ones(7, U8)], in_front, kind, shift) == (-signal.SIGSEGV if kind else 0)


def test_beyond_scratch(monkeypatch):
    graph, arrays = graph_of(matmul, tensor(6, 8), tensor(8, 64)), [np.ones(n, np.float32) for n in [(6, 8), (8, 64)]]
    assert exit_code(graph, arrays, in_front=False) == 0
    scratch = Kernel.scratch
    monkeypatch.setattr(Kernel, "scratch", lambda k, dtype, count: scratch(k, dtype, count) + count + 64)
    assert exit_code(graph, arrays, in_front=False) == -signal.SIGSEGV
