"""Builds for the systems that are not this one. Needs --cross."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.backends.cpu.driver import NATIVE, build, check_a_sample, run, use_isas_of

pytestmark = [pytest.mark.host, pytest.mark.cross]

ROOT = NATIVE.parents[3]
ENTRY_POINTS = {
    name
    for path in (ROOT / "csrc/ffi").glob("*.cc")
    for name in re.findall(r"JK_EXPORT .*?(jkernels_\w+)\(", path.read_text())
}
TARGETS = {"Darwin": "aarch64-macos", "Windows": "x86_64-windows-gnu"}


@pytest.fixture
def tool(require):
    def find(name):
        """Debian puts the version in the names of LLVM's."""
        found = shutil.which(f"{name}-19") or shutil.which(name)
        require(found, name)
        return found

    return find


def script(path, command):
    path.write_text(f"#!/bin/bash\nexec {sys.executable} -m ziglang {command}\n")
    path.chmod(0o755)
    return path


def with_zig(folder, system):
    """CMake's definitions. Zig takes a processor's name where Clang takes an architecture's."""
    compiler = f'c++ -target {TARGETS[system]} "${{@/-march=armv8.2-a/-mcpu=apple_m1}}"'
    commands = {"CXX_COMPILER": compiler, "AR": 'ar "$@"', "RANLIB": 'ranlib "$@"'}
    tools = (f"-DCMAKE_{name}={script(folder / name, own)}" for name, own in commands.items())
    return [f"-DCMAKE_SYSTEM_NAME={system}", *tools]


def library(folder, *definitions):
    build(folder, *definitions, f"-DPython_EXECUTABLE={sys.executable}", source=ROOT / "csrc")
    return folder / "libjkernels.so"


def entry_points(*command):
    return set(re.findall(r"jkernels_\w+", run(command).decode()))


def inner_loops(tool, path, function, instruction):
    """In each such function, the loop with no branch that has the most of the instruction."""
    text = run([tool("llvm-objdump"), "-dC", "--no-show-raw-insn", "--mattr=+all", path]).decode()
    for body in text.split("\n\n"):
        if not re.search(function, body.partition("\n")[0]):
            continue
        lines = re.findall(r"(?m)^ *(\w+): +\t([^<;/\n]*)", body)
        places, loops = {int(at, 16): n for n, (at, _) in enumerate(lines)}, []
        for end, (_, line) in enumerate(lines):
            if jump := re.match(r"(?:b\.\w+|[ct]bn?z)\t.*0x(\w+) $", line):
                loops.append([own for _, own in lines[places[int(jump[1], 16)] : end]])
        loops = [own for own in loops if not any("0x" in n and n.endswith(" ") for n in own)]
        yield max(loops, key=lambda own: sum(line.startswith(instruction) for line in own))


def share_of_peak(tool, loop, instruction, core):
    """By llvm-mca: the time of the loop's multiply-adds alone, over its own."""

    def cycles(lines):
        command = [tool("llvm-mca"), "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"]
        return int(re.search(rb"Total Cycles: +(\d+)", run(command, "\n".join(lines).encode()))[1])

    return cycles(line for line in loop if line.startswith(instruction)) / cycles([*loop, "b.ne ."])


def check_neon_loops(tool, path, cores):
    for function, instruction in [
        (r"neon::IgemmBands<.*MultiplyAdd, 6>", "fmla"),
        (r"neon::WgradBands<.*MultiplyAdd, 4, 6>", "fmla"),
        (r"neon::IgemmBands<.*Sdot, 6>", "sdot"),
    ]:
        (loop,) = inner_loops(tool, path, function, instruction)
        assert sum(line.startswith(instruction) for line in loop) >= 48, function
        assert not [line for line in loop if re.search(r"\[(sp|x29)\b", line)], "it spills"
        shares = {core: share_of_peak(tool, loop, instruction, core) for core in cores}
        print(function, {core: f"{share:.0%}" for core, share in shares.items()})
        assert min(shares.values()) >= 0.9, function


def test_macos_links_and_its_gemm_is_near_the_peak(tmp_path, tool):
    path = library(tmp_path, *with_zig(tmp_path, "Darwin"))
    assert entry_points(tool("llvm-nm"), "--extern-only", "--defined-only", path) == ENTRY_POINTS
    assert re.findall(r"JK_DOT\((\w+), neon", (tmp_path / "dots.inc").read_text()) == [
        "bfdot",
        "sdot",
        "pairs",
    ]
    check_neon_loops(tool, path, ["apple-m1"])


def test_linux_on_arm_links_and_its_gemm_is_near_the_peak(tmp_path, tool):
    compiler = f"-DCMAKE_CXX_COMPILER={tool('aarch64-linux-gnu-g++')}"
    path = library(tmp_path, "-DCMAKE_SYSTEM_NAME=Linux", compiler)
    assert entry_points(tool("llvm-nm"), "--dynamic", "--defined-only", path) == ENTRY_POINTS
    check_neon_loops(tool, path, ["neoverse-n1", "neoverse-v1", "neoverse-v2"])


def test_windows_links(tmp_path, tool):
    path = library(tmp_path, *with_zig(tmp_path, "Windows"))
    assert entry_points(tool("llvm-readobj"), "--coff-exports", path) == ENTRY_POINTS


def test_clang_cl_compiles_the_kernels(tmp_path, tool):
    """With MinGW's headers in place of Microsoft's, and so with nothing to link to."""
    (tmp_path / "empty.cc").touch()
    shows = script(tmp_path / "shows", f"c++ -target {TARGETS['Windows']} -v -E empty.cc 2>&1")
    words = subprocess.check_output(shows, cwd=tmp_path, text=True)
    flags = [f"-imsvc{own}" for own in re.findall(r" -isystem (\S+)", words)]
    flags += [f"-D{own}" for own in re.findall(r" -D (\S+)", words)]
    flags += ["-D_LIBCPP_NO_VCRUNTIME", "-D__MINGW32__", "-fgnuc-version=4.2.1"]
    command = f'clang --driver-mode=cl --target=x86_64-pc-windows-msvc {" ".join(flags)} "$@"'
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(own CXX)\n"
        f"include({ROOT}/csrc/kernels.cmake)\n"
    )
    build(
        tmp_path / "build",
        "-DCMAKE_SYSTEM_NAME=Windows",
        f"-DCMAKE_CXX_COMPILER={script(tmp_path / 'clang-cl', command)}",
        f"-DCMAKE_AR={tool('llvm-lib')}",
        f"-DCMAKE_RC_COMPILER={tool('llvm-rc')}",
        "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY",
        source=tmp_path,
    )
    assert b"kMicrokernels@avx512" in run([tool("llvm-nm"), tmp_path / "build/kernels.lib"])
    assert "JK_DOT(amx_bf16, avx512)" in (tmp_path / "build/dots.inc").read_text()


def test_windows_under_wine(tmp_path, tool, monkeypatch):
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    program = build(tmp_path, *with_zig(tmp_path, "Windows"), "-DSKIPPED_ISAS=wide")
    driver = [tool("wine"), program.with_suffix(".exe")]
    isas = use_isas_of(driver, monkeypatch)
    assert isas[-1] == "portable"
    check_a_sample(driver, isas)


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("linux", "manylinux_x86_64 manylinux_aarch64"),
        ("macos", "macosx_arm64"),
        ("windows", "win_amd64"),
    ],
)
def test_cibuildwheel_makes_one_wheel_for_each_system(system, expected):
    command = [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", "--platform"]
    found = run([*command, system, "--archs", "all", ROOT]).decode().split()
    assert [name.partition("-")[2] for name in found] == expected.split()
