"""How many threads a pass gets while other programs come and go. The times are made up."""

from contextlib import nullcontext
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from specdec_cli.llama.cpu.governor import FIRST_PATIENCE, MOST_PATIENCE, WINDOW, Governor, governor_for
from specdec_cli.llama.library import llama_cpp
from tests.tiny_zoo import letters

PASS = 0.125  # Seconds. Each is a window of its own.


def seems_idle():
    """As in a container whose quota is used up, on a host with CPUs to spare."""
    return 1.0


def simulate(governor, free_cores, seconds):
    """Returns the threads of each pass."""
    threads = []
    for _ in range(round(seconds / PASS)):
        threads.append(governor.threads)
        governor.observe(PASS, PASS * min(governor.threads, free_cores))
    return threads


def waits(threads):
    """The seconds of each stretch on one thread."""
    return [len(list(run)) * PASS for count, run in groupby(threads) if count == 1]


@pytest.mark.parametrize("most", [1, 2, 16])
def test_a_quiet_machine_keeps_every_thread(most):
    assert set(simulate(Governor(most, seems_idle), most - 0.1, 30)) == {most}


@pytest.mark.parametrize(
    ("most", "free_cores", "kept"), [(2, 1.5, 1), (2, 0.4, 1), (8, 5.9, 6), (8, 3.2, 3), (1, 0.3, 1)]
)
def test_a_busy_machine_gets_as_many_threads_as_it_has_free_cores(most, free_cores, kept):
    threads = simulate(Governor(most, seems_idle), free_cores, 120)
    assert threads[1] == kept and threads.count(kept) > 0.95 * len(threads)


def test_short_passes_are_judged_together():
    governor = Governor(2, seems_idle)
    governor.observe(0.3 * WINDOW, 0)  # The system has not yet accounted for it.
    assert governor.threads == 2
    governor.observe(0.8 * WINDOW, 2.2 * WINDOW)
    assert governor.threads == 2
    for _ in range(4):
        governor.observe(0.3 * WINDOW, 0.3 * WINDOW)
    assert governor.threads == 1


def test_all_the_threads_are_tried_less_and_less_often_up_to_a_limit():
    *whole, _ = waits(simulate(Governor(2, seems_idle), 1.5, 60))
    assert whole == [min(FIRST_PATIENCE * 2**turn, MOST_PATIENCE) for turn in range(len(whole))]
    assert whole[-2:] == [MOST_PATIENCE] * 2


def test_the_threads_come_back_and_a_long_calm_is_met_with_fresh_patience():
    governor = Governor(2, seems_idle)
    simulate(governor, 1.5, 60)
    calm = simulate(governor, 2, 30)
    assert sum(waits(calm)) <= MOST_PATIENCE and calm[-1] == 2
    assert waits(simulate(governor, 1.5, 5))[0] == FIRST_PATIENCE


def test_no_thread_is_added_until_a_cpu_is_idle():
    idle = [0.1]
    governor = Governor(2, lambda: idle[0])
    assert simulate(governor, 1.5, 60).count(2) == 1
    idle[0] = 0.9
    assert simulate(governor, 2, 1)[1:] == [2] * 7


def test_models_on_the_same_threads_share_a_governor():
    assert governor_for(3) is governor_for(3) is not governor_for(4)


@pytest.mark.parametrize(
    ("kernels", "cache_type", "threads"), [("specdec", "f16", 1), ("specdec", "q8_0", 2), ("llama.cpp", "f16", 2)]
)
def test_a_model_obeys_only_where_fewer_threads_can_change_no_bit(rewritable, kernels, cache_type, threads):
    model, prompt = rewritable(threads=2, cache_type=cache_type, kernels=kernels), list(letters(40).encode())
    model.context._governor = SimpleNamespace(threads=1, watching=nullcontext)
    first, second = (model.prefill(prompt, lambda amount: None).copy() for _ in range(2))
    assert llama_cpp.llama_n_threads_batch(model.context.handle) == threads and np.array_equal(first, second)


def test_a_host_that_takes_a_share_of_every_core_does_not_cost_more_and_more_threads():
    governor, threads = Governor(64, seems_idle), []
    for _ in range(500):
        governor.observe(PASS, PASS * 0.95 * governor.threads)
        threads.append(governor.threads)
    assert min(threads) >= 60
