"""Times filters on signals and images, through `accelerate`, beside plain JAX, SciPy and OpenCV."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
from jax import lax
from scipy import ndimage, signal

import jkernels as jk
from benchmarks import flags, harness, report
from benchmarks.with_jax import describe
from jkernels._tune.timing import median_seconds

TOLERANCES = {"float32": 1e-4, "float64": 1e-11}  # of the largest output
PEERS = ("jax", "scipy", "opencv")
SUITE = report.Suite("signals", {"filter": 17, "step": 7})

Function = Callable[[Any, Any], Any]


class Filter(NamedTuple):
    """Functions of x and w. The first of SciPy's, in float64, gives the expected result."""

    x: tuple[int, ...]
    w: tuple[int, ...]
    jax: Function
    scipy: list[Function]
    opencv: Function | None = None
    ours: Function | None = None  # if it is not `accelerate` of the first


def _filter2d(x: Any, w: Any) -> Any:
    import cv2

    return cv2.filter2D(x, -1, w[::-1, ::-1].copy(), borderType=cv2.BORDER_CONSTANT)


def _convolve(x: tuple[int, ...], w: tuple[int, ...]) -> Filter:
    def same(*functions: Any) -> list[Function]:
        return [functools.partial(function, mode="same") for function in functions]

    direct: list[Function] = [functools.partial(ndimage.convolve, mode="constant")]
    scipy = same(signal.oaconvolve, signal.fftconvolve) + direct * (int(np.prod(w)) < 300)
    if len(x) == 2:
        return Filter(x, w, same(jax.scipy.signal.convolve2d)[0], scipy, _filter2d)
    scipy += same(np.convolve) * (w[0] < 1000)
    return Filter(x, w, same(jnp.convolve)[0], scipy, lambda x, w: _filter2d(x[None], w[None])[0])


def _blur(x: tuple[int, ...], taps: int) -> Filter:
    def in_jax(x: Any, w: Any) -> Any:
        numbers, x = ("NHWC", "HWIO", "NHWC"), x[None]
        for kernel in ((taps, 1), (1, taps)):
            own = jnp.broadcast_to(w.reshape(*kernel, 1, 1), (*kernel, 1, 3))
            x = lax.conv_general_dilated(x, own, (1, 1), "SAME", None, None, numbers, 3)
        return x[0]

    def in_scipy(x: Any, w: Any) -> Any:
        for axis in (0, 1):
            x = ndimage.correlate1d(x, w, axis, mode="constant")
        return x

    def in_opencv(x: Any, w: Any) -> Any:
        import cv2

        return cv2.sepFilter2D(x, -1, w, w, borderType=cv2.BORDER_CONSTANT)

    return Filter(x, (taps,), in_jax, [in_scipy], in_opencv)


def _decimate(x: tuple[int, int], taps: int, step: int) -> Filter:
    def in_jax(x: Any, w: Any) -> Any:
        padding = [(taps - 1, taps - 1)]
        return lax.conv_general_dilated(x[:, None], w[None, None, ::-1], (step,), padding)[:, 0]

    return Filter(x, (taps,), in_jax, [lambda x, w: signal.upfirdn(w, x, down=step)])


def _bank(x: tuple[int, ...], w: tuple[int, ...]) -> Filter:
    """`vmap` over weights, on one x."""

    def in_jax(x: Any, w: Any) -> Any:
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))

    def in_numpy(x: Any, w: Any) -> Any:
        windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], (1, 2))
        return np.einsum("nhwcij,bijco->bnhwo", windows, w, optimize=True)

    return Filter(x, w, jax.vmap(in_jax, (None, 0)), [in_numpy], ours=jax.vmap(jk.conv, (None, 0)))


FILTERS = {
    **{f"convolve {n}": _convolve((2**20,), (n,)) for n in (9, 129, 1025, 4097, 65537)},
    **{f"convolve2d {n}x{n}": _convolve((512, 512), (n, n)) for n in (3, 15, 31)},
    "RGB blur 21": _blur((1080, 1920, 3), 21),
    "decimate 401/16": _decimate((4, 48000), 401, 16),
    "256 filters 1x1": _bank((8, 32, 32, 8), (256, 1, 1, 8, 1)),
    "64 filters 5x5": _bank((8, 64, 64, 3), (64, 5, 5, 3, 1)),
}


def measure(own: Filter, dtype: str, budget: float, peers: list[str]) -> dict[str, float]:
    """Each contender's median of three rounds, and for SciPy that of its fastest function."""
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype(dtype) for shape in (own.x, own.w))
    expected, arrays = own.scipy[0](np.float64(x), np.float64(w)), jax.device_put((x, w))

    def jitted(function: Function) -> Callable[[], Any]:
        compiled = jax.jit(function)
        return lambda: compiled(*arrays).block_until_ready()

    runs = [("jkernels", jitted(own.ours or jk.accelerate(own.jax)))]
    runs += [("jax", jitted(own.jax))] * (w.size < 10_000)  # With more it takes minutes.
    runs += [("scipy", functools.partial(function, x, w)) for function in own.scipy]
    runs += [("opencv", functools.partial(own.opencv, x, w))] if own.opencv else []
    runs = [(name, run) for name, run in runs if name in ("jkernels", *peers)]

    def contender(run: Callable[[], Any]) -> float:
        if not np.abs(run() - expected).max() <= TOLERANCES[dtype] * np.abs(expected).max():
            raise ArithmeticError("its result is wrong")
        time.sleep(0.02)  # The last one's threads spin for a while.
        return median_seconds(run, budget)

    contenders = {f"{n} {i}": functools.partial(contender, run) for i, (n, run) in enumerate(runs)}
    times = harness.race(dtype, contenders, ours=["jkernels 0"], slow=budget)
    return {key.split()[0]: times[key] for key in sorted(times, key=lambda key: -times[key])}


def main() -> None:
    parser = flags.parser("run signals", __doc__, seconds=0.05)
    add = parser.add_argument
    add("filters", nargs="*", type=str.lower, help="the starts of their names (default: all)")
    add("--peers", **flags.among(PEERS, "default: all", nargs="*", default=PEERS))
    options = parser.parse_args()
    names = [name for name in FILTERS if name.lower().startswith((*options.filters,) or "")]
    if not names:
        parser.error(f"no such filter; there are {', '.join(FILTERS)}")
    jax.config.update("jax_enable_x64", True)
    results = report.Report(SUITE, describe(), ["jkernels", *options.peers], options.output)
    for name, dtype in itertools.product(names, TOLERANCES):
        seconds = measure(FILTERS[name], dtype, options.seconds, options.peers)
        results.add({"filter": name, "step": dtype, "seconds": seconds})
    results.finish()


if __name__ == "__main__":
    main()
