"""The thread pool's native half. Its memory is laid out in runtime/pool.py.

The caller of a kernel gives each thread a range of chunks. A thread takes its own from the front, and then others'
from the back. A kernel is done when its chunks are, so nobody ever waits for a thread that is asleep or descheduled
without one; and on a quiet machine each thread meets the same rows in one kernel after another.

After each of its chunks the caller looks whether a yield is due. If so it takes back what is left of the ranges, and
waits for the chunks under way. Nothing runs while Python has its turn, and the next launch goes on with those ranges.

Nothing counts on x86's order of memory accesses. A job's words are written before its tickets, and read only by whoever
has taken a chunk and not yet reported it. Results are written before the report, which the caller reads. And a worker
sets its flag before it looks for a ticket, while the caller does the reverse, so one of them sees the other.
"""

from collections.abc import Callable
from typing import NamedTuple

from planish.backends.cpu.language import Function, Int, Library, Pointer, Val, larger, select, smaller
from planish.backends.cpu.language.kernels import COUNT_CHUNKS
from planish.backends.cpu.runtime.frame import Status, Word
from planish.backends.cpu.runtime.pool import PoolWord, SeatWord
from planish.backends.cpu.systems import system_calls
from planish.ir.types import BOOL, I64

# Between kernels a worker spins. After the first time it offers its core to others, and after the second it sleeps.
_POLITE_NANOSECONDS = 30_000
_SLEEPY_NANOSECONDS = 1_000_000


class PoolFunctions(NamedTuple):
    launch: Function
    timed_launch: Function
    start_workers: Function
    stop_workers: Function


def emit_pool(library: Library) -> PoolFunctions:
    drain = _emit_drain(library)
    launch = _emit_launch(library, drain)
    start_workers = _emit_start_workers(library, _emit_worker(library, drain))
    return PoolFunctions(launch, _emit_timed_launch(library, launch), start_workers, _emit_stop_workers(library))


def _seat(pool: Pointer, thread: Int) -> Pointer:
    return pool + (PoolWord.SEATS + thread * SeatWord.SIZE)


def _ticket(start: Int, stop: Val) -> Val:
    """A range of chunks in one word."""
    return stop | start << 32


def _range(ticket: Val) -> tuple[Val, Val]:
    return ticket >> 32, ticket & 0xFFFFFFFF


def _count(ticket: Val) -> Val:
    start, stop = _range(ticket)
    return stop - start


def is_due(f: Function, frame: Pointer) -> Val:
    """Whether the run should yield to Python."""
    due = f.variable(system_calls(f).now(coarse=True) > frame[Word.DEADLINE])
    with f.when((flag := frame[Word.CANCELLATION]).differs(0)):
        due.value = due.value | Pointer.at(flag, I64).atomic_load().differs(0)
    return due.value


def _emit_drain(library: Library) -> Function:
    """Run chunks until none is left. Having taken one keeps the job alive until this thread reports at the end.

    The caller stops early if a yield is due, and then gives 1.
    """
    f = Function(library, "drain", 2)
    pool, thread = Pointer.at(f.parameters[0], I64), f.parameters[1]
    done, visited, due = f.variable(0), f.variable(0), f.variable(False, BOOL)
    with f.repeat() as go_on_while:
        own = visited.value.equals(0)
        victim = f.variable(thread)
        with f.when(~own):
            victim.value = (thread + visited.value) % pool[PoolWord.TEAM]
        place = _seat(pool, victim.value) + SeatWord.TICKET
        ticket = place.atomic_load()
        start, stop = _range(ticket)
        for found in f.either(start < stop):
            if found:
                with f.when(place.compare_exchange(ticket, select(own, ticket + (1 << 32), ticket - 1))):
                    chunk, frame = select(own, start, stop - 1), Pointer.at(pool[PoolWord.FRAME], I64)
                    done.value = done.value + 1
                    with f.when(chunk < pool[PoolWord.CHUNKS]):
                        f.fetch_afresh()  # a worker may have spun since other code lay at the kernel's address
                        f.call(pool[PoolWord.KERNEL], frame, pool[PoolWord.ARGUMENTS], chunk, thread)
                        with f.when(thread.equals(0)):
                            due.value = is_due(f, frame)
                            go_on_while(~due.value)
            else:
                # A worker that got none of its own may be looking at a later job, in which it has no part.
                go_on_while((done.value > 0) | thread.equals(0))
                visited.value = visited.value + 1
                go_on_while(visited.value < pool[PoolWord.TEAM])
    with f.when(done.value > 0):
        (pool + PoolWord.DONE).atomic_add(done.value)
    f.finish(due.value.to(I64))
    return f


def _emit_launch(library: Library, drain: Function) -> Function:
    """Gives 0, or minus the status that the run must stop with before it launches the same kernel again."""
    f = Function(library, "launch", 4, exported=True)
    frame_address, kernel, arguments, _step = f.parameters
    frame = Pointer.at(frame_address, I64)
    pool, tickets = (Pointer.at(frame[word], I64) for word in (Word.POOL, Word.TICKETS))
    chunks = f.call(kernel, frame, arguments, COUNT_CHUNKS, 0)
    with f.when(chunks <= 0):
        f.finish(chunks)

    threads = f.variable(frame[Word.TICKETS_LEFT])
    for is_resumed in f.either(threads.value > 0):
        if is_resumed:
            frame[Word.TICKETS_LEFT] = 0
        else:
            threads.value = smaller(frame[Word.THREADS], chunks)
            for thread in f.loop(threads.value):
                tickets[thread] = _ticket(thread * chunks // threads.value, (thread + 1) * chunks // threads.value)
    team = threads.value

    def break_off() -> None:
        frame[Word.TICKETS_LEFT] = team
        f.finish(-Status.YIELD)

    with f.when(team > 1), f.when((pool + PoolWord.BUSY).compare_exchange(0, 1)):
        pool[PoolWord.KERNEL], pool[PoolWord.FRAME], pool[PoolWord.ARGUMENTS] = kernel, frame_address, arguments
        pool[PoolWord.TEAM], pool[PoolWord.CHUNKS], pool[PoolWord.DONE] = team, chunks, 0
        dealt = f.variable(0)
        for thread in f.loop(team):
            # A worker with no chunk of its own would not help the others, so it gets one that does not exist.
            seat, ticket = _seat(pool, thread), tickets[thread]
            (seat + SeatWord.TICKET).exchange(select(_count(ticket) > 0, ticket, _ticket(chunks, chunks + 1)))
            dealt.value = dealt.value + larger(_count(ticket), 1)
            asleep = seat + SeatWord.ASLEEP
            with f.when(asleep.atomic_load().differs(0)), f.when(asleep.exchange(0).differs(0)):
                system_calls(f).wake(seat + SeatWord.SEMAPHORE)
        with f.when(due := f.call(drain, pool, 0).differs(0)):
            for thread in f.loop(team):
                tickets[thread] = ticket = (_seat(pool, thread) + SeatWord.TICKET).exchange(0)
                dealt.value = dealt.value - _count(ticket)
        wait_while(f, lambda: (pool + PoolWord.DONE).atomic_load() < dealt.value)
        (pool + PoolWord.BUSY).exchange(0)
        with f.when(due):
            break_off()
        f.finish()

    for thread in f.loop(team):
        start, stop = _range(tickets[thread])
        for chunk in f.loop(smaller(stop, chunks), start):
            f.call(kernel, frame, arguments, chunk, 0)
            tickets[thread] = _ticket(chunk + 1, stop)
            with f.when(is_due(f, frame)):
                break_off()
    f.finish()
    return f


def _emit_timed_launch(library: Library, launch: Function) -> Function:
    """A profiled run has this in the place of `launch`, so other runs pay nothing."""
    f = Function(library, "timed_launch", 4, exported=True)
    row = Pointer.at(Pointer.at(f.parameters[0], I64)[Word.TIMES], I64) + 2 * f.parameters[3]
    start = system_calls(f).now()
    status = f.call(launch, *f.parameters)
    row[0], row[1] = row[0] + (system_calls(f).now() - start), row[1] + (status >= 0).to(I64)
    f.finish(status)
    return f


def _emit_worker(library: Library, drain: Function) -> Function:
    f = Function(library, "worker", 1)
    seat = Pointer.at(f.parameters[0], I64)
    thread = seat[SeatWord.THREAD]
    pool = seat + -(PoolWord.SEATS + thread * SeatWord.SIZE)

    def idle() -> Val:
        return _count((seat + SeatWord.TICKET).atomic_load()) <= 0

    def sleep() -> None:
        (seat + SeatWord.ASLEEP).exchange(1)
        with f.when(idle()):
            with f.when((pool + PoolWord.CLOSING).atomic_load().differs(0)):
                f.finish()
            system_calls(f).wait(seat + SeatWord.SEMAPHORE)
        (seat + SeatWord.ASLEEP).exchange(0)

    with f.repeat():
        wait_while(f, idle, sleep)
        f.call(drain, pool, thread)
    return f


def _emit_start_workers(library: Library, worker: Function) -> Function:
    """start_workers(pool, threads) gives how many there now are, with the caller. One thread at a time may call it."""
    f = Function(library, "start_workers", 2, exported=True, effort="none")
    pool, calls = Pointer.at(f.parameters[0], I64), system_calls(f)
    for thread in f.loop(f.parameters[1], pool[PoolWord.WORKERS] + 1):
        seat = _seat(pool, thread)
        seat[SeatWord.THREAD] = thread
        with f.when(~calls.make_semaphore(seat + SeatWord.SEMAPHORE)):
            f.finish(thread)
        with f.when(~calls.spawn(seat + SeatWord.HANDLE, f.address_of(worker), seat)):
            calls.free_semaphore(seat + SeatWord.SEMAPHORE)
            f.finish(thread)
        (pool + PoolWord.WORKERS).exchange(thread)
    f.finish(pool[PoolWord.WORKERS] + 1)
    return f


def _emit_stop_workers(library: Library) -> Function:
    """stop_workers(pool) is for when no run is under way. Then the pool's memory may be freed, or used again."""
    f = Function(library, "stop_workers", 1, exported=True, effort="none")
    pool, calls = Pointer.at(f.parameters[0], I64), system_calls(f)
    (pool + PoolWord.CLOSING).exchange(1)
    threads = (pool + PoolWord.WORKERS).exchange(0) + 1
    for thread in f.loop(threads, 1):
        calls.wake(_seat(pool, thread) + SeatWord.SEMAPHORE)
    for thread in f.loop(threads, 1):
        seat = _seat(pool, thread)
        calls.join(seat + SeatWord.HANDLE)
        calls.free_semaphore(seat + SeatWord.SEMAPHORE)
        seat[SeatWord.ASLEEP] = 0
    (pool + PoolWord.CLOSING).exchange(0)
    f.finish()
    return f


def wait_while(
    f: Function,
    waiting: Callable[[], Val],
    when_bored: Callable[[], None] = lambda: None,
    when_polite: Callable[[], None] = lambda: None,
) -> None:
    spins, since = f.variable(0), f.variable(0)
    with f.repeat() as go_on_while:
        go_on_while(waiting())
        f.pause()
        spins.value = spins.value + 1
        with f.when((spins.value & 63).equals(0)):
            moment = system_calls(f).now()
            since.value = select(spins.value.equals(64), moment, since.value)
            with f.when(moment - since.value > _POLITE_NANOSECONDS):
                when_polite()
                system_calls(f).offer_core()
            with f.when(moment - since.value > _SLEEPY_NANOSECONDS):
                when_bored()
                spins.value = 0
