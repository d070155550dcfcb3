"""One engine set against one oracle."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from planish import ops
from planish.backends.choosing import find_device
from planish.cli.arrays import Feed
from planish.cli.building import Building, without
from planish.cli.contenders import find_rivals, start_torch
from planish.cli.models import declared_shapes, is_engine, is_pytorch
from planish.cli.opening import Opened
from planish.cli.padding import without_padding
from planish.cli.ports import value_text
from planish.cli.terminal import log
from planish.errors import PlanishError
from planish.frontends.input_shapes import ShapesOption
from planish.frontends.models import import_model
from planish.ir.caching import cached_property
from planish.ir.graph import Graph
from planish.ir.pytree import leaf_names
from planish.ir.types import BF16, F16, F32, I8, U8
from planish.numerics import Difference, Standard, compare, is_real, pieces, tolerance_for
from planish.options import thread_count
from planish.passes.halves import widen_halves
from planish.verify import oracles
from planish.verify.bisection import Divergence
from planish.verify.graph_search import search_graph

if TYPE_CHECKING:
    from onnx import ModelProto

    from planish.verify.onnx_search import OnnxSearch

_ORACLES = ("reference", "onnxruntime", "torch")
# int8 loses about as much as bfloat16, and "auto" aims by default at the tolerance of float16.
_ROUNDS_LIKE = {"f32": F32, "f16": F16, "bf16": BF16, "int8": BF16, "auto": F16}


@dataclass(frozen=True, eq=False)
class Outcome:
    feed: Feed
    verdicts: dict[str, Difference]  # by output
    types: dict[str, str]


class Comparison:
    def __init__(
        self, subject: Opened, origin: Path, against: str, building: Building, options: Mapping[str, Any], saved: bool
    ) -> None:
        """`origin` is the model, or else the engine's own file. `saved` is whether the engine was built before."""
        if against not in _ORACLES:
            raise PlanishError(f"cannot verify against {against!r}.", f"The choices are: {', '.join(_ORACLES)}.")
        if draws := [node for node in subject.graph.walk() if isinstance(node.op, ops.Seed)]:
            names = ", ".join(repr(name) for node in draws for name in node.sources)
            raise PlanishError(f"the model draws random numbers, in {names}, so no two runs of it can be compared.")
        if saved and origin.is_file() and not is_engine(origin) and not is_pytorch(origin):
            _expect_same_inputs(subject, origin)
        self._subject, self._origin, self._building, self._saved = subject, origin, building, saved
        self._threads, self.against, self._options = thread_count(building.threads), against, dict(options)
        self._interface = interface = subject.engine.interface
        # With the state among the inputs, every run of either side begins in the same one.
        self._state = interface.initial_state
        if saved:
            self._options = without(options, "dims") | _options_of(subject)
        # PyTorch does not return the new value of an input that it changes in place.
        writes = interface.signature.writes if against == "torch" else ()
        self._unjudged = [output for _, output in writes]
        self.oracle_text, self._oracle = self._start_oracle()
        self.standard = _standard(subject, options.get("precision", "f32"), building.tolerance)

    def _start_oracle(self) -> tuple[str, oracles.Oracle]:
        if self.against == "reference" and is_engine(self._origin):
            return "the reference on the engine's own graph", oracles.reference(self._subject.graph)
        if self.against == "reference":
            return "the reference", oracles.reference(self._imported)
        (model,) = find_rivals([self.against], [self._origin]).values()
        if self.against == "onnxruntime":
            return self.against, oracles.onnxruntime(model, self._threads)
        start = partial(start_torch, model, self._threads, list(leaf_names(self._interface.signature.result)))
        # A module keeps its state, so each feed gets a new one.
        return self.against, lambda feed: oracles.guarded("torch", start)(_copied(without(feed, *self._state)))

    @cached_property
    def _imported(self) -> Graph:
        """The model as it was read, before any pass, and for the shapes that the engine takes."""
        log.info("Reading the model")
        shapes = {x.name: x.shape for x in self._subject.engine.inputs if x.kind == "tensor" and not x.optional}
        with warnings.catch_warnings(action="ignore"):  # the build has given them
            if is_pytorch(self._origin):
                return import_model(self._origin, None, None, None, True)[0]
            return _read_onnx(self._origin, shapes)

    def outcomes(self, feeds: Sequence[Feed]) -> list[Outcome]:
        """Without feeds, for one that is made."""
        if not feeds and (varied := self._varied_feed()):
            return [self._outcome(*varied)]
        given: Sequence[Feed | None] = [*feeds] or [None]
        tried = (self._subject.tried_feed(self._building, feed) for feed in given)
        return [self._outcome(feed, self._wanted(feed)) for feed in tried]

    def _varied_feed(self) -> tuple[Feed, Feed] | None:
        """With its right results. Whether negative numbers and a second row suit the model is for the oracle to say."""
        feed = self._subject.made_feed(self._building, varied=True)
        with suppress(PlanishError):
            wanted = self._wanted(feed)
            if all(np.isfinite(y).all() for y in pieces(list(wanted.values())) if is_real(y)):
                return feed, wanted
        return None

    def _wanted(self, feed: Feed) -> Feed:
        log.info("Running %s", self.oracle_text)
        return without_padding(self._oracle({**self._state, **feed}), self._interface, feed)

    def _outcome(self, feed: Feed, wanted: Feed) -> Outcome:
        log.info("Running the engine")
        got = without_padding(self._subject.engine.runnable.run(feed), self._interface, feed)
        got = without(got, *self._unjudged)
        if set(got) != set(wanted):
            raise PlanishError(f"the engine's outputs are {list(got)}, but those of {self.against} are {list(wanted)}.")
        for name, result in wanted.items():
            if _is_all_nan(result):
                warnings.warn(f"output {name!r} is NaN throughout on these inputs, which proves little.", stacklevel=1)
        verdicts = {name: compare(got[name], wanted[name], self.standard) for name in got}
        return Outcome(feed, verdicts, {name: value_text(y) for name, y in got.items()})

    def investigate(self, outcome: Outcome) -> tuple[Divergence | None, "OnnxSearch | None"]:
        """The search comes along if it can cut a smaller model."""
        subject, origin, options = self._subject, self._origin, self._options
        if not is_engine(origin) and not is_pytorch(origin):
            from planish.verify.onnx_search import OnnxSearch  # an engine alone needs no onnx

            search = OnnxSearch(origin, subject.engine.inputs, outcome.feed, options, self._for_part, self.standard)
            output = next(name for name, verdict in outcome.verdicts.items() if verdict.differs)
            if found := search.find(output, list(outcome.verdicts)):
                return found, search
        target = options["target"] if isinstance(options.get("target"), str) else None
        device = find_device(options.get("device", "cpu"), target, self._threads)
        attempts: list[tuple[Graph, str, str | None]] = [(subject.graph, "off", None)]
        if is_pytorch(origin):
            precision = options.get("precision", "f32")
            attempts.append((self._imported, "off", "f32" if precision == "auto" else precision))
        if subject.engine.options.tune != "off":
            attempts.append((subject.graph, options.get("tune", "quick"), None))
        feed = {**self._state, **outcome.feed}
        for graph, tune, precision in attempts:
            if found := search_graph(
                graph, feed, self.standard, device, dict(self._interface.usual_sizes), tune, precision
            ):
                return found, None
        return None, None

    def unexplained(self) -> str:
        """For when `investigate` finds nothing."""
        if self._saved:
            return "No fresh build shows this. The engine may come from another model or other options; build it again."
        if self.against != "reference":
            return f"No node differs from the reference, so planish and {self.against} read the model differently."
        return "No part of the model shows this alone, so no node can be named."

    def _for_part(self, model: "ModelProto") -> oracles.Oracle:
        if self.against == "onnxruntime":
            return oracles.onnxruntime(model.SerializeToString(), self._threads)
        return oracles.reference(_read_onnx(model))


def _read_onnx(model: "Path | ModelProto", shapes: ShapesOption | None = None) -> Graph:
    return widen_halves(import_model(model, None, shapes, None, True)[0], factors=())


def _expect_same_inputs(subject: Opened, model: Path) -> None:
    ours, theirs = [port.name for port in subject.engine.inputs], list(declared_shapes(model))
    if set(ours) != set(theirs):
        message = f"the engine's inputs are {ours}, but those of {str(model)!r} are {theirs}."
        raise PlanishError(message, "Give the model that it was built from with --model.")


def _standard(subject: Opened, precision: str, tolerance: float | None) -> Standard:
    if tolerance is None:
        precisions = [precision] if precision == "auto" else [precision, *_narrow_types(subject)]
        tolerance = tolerance_for(*(_ROUNDS_LIKE[each] for each in precisions))
    return Standard(tolerance, precision != "f32" or bool(subject.engine.accuracy))


def _is_all_nan(result: Any) -> bool:
    arrays = [y for y in pieces(result) if y.size]
    return bool(arrays) and all(is_real(y) and np.isnan(y).all() for y in arrays)


def _copied(feed: Feed) -> Feed:
    """PyTorch may change its inputs in place."""
    return {name: np.array(x) for name, x in feed.items()}


def _narrow_types(subject: Opened) -> list[str]:
    """Those that the engine rounds to, whether its model or its options asked for them."""
    nodes = list(subject.graph.walk())
    dtypes = {y.dtype for node in nodes for y in node.outputs} | {step.dtype for step in subject.engine.steps}
    factors = {x.dtype for node in nodes if isinstance(node.op, ops.Contraction) and node.op.sums for x in node.inputs}
    return ["int8"] * bool(factors & {I8, U8}) + ["bf16"] * (BF16 in dtypes) + ["f16"] * (F16 in dtypes)


def _options_of(subject: Opened) -> dict[str, Any]:
    """What a saved engine tells of how it was built."""
    unpadding, on_gpu = subject.engine.interface.mask, any(step.where == "gpu" for step in subject.engine.steps)
    told = {
        "ragged": unpadding and unpadding.name,
        "precision": next(iter(_narrow_types(subject)), None),
        "tune": "off" if subject.engine.options.tune == "off" else None,
        "device": "cuda" if on_gpu else None,
    }
    return {name: value for name, value in told.items() if value}
