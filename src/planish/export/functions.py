"""The five functions that an object makes public, and the object itself."""

from collections.abc import Sequence

from planish.backends.cpu.backend import basic_target
from planish.backends.cpu.language import Function, Int, Library, Pointer, Val, select
from planish.backends.cpu.objects import object_of
from planish.backends.cpu.runtime.pool import PoolWord, SeatWord
from planish.backends.cpu.runtime.tile_trial import TRIAL, Verdict
from planish.compiler import NO_MEMORY
from planish.errors import InputError, PlanishError, UnsupportedError
from planish.export import machine
from planish.export.contract import TENSOR_WORDS, CTensor, Outcome
from planish.export.messages import Blank, Kind, last_message
from planish.export.runs import emit_run
from planish.export.runtime import EngineWord, Runtime
from planish.export.target_code import TargetCode
from planish.export.weights import Stored, emit_read_weights, places_in_memory, reading_table
from planish.ir.interface import Interface
from planish.ir.types import BOOL, I32, I64
from planish.options import MOST_THREADS, threads_error

_NO_MEMORY = PlanishError(NO_MEMORY)


def object_file(name: str, codes: Sequence[tuple[TargetCode, list[Stored]]], head: list[int], file_size: int) -> bytes:
    """Compile the object. The targets come best first, each with where its weights lie in the file of that head."""
    first = codes[0][0]
    runtime = Runtime(library := Library(basic_target(first.library.target)))
    read_weights = emit_read_weights(library, runtime.messages, head, file_size)
    public = [
        _emit_open(runtime, name, _emit_start(runtime, codes, read_weights)),
        _emit_run(runtime, name, first.interface),
        _emit_free(library, name, first.interface),
        _emit_close(runtime, name),
        _emit_error(library, name),
    ]
    others = [(each.library, {export: each.symbol(export) for export in each.exports}) for each, _ in codes]
    definitions = [runtime.messages.definition, *machine.definitions_for(library.target)]
    return object_of(library, definitions, [f.body.name for f in public], others)


def _public(library: Library, name: str, parameters: int) -> Function:
    return Function(library, name, parameters, exported=True, effort="light")


def _expect_given(runtime: Runtime, f: Function, argument: Val, what: str) -> None:
    with f.when(argument.equals(0)):
        runtime.messages.fail(f, Outcome.BAD_INPUT, InputError(f"{what} is NULL."))


def _emit_open(runtime: Runtime, name: str, start: Function) -> Function:
    f, messages = _public(runtime.library, f"{name}_open", 3), runtime.messages
    path, result = f.parameters[0], f.parameters[2]
    threads = f.parameters[1].to(I32).to(I64)  # the rest of an int's register may hold anything
    _expect_given(runtime, f, result, "the place for the engine")
    Pointer.at(result, I64)[0] = 0
    _expect_given(runtime, f, path, "the path of the weights")
    with f.when((threads < 0) | (threads > MOST_THREADS)):
        messages.fail(f, Outcome.BAD_INPUT, threads_error(Blank(Kind.NUMBER)), threads)
    with f.when((engine := f.call_c("calloc", EngineWord.COUNT, 8, gives=I64)).equals(0)):
        messages.fail(f, Outcome.NO_MEMORY, _NO_MEMORY)
    outcome = f.call(start, engine, path, select(threads > 0, threads, machine.default_threads(f)))
    for has_failed in f.either(outcome.differs(Outcome.OK)):
        if has_failed:
            f.call(runtime.close, engine)
        else:
            Pointer.at(result, I64)[0] = engine
    f.finish(outcome)
    return f


def _emit_start(runtime: Runtime, codes: Sequence[tuple[TargetCode, list[Stored]]], read_weights: Function) -> Function:
    """start(engine, path, threads) fills an empty engine in, for the first target that the processor can run."""
    f = Function(runtime.library, "start", 3, effort="none")
    engine, path, threads = Pointer.at(f.parameters[0], I64), f.parameters[1], f.parameters[2]

    def allocate(word: int, size: Int) -> None:
        engine[word] = f.call(runtime.driver.allocate, size, 0)
        with f.when(engine[word].equals(0)):
            runtime.messages.fail(f, Outcome.NO_MEMORY, _NO_MEMORY)

    for code, weights in codes:
        (places, size), layout = places_in_memory(weights), code.entry.layout
        with f.when(machine.can_run(f, code.library.target)), f.when(_passes_trial(f, code)):
            engine[EngineWord.RUN] = f.address_of(emit_run(runtime, code, [places[each] for each in weights]))
            engine[EngineWord.FRAME_WORDS] = layout.size
            engine[EngineWord.TEMPORARIES] = layout.address(code.entry.program.ports + len(weights))
            engine[EngineWord.TEMPORARIES_END] = layout.address(layout.slots)
            allocate(EngineWord.WEIGHTS, size)
            outcome = f.call(read_weights, path, f.table(reading_table(places)), engine[EngineWord.WEIGHTS])
            with f.when(outcome.equals(Outcome.OK)):
                allocate(EngineWord.POOL, 8 * (PoolWord.SEATS + threads * SeatWord.SIZE))
                engine[EngineWord.THREADS] = f.call(runtime.pool.start_workers, engine[EngineWord.POOL], threads)
            f.finish(outcome)
    targets = " and ".join(code.library.target.name for code, _ in codes)
    error = UnsupportedError(
        f"this engine was built for {targets}, which this machine cannot run.",
        hint=f"Export it for a target that asks less, such as {f.target.name}.",
    )
    runtime.messages.fail(f, Outcome.BAD_PROCESSOR, error)
    return f


def _passes_trial(f: Function, code: TargetCode) -> Val:
    return f.call_c(code.symbol(TRIAL), gives=I64).equals(Verdict.PASSED) if TRIAL in code.exports else f.value(1, BOOL)


def _emit_run(runtime: Runtime, name: str, interface: Interface) -> Function:
    f = _public(runtime.library, f"{name}_run", 3)
    engine, inputs, outputs = f.parameters
    if interface.outputs:
        _expect_given(runtime, f, outputs, "the array of outputs")
        f.call_c("memset", outputs, 0, 8 * TENSOR_WORDS * len(interface.outputs))
    if interface.inputs:
        _expect_given(runtime, f, inputs, "the array of inputs")
    _expect_given(runtime, f, engine, "the engine")
    f.finish(f.call(Pointer.at(engine, I64)[EngineWord.RUN], engine, inputs, outputs))
    return f


def _emit_free(library: Library, name: str, interface: Interface) -> Function:
    f = _public(library, f"{name}_free", 1)
    with f.when(f.parameters[0].differs(0)):
        for number in f.loop(len(interface.outputs)):
            output = CTensor(f.parameters[0], number)
            f.call_c("free", output.data)
            output.words[0] = 0
    f.finish()
    return f


def _emit_close(runtime: Runtime, name: str) -> Function:
    f = _public(runtime.library, f"{name}_close", 1)
    with f.when(f.parameters[0].differs(0)):
        f.call(runtime.close, f.parameters[0])
    f.finish()
    return f


def _emit_error(library: Library, name: str) -> Function:
    f = _public(library, f"{name}_error", 0)
    f.finish(last_message(f))
    return f
