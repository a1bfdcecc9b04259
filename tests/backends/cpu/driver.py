"""Builds native/driver.cc, sends it calls, and checks what it answers."""

import dataclasses
import functools
import io
import os
import subprocess
import sysconfig
from pathlib import Path

import jax
import numpy as np

from jkernels._backends.cpu import library
from jkernels._backends.cpu.attention import ATTENTION
from jkernels._backends.cpu.fir import FFT
from jkernels._backends.cpu.igemm import IGEMM, WINOGRAD
from jkernels._core import source
from jkernels._core.kernel import Configuration
from jkernels._ops.conv.passes import Backward
from tests.backends.cpu import attention, between, bfloat16, inference, integers, sources
from tests.backends.cpu.cases import EDGES, FILTERS, PACKED, kernels_for, random_layers
from tests.backends.cpu.guards import FFT_TRIALS, WINOGRAD_TRIALS
from tests.cases import SHARED, assert_close, assert_matches_reference
from tests.epilogues import Fused

NATIVE = Path(__file__).parent / "native"
STEPS = ("bias", "scale", "bias", "bias", "divisor", "residual", "tanh")
TRIALS = inference.ALL + between.ALL + attention.ALL + sources.ALL + bfloat16.WIDENED


def build(folder, *definitions, source=NATIVE):
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    configure = ["-S", source, "-B", folder, "-GNinja", "-DCMAKE_BUILD_TYPE=Release"]
    for arguments in ([*configure, *definitions], ["--build", folder]):
        subprocess.run(["cmake", *arguments], check=True, env=env)
    return folder / "driver"


def encode(problem, kernel, arrays, isa="portable", tile=None):
    """A call as native/driver.cc reads it, and the types of its results."""
    arrays = {name: array.reshape(problem.shape(name)) for name, array in arrays.items()}
    request = kernel.request(
        problem, Configuration(kernel, isa, tile), source.grouped(problem.op, arrays)
    )
    operands, parts = request.operands, [f"{request.text(None)}\n".encode()]
    results = {name.rpartition(".")[2]: np.empty(*own) for name, own in request.types.items()}
    for buffers in (operands, results):
        for name, array in buffers.items():
            kind = (*library.TYPES, np.int32, bool, np.int8, np.uint8).index(array.dtype)
            is_sent = buffers is not results and name != "saved"
            parts.append(f"{name} {array.nbytes} {kind}\n".encode())
            parts.append(np.asarray(array).tobytes() * is_sent)
        parts.append(b"end 0 0\n")
    return b"".join(parts), results


def decode(output, results):
    return {
        name: np.frombuffer(output.read(like.nbytes), like.dtype).reshape(like.shape)
        for name, like in results.items()
    }


def training_step(case, kernel, trial=None, dot=None):
    """The bytes of its two calls, and the check of their output."""
    case = case.but(bias=False) if kernel is FFT else case  # It finds no dbias.
    (x, w, bias, dy), problem = trial.arrays if trial else case.draw(), case.problem("cpu")
    biases = {"bias": bias} if case.bias else {}
    packing = {"segment_positions": case.segment_positions} if problem.op.packed else {}
    _, steps = problem.op.epilogue.split_at_nonlinearity()
    if not steps.nonlinearity.saves_output(x.dtype):
        problem = problem.replace(results=("y", "derivative"))
    op = Backward(**{f.name: getattr(problem.op, f.name) for f in dataclasses.fields(Backward)})
    results = "dx", "dw", *["dbias"] * case.bias
    back = problem.replace(op=op.replace(epilogue=steps), results=results)
    forward, outputs = encode(problem, kernel, {"x": x, "w": w} | biases | packing, tile=dot)
    saved = {"saved": dy} if steps else {}  # only for its size
    backward, gradients = encode(
        back, kernel, {"dy": dy, "x": x, "w": w} | saved | packing, tile=dot
    )

    def check(output):
        y, found = decode(output, outputs)["y"], decode(output, gradients)
        dw = kernel.backward_weights(back, found["dw"], undo=True)
        if trial:
            trial.check(y, found["dx"], dw)
        else:
            assert_matches_reference(case, y, (found["dx"], dw, found.get("dbias")))

    return forward + backward, check


def with_every_step(case, kernel):
    fused, problem = Fused(case, STEPS), case.problem("cpu")
    arrays, _ = fused.draw()
    given, results = encode(problem.replace(op=fused.op), kernel, arrays)
    return given, lambda output: assert_close(decode(output, results)["y"], fused.expected(arrays))


def run(command, given=b""):
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def check_isas(driver, isas, cases, other_threads=()):
    calls = []
    for index, case in enumerate(cases):
        is_wide = case.dtype == "float64"  # and so has no epilogue
        case = case.but(bias=not is_wide, weight_dtype=None if is_wide else "float32")
        problem = case.problem("cpu")
        has_steps = index % 3 == 0 and not (problem.op.packed or is_wide)
        makers = [training_step, *[with_every_step] * has_steps]
        calls += [(case, k, *make(case, k)) for make in makers for k in kernels_for(problem)]
    check_calls(driver, isas, calls, other_threads)


def check_guards(driver, isas, every, other_threads=()):
    trials = [(t, WINOGRAD) for t in WINOGRAD_TRIALS] + [(t, FFT) for t in FFT_TRIALS]
    with jax.enable_x64():
        calls = [(t, kernel, *training_step(t.case, kernel, t)) for t, kernel in trials[::every]]
    check_calls(driver, isas, calls, other_threads)


def check_calls(driver, isas, calls, other_threads, first_threads="5"):
    given, outputs = b"".join(call[2] for call in calls), []
    for isa in isas:
        output = run([*driver, isa, first_threads], given)
        for threads in other_threads:
            assert output == run([*driver, isa, threads], given), "the threads changed a result"
        outputs.append(io.BytesIO(output))
    for case, kernel, _, check in calls:
        for isa, output in zip(isas, outputs, strict=True):
            try:
                check(output)
            except AssertionError as error:
                error.add_note(f"{kernel.name} in {isa}: {case!r}")
                raise
    assert not any(output.read() for output in outputs)


def check_trial(trial, results, output):
    found = decode(output, results)
    if "dw" in found:
        found["dw"] = trial.kernel.backward_weights(trial.problem, found["dw"], True)
    if trial.kernel is ATTENTION:
        found = trial.kernel.with_summed_biases(trial.problem, found)
    trial.check(found)


def check_inference(driver, isas, cases, other_threads=()):
    """Prepared weights depend on the width of the panels."""
    for panel in {library.load().isas[isa].panel for isa in isas}:
        own = [isa for isa in isas if library.load().isas[isa].panel == panel]
        trials = [case.trial(panel) for case in cases]
        calls = [encode(t.problem, t.kernel, t.arrays, own[0]) for t in trials]
        given = b"".join(call[0] for call in calls)
        for isa in own:
            output = run([*driver, isa, "5"], given)
            for threads in other_threads * (isa == isas[0]):
                assert output == run([*driver, isa, threads], given), "the threads changed a result"
            output = io.BytesIO(output)
            for case, trial, (_, results) in zip(cases, trials, calls, strict=True):
                try:
                    check_trial(trial, results, output)
                except AssertionError as error:
                    error.add_note(f"{isa}: {case!r}")
                    raise


def check_dots(driver, isas, every=1, other_threads=(), threads="5"):
    """Each entry of the table on the cases of its type, and the depthwise kernel for integers."""
    for isa in isas:
        calls = []
        for dot in (*names_of_dots(isa).split(), None):
            kernels = {None: ["depthwise"], "pairs": ["igemm", "winograd"]}.get(dot, ["igemm"])
            own = [case for case in integers.ALL if case.kernel in kernels]
            if dot and "bf" in dot:
                own = [bfloat16.Witness(), *bfloat16.ALL]
                for t in bfloat16.STRUCTURED[:: 2 * every]:
                    calls.append(((dot, t), IGEMM, *training_step(t.case, IGEMM, t, dot)))
            for case in own[::every]:
                trial = case.trial(library.load().isas[isa].panel)
                given, results = encode(trial.problem, trial.kernel, trial.arrays, isa, dot)
                check = functools.partial(check_trial, trial, results)
                calls.append(((dot, case), trial.kernel, given, check))
        check_calls(driver, [isa], calls, other_threads, threads)


def names_of_dots(isa):
    return " ".join(dot.name.decode() for dot in library.dots(isa))


def use_isas_of(driver, monkeypatch):
    """Returns their names."""
    rows = [*map(bytes.split, run(driver).splitlines())]
    isas = {name.decode(): library.Isa(name, 8, panel=int(panel)) for name, panel, *_ in rows}
    dots = {name.decode(): [*map(library.Dot, own)] for name, _, *own in rows}
    monkeypatch.setattr(library, "load", lambda: library.Library(isas))
    monkeypatch.setattr(library, "dots", dots.get)
    return [*isas]


def check_a_sample(driver, isas):
    """Of every kernel, for an emulator."""
    check_isas(driver, isas, SHARED + EDGES[::3] + PACKED[::3] + random_layers(4, 15))
    with jax.enable_x64():
        check_isas(driver, isas, FILTERS[1::3])
    check_guards(driver, isas, 31)
    check_inference(driver, isas, TRIALS[::5])
    check_dots(driver, isas, 3)
