"""Kernels that this machine cannot run must give the bits of the portable ones, whose values the
tests of the CPU back end check. probe.cpp is built for each, and emulated.
"""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parent.parent / "native"
COMMON = ["-std=c++20", "-ffp-contract=off", "-fno-math-errno", "-pthread", f"-I{NATIVE}"]
RUNTIME = [path for path in NATIVE.glob("runtime/*.cpp") if path.stem != "instruction_sets"]

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulation is set up for x86-64"),
]


@pytest.fixture(scope="module", autouse=True)
def generated_header(tmp_path_factory):
    folder = tmp_path_factory.mktemp("include")
    subprocess.run([sys.executable, NATIVE / "list_weight_types.py", folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPATH", str(folder))
        yield


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def kernels(compiler, folder, isa, *flags):
    """Both kernel sources as one object."""
    output = folder / f"{isa}.o"
    layer = f"-DTREADLE_ISA={isa}", f'-DTREADLE_LAYER="kernels/vector/{isa}.h"'
    sources = "-include", NATIVE / "kernels/strips.cpp", NATIVE / "kernels/kernels.cpp"
    subprocess.run([compiler, *COMMON, *layer, *flags, "-c", *sources, "-o", output], check=True)
    return output


def link(compiler, folder, *inputs):
    output = folder / "probe"
    subprocess.run([compiler, *COMMON, HERE / "probe.cpp", *inputs, "-o", output], check=True)
    return output


def results(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    needs("g++")
    folder = tmp_path_factory.mktemp("runtime")
    subprocess.run(["g++", *COMMON, "-c", *RUNTIME], cwd=folder, check=True)
    return list(folder.glob("*.o"))


@pytest.fixture(scope="module")
def expected(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("portable")
    portable = kernels("g++", folder, "portable", "-O1")
    lines = results(link("g++", folder, "-DPROBE_ISA=portable", portable, *runtime), "1")[1:]
    assert len(set(lines)) > 200
    return lines


@pytest.mark.parametrize("isa", ["avxvnni", "avx512bw", "avx512"])
def test_x86_kernels_through_simde(isa, runtime, expected, tmp_path):
    if not Path("/usr/include/simde").exists():
        pytest.skip("needs libsimde-dev")
    emulation = f'-DTREADLE_EMULATED="{HERE / "emulated_x86.h"}"'
    emulated = kernels("g++", tmp_path, isa, "-Og", "-mavx2", "-mfma", "-mf16c", "-w", emulation)
    probe = link("g++", tmp_path, f"-DPROBE_ISA={isa}", emulated, *runtime)
    assert results(probe, "3")[1:] == expected


def test_arm_kernels_under_qemu(expected, tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    needs(compiler, "qemu-aarch64")
    strict = "-Wall", "-Wextra", "-Werror"
    rolled = "-DTREADLE_PLAIN_LOOPS"  # unrolled tiles take minutes to compile
    portable = kernels(compiler, tmp_path, "portable", "-O1", *strict)

    def part(source, layer, features):
        output = tmp_path / f"{source}_{layer}.o"
        names = "-DTREADLE_ISA=neon", f'-DTREADLE_LAYER="kernels/vector/{layer}.h"'
        flags = *COMMON, *names, "-Og", f"-march=armv8.2-a+{features}", rolled, *strict
        command = compiler, *flags, "-c", NATIVE / f"kernels/{source}.cpp", "-o", output
        subprocess.run(command, check=True)
        return output

    # i8mm differs only in strips.cpp. So it borrows NEON's ops and name, which saves a compilation.
    (tmp_path / "borrowed.cpp").write_text("""
        #include "kernels/kernels.h"
        namespace treadle::neon { extern const Kernels kKernels; }
        namespace treadle::i8mm { extern const Kernels kKernels = neon::kKernels; }
    """)
    sources = HERE / "probe.cpp", *NATIVE.glob("runtime/*.cpp"), tmp_path / "borrowed.cpp"
    subprocess.run([compiler, *COMMON, "-c", *sources], cwd=tmp_path, check=True)
    shared = [tmp_path / f"{source.stem}.o" for source in sources]
    shared += portable, part("kernels", "neon", "dotprod")
    probe = tmp_path / "probe"
    for layer, features, processors in [
        ("neon", "dotprod", {"cortex-a76": "neon", "cortex-a72": "portable"}),  # Pi 5 and Pi 4
        ("i8mm", "dotprod+i8mm", {"max,sve=off,pauth=off": "i8mm"}),
    ]:
        strips = part("strips", layer, features)
        subprocess.run([compiler, *COMMON, "-static", *shared, strips, "-o", probe], check=True)
        for processor, isa in processors.items():
            assert results("qemu-aarch64", "-cpu", processor, probe, "3") == [isa, *expected]


def test_threads_do_not_race(expected, tmp_path):
    flags = "-O1", "-g1", "-fsanitize=thread"
    portable = kernels("g++", tmp_path, "portable", *flags)
    probe = link("g++", tmp_path, "-DPROBE_ISA=portable", *flags, portable, *RUNTIME)
    # ThreadSanitizer cannot start where the kernel randomises addresses too widely.
    assert results("setarch", "-R", probe, "7")[1:] == expected
