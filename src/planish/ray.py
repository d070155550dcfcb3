"""Engines in Ray Data and Ray Serve: one for each worker, on the CPUs that the worker was given."""

import os
import pickle
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from planish.compat.columns import Columns
from planish.compiler import load
from planish.engine import Engine
from planish.errors import PlanishError
from planish.ir.types import U8, Array
from planish.system import usable_cores

__all__ = ["Predictor"]

# Ray unpickles a function again for each of its tasks, so a worker keeps the engines of its latest few predictors.
_MOST_KEPT = 4
_kept: dict[tuple[uuid.UUID, int | None], Columns] = {}


class Predictor:
    """Runs an engine on batches of columns. Those named as its inputs give way to one for each output.

        dataset.map_batches(Predictor, fn_constructor_args=["model.planish"], batch_size=32, num_cpus=2)

    An engine is sent to the workers. A path is that of a saved engine, and each worker opens it.
    """

    def __init__(self, engine_or_path: Engine | str | os.PathLike[str]) -> None:
        if not isinstance(engine_or_path, Engine | str | os.PathLike):
            raise PlanishError(
                f"a Predictor takes an engine or a saved engine's path, not a {type(engine_or_path).__name__}.",
                hint="Build one with planish.compile.",
            )
        self._source: Engine | str | os.PathLike[str] | Array = engine_or_path
        self._identity = uuid.uuid4()
        threads = _threads_of_worker()
        # A path need not exist on the driver. A worker opens it at once, so that it is ready when it says so.
        self._columns = self._open(threads) if threads or isinstance(engine_or_path, Engine) else None

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._columns is None:
            threads = _threads_of_worker()
            self._columns = _kept.pop((self._identity, threads), None) or self._open(threads)
            if threads:
                _kept[self._identity, threads] = self._columns
                for key in list(_kept)[:-_MOST_KEPT]:
                    _kept.pop(key, None)
        return self._columns.run(batch)

    def __getstate__(self) -> dict[str, Any]:
        """Send an engine as an array of bytes, which Ray does not copy, and which costs nothing until it is used."""
        source = np.frombuffer(pickle.dumps(self._source), U8) if isinstance(self._source, Engine) else self._source
        return {**vars(self), "_source": source, "_columns": None}

    def _open(self, threads: int | None) -> Columns:
        if isinstance(self._source, str | os.PathLike):
            return Columns(load(self._source, threads))
        engine = self._source if isinstance(self._source, Engine) else pickle.loads(self._source.data)
        if threads and engine.threads:
            # Unpickling gave it the whole machine's. Loading it again would keep its weights twice.
            engine.threads = threads
        return Columns(engine)


def _threads_of_worker() -> int | None:
    """Count the whole CPUs that Ray has set aside for this process: at least one, or None if it is no worker."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or (context := ray.get_runtime_context()).worker.mode != ray.WORKER_MODE:
        return None
    return max(min(int(context.get_assigned_resources().get("CPU", 0)), usable_cores()), 1)
