"""One engine set against one oracle."""

import math
import numbers
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from planish import ops
from planish.cache.store import Cache
from planish.codegen import Build
from planish.engine import Engine
from planish.errors import InputError, PlanishError, UnsupportedError, log, warn
from planish.frontends.input_shapes import ShapesOption
from planish.frontends.models import declared_shapes, import_model, is_pytorch
from planish.interface.feeds import Feed
from planish.interface.text import value_text
from planish.ir.caching import cached_property
from planish.ir.graph import Graph
from planish.ir.pytree import leaf_names
from planish.ir.types import BF16, F16, F32, I8, U8
from planish.numerics import Standard, compare, is_real, pieces, tolerance_for
from planish.options import BuildOptions, thread_count, without
from planish.passes.functions import variance_from_moments
from planish.passes.halves import widen_halves
from planish.passes.rules import apply_rules
from planish.verify import oracles
from planish.verify.graph_search import search_graph
from planish.verify.made_inputs import InputMaker
from planish.verify.padding import without_padding
from planish.verify.report import Divergence, Outcome
from planish.verify.rivals import Run, start_onnxruntime, start_torch

if TYPE_CHECKING:
    from onnx import ModelProto

    from planish.verify.onnx_search import OnnxSearch


_ORACLES = ("reference", "onnxruntime", "torch")
# int8 loses about as much as bfloat16, and "auto" aims by default at the tolerance of float16.
_ROUNDS_LIKE = {"f32": F32, "f16": F16, "bf16": BF16, "int8": BF16, "auto": F16}


class Comparison:
    """Compares feeds, and looks for the cause of a mismatch. The parameters are those of `check`."""

    def __init__(
        self, engine: Engine, model: Any, against: str, tolerance: float | None, timing_cache: Any, cache: bool
    ) -> None:
        if not isinstance(engine, Engine):
            raise PlanishError(f"check takes an engine, not a {type(engine).__name__}.", "Use compile or load first.")
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
            raise PlanishError(f"tolerance must be a finite number that is not negative, not {tolerance!r}.")
        self._engine, self._model, self._against, self._timing_cache = engine, model, against, timing_cache
        self._is_cached = cache
        self._is_onnx = model is not None and not is_pytorch(model)
        self._expect_fitting_model()
        self._graph, self._threads = engine.graph, thread_count(engine.threads)
        if draws := self._graph.nodes_of(ops.Seed):
            names = ", ".join(repr(name) for node in draws for name in node.sources)
            raise PlanishError(f"the model draws random numbers, in {names}, so no two runs of it can be compared.")
        self._state = engine.interface.initial_state  # a saved engine's need not be its model's
        self._oracle = self._start_oracle()
        is_lowered = engine.options.precision != "f32"
        self.standard = Standard(self._usual_tolerance() if tolerance is None else float(tolerance), is_lowered)
        self._found: tuple[Divergence | None, OnnxSearch | None] | None = None

    def _expect_fitting_model(self) -> None:
        model, against = self._model, self._against
        if against not in _ORACLES:
            raise PlanishError(f"cannot verify against {against!r}.", f"The choices are: {', '.join(_ORACLES)}.")
        is_pt2 = model is not None and not self._is_onnx
        if is_pt2 and not isinstance(model, str | os.PathLike):
            hint = "Save it with torch.export.save, or leave it out to check against the engine's own graph."
            raise UnsupportedError(f"a PyTorch model must be given as a .pt2 file, not a {type(model).__name__}.", hint)
        if (against == "torch" and not is_pt2) or (against == "onnxruntime" and not self._is_onnx):
            kind = "a .pt2 file from torch.export" if against == "torch" else "an ONNX model"
            raise PlanishError(f"{against} needs {kind}.", "Give the one that the engine was built from.")
        ours = [port.name for port in self._engine.inputs]
        if self._is_onnx and set(ours) != set(theirs := list(declared_shapes(model))):
            name = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "the model"
            message = f"the engine's inputs are {ours}, but those of {name} are {theirs}."
            raise PlanishError(message, "Give the model that it was built from.")

    def _start_oracle(self) -> Run:
        if self._against == "reference":
            return oracles.reference(self._graph if self._model is None else self._imported)
        if self._against == "onnxruntime":
            return self._oracle_for(self._model)
        results = list(leaf_names(self._engine.interface.signature.result))
        start = partial(start_torch, Path(self._model), self._threads, results)
        # A module keeps its state, so each feed gets a new one. And it may change its inputs in place.
        return lambda feed: oracles.guarded("torch", start)(
            {name: np.array(x) for name, x in feed.items() if name not in self._state}
        )

    def _oracle_for(self, model: "ModelProto") -> Run:
        if self._against == "reference":
            return oracles.reference(_read_onnx(model))
        source = model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
        # Without its own rewriting of the graph, it computes what the file says.
        return oracles.guarded("onnxruntime", partial(start_onnxruntime, source, self._threads, optimizes=False))

    @cached_property
    def _imported(self) -> Graph:
        """The model as it was read, before any pass, and for the shapes that the engine takes."""
        log.info("Reading the model")
        with warnings.catch_warnings(action="ignore"):  # the build has given them
            if not self._is_onnx:
                return import_model(self._model, None, None, None, True)[0]
            return _read_onnx(self._model, {port.name: port.shape for port in self._engine.inputs if port.is_tensor})

    def _usual_tolerance(self) -> float:
        """Allow what the options did, and for the types that the engine rounds to, whoever has asked for them."""
        options, nodes = self._engine.options, list(self._graph.walk())
        dtypes = [_ROUNDS_LIKE[options.precision]]
        if options.precision != "auto":
            dtypes += [y.dtype for node in nodes for y in node.outputs] + [step.dtype for step in self._engine.steps]
            products = (node for node in nodes if isinstance(node.op, ops.Contraction) and node.op.sums)
            dtypes += [_ROUNDS_LIKE["int8"] for node in products for x in node.inputs if x.dtype in (I8, U8)]
            dtypes += [_ROUNDS_LIKE["int8"] for x in nodes if isinstance(x.op, ops.BlockMatMul) and x.op.rounds_rows]
        return max(tolerance_for(*dtypes), options.tolerance or 0)

    def outcomes(self, feeds: Sequence[Feed], maker: InputMaker) -> list[Outcome]:
        """Compare each feed or, without any, one that is made."""
        if not isinstance(feeds, list | tuple):
            raise InputError(f"feeds is a list of feeds, not a {type(feeds).__name__}.", "Pass feeds=[feed].")
        if not feeds and (varied := self._varied_feed(maker)):
            return [self._outcome(*varied)]
        tried = map(maker.tried, feeds) if feeds else [maker.tried(None)]
        return [self._outcome(feed, self._wanted(feed)) for feed in tried]

    def _varied_feed(self, maker: InputMaker) -> tuple[Feed, Feed] | None:
        """Make a feed with negative numbers and a second row, and its results, if the oracle finds that it suits."""
        feed = maker.made(self._graph, varied=True)
        with suppress(PlanishError):
            wanted = self._wanted(feed)
            if all(np.isfinite(y).all() for y in pieces(list(wanted.values())) if is_real(y)):
                return feed, wanted
        return None

    def _wanted(self, feed: Feed) -> Feed:
        log.info("Running %s", "the reference" if self._against == "reference" else self._against)
        return without_padding(self._oracle({**self._state, **feed}), self._engine.interface, feed)

    def _outcome(self, feed: Feed, wanted: Feed) -> Outcome:
        log.info("Running the engine")
        interface, against = self._engine.interface, self._against
        got = without_padding(self._engine.runnable.run(feed), interface, feed)
        if against == "torch":  # it does not return the new value of an input that it changes in place
            got = without(got, *(output for _, output in interface.signature.writes))
        if set(got) != set(wanted):
            raise PlanishError(f"the engine's outputs are {list(got)}, but those of {against} are {list(wanted)}.")
        for name, result in wanted.items():
            if _is_all_nan(result):
                warn(f"output {name!r} is NaN throughout on these inputs, which proves little.")
        differences = {name: compare(got[name], wanted[name], self.standard) for name in got}
        return Outcome(feed, differences, {name: value_text(y) for name, y in got.items()})

    def investigate(self, outcome: Outcome) -> tuple[Divergence | None, "OnnxSearch | None"]:
        """Look for the cause of a mismatch, once. The search comes along if it can cut out a smaller model."""
        self._found = self._found or self._search_model(outcome) or (self._search_graphs(outcome), None)
        return self._found

    def _search_model(self, outcome: Outcome) -> tuple[Divergence, "OnnxSearch"] | None:
        if not self._is_onnx:
            return None
        from planish.verify.onnx_search import OnnxSearch  # an engine alone needs no onnx

        keywords = self._keywords()
        search = OnnxSearch(self._model, self._engine.inputs, outcome.feed, keywords, self._oracle_for, self.standard)
        output = next(name for name, difference in outcome.differences.items() if difference.differs)
        found = search.find(output, list(outcome.differences))
        return (found, search) if found else None

    def _keywords(self) -> dict[str, Any]:
        """List the keywords with which `compile` builds a part as the engine was built, without the defaults."""
        engine, usual = self._engine, BuildOptions().as_json()
        options = {name: value for name, value in engine.options.as_json().items() if value != usual[name]}
        if engine.options.precision != "auto":  # or else a build would refuse what is to be examined
            options = without(options, "tolerance")
        is_cpu = engine.device.kind == "cpu"
        machine = {"target": engine.target, "threads": engine.threads} if is_cpu else {"device": engine.device.name}
        caches = {"timing_cache": self._timing_cache, "cache": None if self._is_cached else False}
        return without(options, "shapes") | machine | caches

    def _search_graphs(self, outcome: Outcome) -> Divergence | None:
        """Try the engine's graph by the rules, then PyTorch's program through the passes, and then the tuner."""
        engine, options, feed = self._engine, self._engine.options, {**self._state, **outcome.feed}
        attempts = [(self._graph, BuildOptions(tune="off"), "tune")]
        if self._model is not None and not self._is_onnx:
            precision = "f32" if options.precision == "auto" else options.precision
            attempts.append((self._imported, BuildOptions(precision=precision, tune="off"), "restrict_plugins"))
        if options.tune != "off":
            is_timed = options.times_kernels(engine.device.kind)
            attempts.append(
                (
                    self._graph,
                    BuildOptions(tune="quick" if is_timed and options.tune == "default" else options.tune),
                    "tune",
                )
            )
        for graph, own, stage in attempts:
            sizes, cache = dict(engine.interface.usual_sizes), Cache.find(self._is_cached)
            build = Build(graph, engine.device, own, sizes, [feed], self._timing_cache, cache)
            if found := search_graph(build, stage, self.standard):
                return found
        return None


def _read_onnx(model: Any, shapes: ShapesOption | None = None) -> Graph:
    """Read a model for the reference, without the two roundings that would make it less accurate than an engine."""
    graph = apply_rules(import_model(model, None, shapes, None, True)[0], [variance_from_moments])
    return widen_halves(graph, factors=())


def _is_all_nan(result: Any) -> bool:
    arrays = [y for y in pieces(result) if y.size]
    return bool(arrays) and all(is_real(y) and np.isnan(y).all() for y in arrays)
