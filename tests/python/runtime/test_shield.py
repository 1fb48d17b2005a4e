"""A shielded call runs once, gives what it would have given, and loses no interrupt."""

import gc
import weakref

import pytest

from fedlane._src.runtime.shield import shielded
from runtime.processes import python, run


def test_an_error_is_raised_and_keeps_no_frame_alive():
    def fail():
        local = set()
        try:
            shielded(int, "x", base=10)
        except ValueError:
            return weakref.ref(local)
        pytest.fail("the error was lost")

    gc.disable()
    try:
        assert fail()() is None
    finally:
        gc.enable()


def test_interrupts_at_random_moments_repeat_no_call_and_strand_no_thread():
    code = """
    import _thread, gc, itertools, random
    from fedlane._src.runtime.shield import shielded
    from runtime.processes import wait_until
    random.seed(0)
    gc.disable()  # A finalizer would swallow an interrupt.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    numbers, calls, threads = itertools.count(), [], _thread._count()
    for _ in range(2000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            while True:  # A lost interrupt would never end it.
                shielded(calls.append, next(numbers))
        except KeyboardInterrupt:
            pass
    wait_until(lambda: _thread._count() == threads)
    print(len(calls) == len(set(calls)) > 0)
    """
    result = run(*python(code))
    assert result.stdout.strip() == "True", result.stderr
