"""The C++ kernels outside XLA: under AddressSanitizer, and on emulated processors."""

import platform
import shutil

import jax
import pytest

from tests.backends.cpu.cases import EDGES, FILTERS, LARGE, PACKED, random_layers
from tests.backends.cpu.driver import (
    NATIVE,
    TRIALS,
    build,
    check_a_sample,
    check_dots,
    check_guards,
    check_inference,
    check_isas,
    names_of_dots,
    use_isas_of,
)
from tests.cases import GENERAL, SHARED

pytestmark = pytest.mark.host


@pytest.mark.build
def test_with_clang_under_address_sanitizer(tmp_path, require, monkeypatch):
    require(shutil.which("clang++"), "clang and libclang-rt-dev")
    monkeypatch.setenv("CXX", "clang++")
    # Fresh scratch is all NaN, so that a result which depends on it shows.
    monkeypatch.setenv("ASAN_OPTIONS", "max_malloc_fill_size=100000000:malloc_fill_byte=255")
    # Checks by call compile three times as fast as checks in line.
    flags = "-Og -fsanitize=address -fsanitize-address-outline-instrumentation -DJK_EXACT_SCRATCH"
    options = "-DCMAKE_BUILD_TYPE=None", "-DSKIPPED_ISAS=avx512;portable"  # "wide" stands in.
    driver = build(tmp_path, *options, f"-DCMAKE_CXX_FLAGS={flags}")
    names = use_isas_of([driver], monkeypatch)
    assert "wide" in names
    check_isas([driver], names, SHARED + GENERAL + EDGES + PACKED + random_layers(3, 40))
    with jax.enable_x64():
        check_isas([driver], names, FILTERS, other_threads=["1"])
    check_isas([driver], names[:1], LARGE, other_threads=["1", "16"])
    check_guards([driver], ["wide"], 7, other_threads=["1", "16"])
    check_inference([driver], names, TRIALS, other_threads=("1", "16"))
    assert names_of_dots("wide") == "dpbf16 vnni pairs amx_bf16 amx_int8"
    check_dots([driver], ["wide"], other_threads=["1"])
    check_dots([driver], [name for name in names if name != "wide"])


@pytest.mark.build
@pytest.mark.skipif(platform.machine() != "x86_64", reason="an Arm processor runs NEON itself")
def test_neon_under_qemu(tmp_path, require, monkeypatch):
    compiler, qemu = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    require(compiler and qemu, "g++-aarch64-linux-gnu and qemu-user")
    driver = build(
        tmp_path,
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_CXX_COMPILER={compiler}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        "-DSKIPPED_ISAS=wide;portable",
        "-DCMAKE_BUILD_TYPE=None",
        "-DCMAKE_CXX_FLAGS=-O1",
    )
    assert use_isas_of([qemu, driver], monkeypatch)[0] == "neon"
    assert set(names_of_dots("neon").split()) == {"bfdot", "sdot", "pairs"}
    check_a_sample([qemu, driver], ["neon"])


@pytest.mark.bochs
def test_avx512_and_amx_under_bochs(tmp_path, monkeypatch):
    driver = [
        NATIVE / "under-bochs",
        build(tmp_path, "-DCMAKE_EXE_LINKER_FLAGS=-static", "-DSKIPPED_ISAS=wide;portable"),
    ]
    assert use_isas_of(driver, monkeypatch)[0] == "avx512"
    assert names_of_dots("avx512") == "amx_bf16 amx_int8 vnni pairs dpbf16"
    check_dots(driver, ["avx512"], 3, threads="1")
    check_isas(driver, ["avx512"], SHARED + EDGES[::3] + GENERAL[::3])
    check_inference(driver, ["avx512"], TRIALS[::3])
