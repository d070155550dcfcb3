"""The thread pool's native half. Its memory is laid out in runtime/pool.py.

The caller of a kernel gives each thread a range of chunks. A thread takes its own from the front, and then others'
from the back. A kernel is done when its chunks are, so nobody ever waits for a thread that is asleep or descheduled
without one; and on a quiet machine each thread meets the same rows in one kernel after another.
"""

from collections.abc import Callable

from planish.backends.cpu.language import Function, Int, Library, Pointer, Val, select, smaller
from planish.backends.cpu.language.kernels import COUNT_CHUNKS
from planish.ir.types import I64
from planish.runtime.frame import Word
from planish.runtime.pool import PoolWord, SeatWord
from planish.runtime.system import FINE_CLOCK

# Between kernels a worker spins. After the first time it offers its core to others, and after the second it sleeps.
_POLITE_NANOSECONDS = 30_000
_SLEEPY_NANOSECONDS = 1_000_000


def emit_pool(library: Library) -> None:
    drain = _emit_drain(library)
    _emit_timed_launch(library, _emit_launch(library, drain))
    _emit_worker(library, drain)


def _seat(pool: Pointer, thread: Int) -> Pointer:
    return pool + (PoolWord.SEATS + thread * SeatWord.SIZE)


def _has_chunks(ticket: Val) -> Val:
    """A ticket holds the next chunk in its upper half, and the end of the range in its lower."""
    return (ticket >> 32) < (ticket & 0xFFFFFFFF)


def _emit_drain(library: Library) -> Function:
    """Run chunks until none is left. Having taken one keeps the job alive until this thread reports at the end."""
    f = Function(library, "drain", 2)
    pool, thread = Pointer.at(f.parameters[0], I64), f.parameters[1]
    done, visited = f.variable(0), f.variable(0)
    with f.repeat() as go_on_while:
        own = visited.value.equals(0)
        victim = f.variable(thread)
        with f.when(~own):
            victim.value = (thread + visited.value) % pool[PoolWord.TEAM]
        place = _seat(pool, victim.value) + SeatWord.TICKET
        ticket = place.atomic_load()
        for found in f.either(_has_chunks(ticket)):
            if found:
                with f.when(place.compare_exchange(ticket, select(own, ticket + (1 << 32), ticket - 1))):
                    chunk = select(own, ticket >> 32, (ticket & 0xFFFFFFFF) - 1)
                    f.call(pool[PoolWord.KERNEL], pool[PoolWord.FRAME], pool[PoolWord.ARGUMENTS], chunk, thread)
                    done.value = done.value + 1
            else:
                # A worker that got none of its own may be looking at a later job, in which it has no part.
                go_on_while((done.value > 0) | thread.equals(0))
                visited.value = visited.value + 1
                go_on_while(visited.value < pool[PoolWord.TEAM])
    with f.when(done.value > 0):
        (pool + PoolWord.DONE).atomic_add(done.value)
    f.finish()
    return f


def _emit_launch(library: Library, drain: Function) -> Function:
    f = Function(library, "launch", 4, exported=True)
    frame_address, kernel, arguments, _step = f.parameters
    frame = Pointer.at(frame_address, I64)
    pool = Pointer.at(frame[Word.POOL], I64)
    chunks = f.call(kernel, frame, arguments, COUNT_CHUNKS, 0)
    with f.when(chunks > 1), f.when((pool + PoolWord.BUSY).compare_exchange(0, 1)):
        team = smaller(smaller(frame[Word.THREADS], chunks), pool[PoolWord.WORKERS] + 1)
        pool[PoolWord.KERNEL], pool[PoolWord.FRAME], pool[PoolWord.ARGUMENTS] = kernel, frame_address, arguments
        pool[PoolWord.TEAM], pool[PoolWord.DONE] = team, 0
        for thread in f.loop(team):
            seat = _seat(pool, thread)
            (seat + SeatWord.TICKET).exchange((thread * chunks // team) << 32 | (thread + 1) * chunks // team)
            asleep = seat + SeatWord.ASLEEP
            with f.when(asleep.atomic_load().differs(0)), f.when(asleep.exchange(0).differs(0)):
                f.call_c("sem_post", seat + SeatWord.SEMAPHORE)
        f.call(drain, pool, 0)
        _wait(f, lambda: (pool + PoolWord.DONE).atomic_load() < chunks, lambda: None)
        (pool + PoolWord.BUSY).exchange(0)
        f.finish()
    for chunk in f.loop(chunks):
        f.call(kernel, frame, arguments, chunk, 0)
    f.finish(smaller(chunks, 0))
    return f


def _emit_timed_launch(library: Library, launch: Function) -> None:
    """A profiled run has this in the place of `launch`, so other runs pay nothing."""
    f = Function(library, "timed_launch", 4, exported=True)
    row = Pointer.at(Pointer.at(f.parameters[0], I64)[Word.TIMES], I64) + 2 * f.parameters[3]
    start = now(f)
    status = f.call(launch, *f.parameters)
    with f.when(status >= 0):
        row[0], row[1] = row[0] + (now(f) - start), row[1] + 1
    f.finish(status)


def now(f: Function, clock: int = FINE_CLOCK) -> Val:
    """In nanoseconds."""
    time = f.stack(2)
    f.call_c("clock_gettime", clock, time)
    return time[0] * 10**9 + time[1]


def _emit_worker(library: Library, drain: Function) -> None:
    f = Function(library, "worker", 1, exported=True)
    seat = Pointer.at(f.parameters[0], I64)
    thread = seat[SeatWord.THREAD]
    pool = seat + -(PoolWord.SEATS + thread * SeatWord.SIZE)

    def idle() -> Val:
        return ~_has_chunks((seat + SeatWord.TICKET).atomic_load())

    def sleep() -> None:
        (seat + SeatWord.ASLEEP).exchange(1)
        with f.when(idle()):
            f.call_c("sem_wait", seat + SeatWord.SEMAPHORE)
        (seat + SeatWord.ASLEEP).exchange(0)

    with f.repeat():
        _wait(f, idle, sleep)
        f.call(drain, pool, thread)


def _wait(f: Function, waiting: Callable[[], Val], when_bored: Callable[[], None]) -> None:
    spins, since = f.variable(0), f.variable(0)
    with f.repeat() as go_on_while:
        go_on_while(waiting())
        f.pause()
        spins.value = spins.value + 1
        with f.when((spins.value & 63).equals(0)):
            moment = now(f)
            since.value = select(spins.value.equals(64), moment, since.value)
            with f.when(moment - since.value > _POLITE_NANOSECONDS):
                f.call_c("sched_yield")
            with f.when(moment - since.value > _SLEEPY_NANOSECONDS):
                when_bored()
                spins.value = 0
