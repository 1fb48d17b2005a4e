"""Fedlane works unpatched where there is an event loop, or no real standard output."""

import asyncio
import contextlib
import io

from jupyter_client.manager import start_new_kernel

from runtime import experiment
from runtime.processes import PATIENCE, PRELUDE, is_idle, is_running, wait_until, wait_until_busy


def test_running_event_loop_and_streams_without_descriptors(expected):
    async def train():
        return experiment.train()

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert asyncio.run(train()) == expected


def test_jupyter_kernel_trains_is_interrupted_and_restarts(expected, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=PATIENCE)

    def evaluate(code, expression):
        reply = client.execute(
            code, user_expressions={"it": expression}, reply=True, timeout=PATIENCE
        )
        return reply["content"]["user_expressions"]["it"]["data"]["text/plain"].strip("'")

    try:
        evaluate(PRELUDE + "backend = fl.backends.local(); fl.backends.set_default(backend)", "0")
        assert evaluate("", "train()") == expected
        worker = int(evaluate("process = build_process()", "backend.workers[0].pid"))

        client.execute("process.next(process.initialize(), long_clients())", stop_on_error=False)
        wait_until_busy(worker)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "KeyboardInterrupt"
        wait_until(lambda: is_idle(worker), 1)
        assert evaluate("", "train()") == expected
        assert is_running(worker)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    wait_until(lambda: not is_running(worker), 2)
