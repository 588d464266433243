import contextlib
import heapq
import logging
import pty
import re
import subprocess
import sys
import termios
import threading
import types

import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.runtime import compile_clock, console

SPLIT = """
import os, jax
from robust_vit_jax.cli.process import tune_for_cpu
from robust_vit_jax.models.catalog import NETWORKS

os.cpu_count = lambda: 2
for batch_size, model, flags in [
    (64, "vit_base", ""),
    (63, "vit", ""),
    (64, "vit", "--xla_force_host_platform_device_count=4"),
    (64, "deit_small", ""),
]:
    os.environ["XLA_FLAGS"] = flags
    tune_for_cpu(batch_size, NETWORKS[model])
    print(jax.config.values["jax_num_cpu_devices"] == 2, "timeout" in os.environ["XLA_FLAGS"])
print(jax.device_count())
"""


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with only a CPU")
def test_the_cpu_is_split_unless_the_model_the_batch_or_the_user_says_otherwise():
    output = subprocess.check_output([sys.executable, "-c", SPLIT], text=True)
    assert output.splitlines() == ["False False"] * 3 + ["True True", "2"]


def show_progress(monkeypatch, **options):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with contextlib.closing(console.Progress("Training", 50, "steps", 20, **options)) as progress:
        for step in range(20, 50):
            progress.advance(1, 16, f"loss {step}")


def test_a_terminal_gets_a_bar(monkeypatch):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        show_progress(monkeypatch)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):  # The text may come in pieces, and an error ends it.
            shown += chunk
    assert re.search(r"\rTraining: 100%\|.+\| 50/50 steps, .* images/s, loss 49", shown.decode())


@pytest.mark.parametrize(("seconds", "steps"), [(1e6, [20, 50]), (0, range(20, 51))])
def test_a_log_file_gets_a_line_at_each_interval_and_at_both_ends(
    monkeypatch, capsys, seconds, steps
):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", seconds)
    show_progress(monkeypatch)
    *lines, _ = capsys.readouterr().err.split("\n")
    assert [line.partition(",")[0] for line in lines] == [f"Training: {n}/50 steps" for n in steps]
    assert all(line.isprintable() for line in lines)
    assert lines[-1].endswith("loss 49")


def times_left(monkeypatch, capsys, ends, costs, **options):
    """Finishes each image at its time. Returns the seconds left that were shown at each end."""
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(console, "time", clock)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with contextlib.closing(console.Progress("A", len(ends), "images", **options)) as progress:
        for turn in np.argsort(ends, kind="stable").tolist():
            clock.monotonic = lambda turn=turn: ends[turn]
            progress.finish_images([costs[turn]], [turn])
    shown = [re.search(r"(\d+):(\d+) left", line) for line in capsys.readouterr().err.splitlines()]
    return [60 * int(found[1]) + int(found[2]) if found else None for found in shown[1:]]


def test_the_time_left_waits_for_a_steady_pace_and_leaves_out_compiling(monkeypatch, capsys):
    shown = times_left(monkeypatch, capsys, 500 + 2 * np.arange(8), [1] * 8)
    assert shown[:3] == [None] * 3
    assert shown[3:] == pytest.approx([8, 6, 4, 2, None], abs=1)


@pytest.mark.parametrize("most", [150, 10**6])
def test_the_time_left_allows_for_a_few_slow_images_at_the_end(monkeypatch, capsys, most):
    costs, free, ends = np.tile([4] * 19 + [40], 50), [0] * 64, []
    for cost in costs:
        ends.append(heapq.heappop(free) + cost)
        heapq.heappush(free, ends[-1])
    shown = times_left(monkeypatch, capsys, ends, costs, slots=64, most=most)
    ends = np.sort(ends)
    pairs = [(left, ends[-1] - end) for left, end in zip(shown, ends, strict=True) if left]
    assert len(pairs) > 200
    estimates, truths = np.array(pairs).T
    np.testing.assert_allclose(estimates, truths, rtol=0.25)
    assert shown[-63:] == [None] * 63


@pytest.fixture
def clock(monkeypatch):
    """A clock that only `wait` moves, which also does what the threads would do in that time."""
    state, watchers = types.SimpleNamespace(now=0), []

    @contextlib.contextmanager
    def every_second(function):
        watchers.append(function)
        yield
        watchers.remove(function)

    def wait(seconds):
        for _ in range(seconds):
            state.now += 1
            for function in watchers:
                function()

    def compile_for(seconds):
        """Has JAX trace, lower and compile a new function, whose tracing takes that long."""
        jax.jit(lambda x: wait(seconds) or jax.jit(lambda y: y)(x)).lower(0.0).compile()

    for module in (console, compile_clock):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(console, "_every_second", every_second)
    monkeypatch.setattr(console, "_COMPILING", compile_clock.CompileClock())
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    return types.SimpleNamespace(wait=wait, compile_for=compile_for)


def test_only_a_long_compilation_gets_lines_and_they_grow_rarer(clock, capsys):
    with console.announcing_compilations(), console.announcing_compilations():
        for _ in range(3):
            clock.compile_for(4)
            clock.wait(100)
        assert not capsys.readouterr().err
        clock.compile_for(3600)
        lines = capsys.readouterr().err.splitlines()
        assert lines[:3] == [f"Compiling, for {t} so far." for t in ("00:05", "00:35", "01:10")]
        assert len(lines) < 12
        clock.wait(1000)
        for _ in range(8):  # As for the attacks of an ensemble.
            clock.compile_for(6)
            clock.wait(1)
        assert len(capsys.readouterr().err.splitlines()) == 2
    clock.compile_for(10)
    assert not console._COMPILING.is_listening
    assert console._COMPILING.seconds() == 12 + 3600 + 48


def test_an_evaluation_tells_of_a_long_compilation_while_it_lasts(clock, capsys):
    def model(x):
        if isinstance(x, jax.core.Tracer):
            clock.wait(6)
            seen.append(capsys.readouterr().err)
        return x.reshape(len(x), -1)

    seen = []
    rv.evaluate(model, np.eye(2).reshape(2, 1, 2, 1), np.arange(2), eps=0.1, attacks="")
    assert "Compiling, for 00:05 so far." in seen[0]


def test_neither_starting_up_nor_a_later_compilation_spoils_the_figures(clock, capsys):
    progress = console.Progress("A", 10, "steps")
    with console.announcing_compilations(), contextlib.closing(progress):
        clock.wait(20)
        for step in range(6):
            clock.compile_for(300 if step in (0, 2) else 0)
            clock.wait(2)
            progress.advance(1, 16)
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("A")] == [
        *(f"A: {step}/10 steps" for step in range(4)),
        *(f"A: {step}/10 steps, 00:{20 - 2 * step:02} left, 8.0 images/s" for step in (4, 5, 6)),
    ]


@pytest.mark.parametrize("live", [False, True])
def test_a_silence_is_broken_without_the_stale_time_left(clock, capsys, monkeypatch, live):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: live)
    with contextlib.closing(console.Progress("A", 100, "images")) as progress:
        for _ in range(5):
            clock.wait(4)
            progress.advance(1, 1)
        assert "still" not in capsys.readouterr().err
        clock.wait(600)
        shown = capsys.readouterr().err
    times = re.findall(r"5/100 images, still working after (\d+:\d+)", shown)
    assert "left" not in shown
    if live:
        assert (times[0], times[-1], shown.count("\n")) == ("00:25", "10:20", 0)
    else:
        assert times == ["00:50", "01:20", "02:20", "04:20", "08:20"]


def test_the_watching_thread_calls_and_then_ends():
    before, called = set(threading.enumerate()), threading.Event()
    with console._every_second(called.set):
        assert called.wait(60)
    assert set(threading.enumerate()) <= before


def test_progress_is_hidden_by_its_caller_or_by_the_loggers_level(monkeypatch, capsys, caplog):
    show_progress(monkeypatch, shown=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with caplog.at_level(logging.WARNING, "robust_vit_jax"):
        show_progress(monkeypatch)
    assert not capsys.readouterr().err
