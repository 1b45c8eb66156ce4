"""Runs a program's steps on ggml's threads, which take work as they come free.

Each thread has a queue with its own share of a step's items, so that it reads its weights in one stream. When that is
empty it steals from the far end of another's. A step ends when its items are done, not when every thread arrives: the
thread that finishes the last item runs any small steps that follow, and then fills the queues again.
"""

from typing import Any

from specdec_cli.kernels import steps
from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.language import (
    CACHE_LINE,
    I32,
    I64,
    VOID,
    Value,
    Variable,
    call,
    constant,
    divide_up,
    from_scalars,
    function,
    loop,
    maximum,
    minimum,
    repeat,
    select,
    stack,
    when,
)
from specdec_cli.kernels.layouts import PROGRAM, STEP, WORKSPACE, Struct, Tensor

# A queue is one word: its next item in the low half, and its end in the high half. Threads that race for the last item
# overshoot, so both halves are counted from QUEUE_ZERO.
QUEUE_BYTES, QUEUE_ZERO = 2 * CACHE_LINE, 1 << 16
PREFETCHED_WHILE_IDLE, LINES_PER_WAIT = 128 << 10, 8
WAITS_BEFORE_YIELDING = 2000  # Some tens of microseconds. The thread that is waited for may need this core.
GGML_VALUES_PER_ITEM, MOST_GGML_ITEMS = 8192, 64


def ggml_scratch_bytes(row_length: int) -> int:
    """ggml's operations keep a row of floats, and a cache line, for each part of their work."""
    return MOST_GGML_ITEMS * (4 * row_length + 4 * CACHE_LINE)


def define(module: Any, isa: InstructionSet) -> None:
    with function(module, "run", I64, I32, I32, I64) as (_, thread, threads, program):  # A ggml_custom_op_t.
        _Worker(isa, Struct(PROGRAM, program), thread.to(I64), threads.to(I64)).run()
    with steps.begin(module, "ggml") as (step_call, threads):
        # A node that writes into a whole cache has only as much work as its first source.
        size, source_size = (_size(tensor) for tensor in (step_call.node, step_call.node.source(0)))
        parts = divide_up(minimum(size, maximum(source_size, 1)), GGML_VALUES_PER_ITEM)
        step_call.step["items"] = minimum(parts, minimum(threads * 2, MOST_GGML_ITEMS))
    with steps.work(module, "ggml") as (step_call, item, scratch):
        # ggml_compute_params: this part, the number of parts, the scratch memory's size and address, and no pool.
        parameters, step = stack(40), step_call.step
        parameters.store(from_scalars([item.to(I32), step["items"].to(I32)]))
        parameters.store(from_scalars([step_call.workspace["scratch_bytes"], scratch, item.like(0), item.like(0)]), 8)
        call(step["argument"], VOID, parameters, step["node"])


class _Worker:
    def __init__(self, isa: InstructionSet, program: Struct, thread: Value, threads: Value) -> None:
        self._isa, self._program, self._thread, self._threads = isa, program, thread, threads
        self._workspace = workspace = Struct(WORKSPACE, program["workspace"])
        self._scratch = workspace["scratch"] + thread * workspace["scratch_bytes"]

    def run(self) -> None:
        program, waits = self._program, Variable(0)
        with when(self._thread.equals(0)):
            self._start_from(program["first_step"])
        with repeat() as leave_if:
            finished = self._take_work()
            with when(finished > 0):
                waits.value = constant(I64, 0)
                with when(program.at("unfinished").atomic_add(finished * -1).equals(finished)):
                    self._start_from(program.at("step").atomic_load() + STEP.itemsize)
            leave_if(program.at("has_ended").atomic_load().differs(0))
            with when(finished.equals(0)):
                self._wait(waits.value)
                waits.value += 1
        with when(program.at("threads_gone").atomic_add(1).equals(self._threads - 1)):
            program["threads_gone"] = program["has_ended"] = 0  # Ready to run again.

    def _queue(self, thread: Value) -> Value:
        return self._workspace["queues"] + thread * QUEUE_BYTES

    def _work(self, step: Struct, item: Value) -> None:
        call(step["work"], VOID, step.address, self._workspace.address, item, self._scratch)

    def _start_from(self, first: Value) -> None:
        """Runs steps alone until one has several items, and shares those out."""
        program, address = self._program, Variable(first)
        with repeat() as leave_if:
            step, is_past_the_end = Struct(STEP, address.value), address.value.equals(program["end_step"])
            with when(is_past_the_end):
                program.at("has_ended").atomic_store(1)
            leave_if(is_past_the_end)
            call(step["begin"], VOID, step.address, self._workspace.address, self._threads)
            items = step["items"]
            with when(items > 1):
                program.at("step").atomic_store(step.address)
                program.at("unfinished").atomic_store(items)
                with loop(0, self._threads) as thread:
                    start, end = steps.share(items, thread, self._threads)
                    self._queue(thread).atomic_store(start + QUEUE_ZERO | end + QUEUE_ZERO << 32)
            leave_if(items > 1)
            with when(items.equals(1)):
                self._work(step, items.like(0))
            address.value += STEP.itemsize

    def _take_work(self) -> Value:
        """Empties every queue, its own first. Returns how many items it did, which all belong to one step."""
        finished = Variable(0)
        with loop(0, self._threads) as distance, repeat() as leave_if:
            queue, is_own = self._queue((self._thread + distance) % self._threads), distance.equals(0)
            leave_if(_is_empty(queue.atomic_load()))
            claimed = queue.atomic_add(select(is_own, queue.like(1), -1 << 32))
            leave_if(_is_empty(claimed))
            item = select(is_own, claimed & 0xFFFFFFFF, (claimed >> 32) - 1) - QUEUE_ZERO
            self._work(Struct(STEP, self._program.at("step").atomic_load()), item)
            finished.value += 1
        return finished.value

    def _wait(self, waits: Value) -> None:
        """Keeps memory busy meanwhile, with the start of this thread's share of the next weights."""
        address, offset = self._program.at("step").atomic_load(), waits * (LINES_PER_WAIT * CACHE_LINE)
        with when(address.differs(0) & (offset < PREFETCHED_WHILE_IDLE)):
            step = Struct(STEP, address)
            start, end = steps.share(step["next_weight_bytes"], self._thread, self._threads)
            with when(start + offset < end):
                for line in range(LINES_PER_WAIT):
                    (step["next_weights"] + start + offset).prefetch(line * CACHE_LINE)
        self._isa.pause()
        with when((waits > WAITS_BEFORE_YIELDING) & self._workspace["yield_cpu"].differs(0)):
            call(self._workspace["yield_cpu"], I32)


def _size(tensor: Tensor) -> Value:
    return tensor.ne[0] * tensor.ne[1] * tensor.ne[2] * tensor.ne[3]


def _is_empty(queue: Value) -> Value:
    return queue & 0xFFFFFFFF >= queue >> 32
