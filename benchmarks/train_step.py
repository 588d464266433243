"""Times the adversarial training step beside PyTorch with timm, alternating in one run.

    python benchmarks/train_step.py [CASE ...] [--rounds 3] [--batch-size N]

Both sides run PGD-10, the loss, clipping and SGD on the same model, batch and cores or accelerator.
Each setting has a process of its own, so that its peak memory is its own. The baseline is the
fastest of PyTorch's: eager or compiled, in float32 or bfloat16. On a TPU there is none.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple


class Case(NamedTuple):
    model: str
    image_size: int
    patch_size: int
    batch_size: int  # on a CPU, for a step of a few seconds
    accelerator_batch_size: int


CASES = {
    "deit_tiny_32": Case("deit_tiny", 32, 4, 32, 512),
    "vit_base_32": Case("vit_base", 32, 4, 4, 256),
    "deit_small_224": Case("deit_small", 224, 16, 4, 128),
    "swin_tiny_224": Case("swin_tiny", 224, 4, 4, 128),
    "resnet50_32": Case("resnet50", 32, 0, 32, 512),
    "vit_base_224": Case("vit_base", 224, 16, 0, 128),  # on accelerators only
}
# The method, and the warm-up's p.
STEPS = [("at", 0.0), ("at", 0.9), ("trades", 0.0), ("trades", 0.9)]


class Contender:
    """Calls functions of `step_jax` or `step_torch`, in a process that imports only that one."""

    def __init__(self, module: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(module, theirs))
        self._process.start()
        theirs.close()

    def __call__(self, function: str, *arguments: Any) -> Any:
        self._pipe.send((function, arguments))
        return self._pipe.recv()

    def seconds(self, method: str, p: float) -> float:
        started = time.perf_counter()
        loss = self("step", method, p)
        if not 0 <= loss < 1e6:
            raise FloatingPointError(f"The loss is {loss}, so the timing means nothing.")
        return time.perf_counter() - started

    def close(self) -> None:
        self._pipe.close()
        self._process.join()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(module: str, pipe: Any) -> None:
    functions = importlib.import_module(module)
    with contextlib.suppress(EOFError):
        while True:
            name, arguments = pipe.recv()
            pipe.send(getattr(functions, name)(*arguments))


def measure_machine() -> tuple[str, float, list[str]]:
    """The platform, its matmul peak in FLOP/s, and the precisions that PyTorch might win with."""
    with contextlib.closing(Contender("step_jax")) as ours:
        platform, description = ours("describe")
        peaks = {"JAX": ours("matmul_peaks")}
    if platform != "tpu":
        with contextlib.closing(Contender("step_torch")) as theirs:
            description += ", " + theirs("describe")
            peaks["PyTorch"] = theirs("matmul_peaks")
    print(description)
    for library, rates in peaks.items():
        print(
            f"Matmul peak, {library}:", ", ".join(f"{k} {v / 1e9:,.0f}" for k, v in rates.items())
        )
    theirs = peaks.get("PyTorch", {})
    precisions = [name for name, rate in theirs.items() if rate > max(theirs.values()) / 3]
    print(f"In GFLOP/s. PyTorch is timed in: {', '.join(precisions) or 'nothing'}.\n")
    return platform, max(rate for rates in peaks.values() for rate in rates.values()), precisions


def race(case: Case, precisions: list[str], rounds: int, peak: float) -> Iterator[list[str]]:
    settings = {"ours": ("step_jax",)} | {
        f"{mode}, {precision}": ("step_torch", precision, mode == "compiled")
        for precision in precisions
        for mode in ("eager", "compiled")
    }
    steps = [(method, p) for method, p in STEPS if not (p and case.model.startswith("resnet"))]
    with contextlib.ExitStack() as stack:
        sides, first = {}, {}
        for name, (module, *options) in settings.items():
            sides[name] = stack.enter_context(contextlib.closing(Contender(module)))
            sides[name]("set_up", *case[:4], *options)
            first[name] = {method: sides[name].seconds(method, 0.0) for method in dict(STEPS)}
        for method, p in steps:  # An accelerator has another program for the warm-up.
            sides["ours"]("compile_for", method, p)
        # A compiled graph cannot drop a branch, so its time after the warm-up stands for both.
        runs = [(n, m, p) for m, p in steps for n in sides if not (p and n.startswith("compiled"))]
        times = [{run: sides[run[0]].seconds(*run[1:]) for run in runs} for _ in range(rounds)]
        memory = {name: side("peak_bytes") / 2**30 for name, side in sides.items()}
        rivals = list(sides)[1:]
        flops = {m: sides[rivals[0]]("flops", m) if rivals else 0 for m in dict(STEPS)}

    def median(name: str, method: str, p: float) -> float:
        run = (name, method, p) if (name, method, p) in runs else (name, method, 0.0)
        return statistics.median(one[run] for one in times)

    for method, p in steps:
        best = min(rivals, key=lambda name: median(name, method, p), default=None)
        shown = ["ours", best] if best else ["ours"]
        seconds = [median(name, method, p) for name in shown]
        own = [one["ours", method, p] for one in times]
        yield [
            method.upper(),
            f"{p:g}",
            " / ".join(f"{case.batch_size / s:.3g}" for s in seconds),
            f"**{seconds[-1] / seconds[0]:.2f}×**" if best else "",
            f"{(max(own) - min(own)) / seconds[0]:.0%}",
            best or "",
            "" if p else " / ".join(f"{flops[method] / s / peak:.0%}" for s in seconds),
            ""
            if p
            else " / ".join(
                f"{max(0, first[n][method] - s):.0f}" for n, s in zip(shown, seconds, strict=True)
            ),
            " / ".join(f"{memory[name]:.1f}" for name in shown),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int)
    options = parser.parse_args()
    platform, peak, precisions = measure_machine()
    print("Pairs are ours / PyTorch's. Shares of the peak count PyTorch's FLOPs for both.\n")
    columns = "Case|Batch|Method|p|Images/s|Speed|Our range|PyTorch's best|Of peak|Compiling, s|GiB"
    print(f"| {columns.replace('|', ' | ')} |\n|---|--:|---|--:|--:|--:|--:|---|--:|--:|--:|")
    for name in options.cases or CASES:
        case = CASES[name]
        size = case.batch_size if platform == "cpu" else case.accelerator_batch_size
        if size := options.batch_size or size:
            for cells in race(case._replace(batch_size=size), precisions, options.rounds, peak):
                print("| " + " | ".join([name, str(size), *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
