"""Cross-compiles the kernels for aarch64, and runs their tests in an emulator."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "aarch64"
GOOGLETEST = Path("/usr/src/googletest")
HIGHWAY = Path("/usr/include/hwy")
TOOLS = ["aarch64-linux-gnu-g++", "qemu-aarch64", "cmake", "ninja"]


def run(*command):
    environment = {**os.environ, "CCACHE_BASEDIR": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def configure():
    # Highway's headers serve every architecture, but the rest of /usr/include is the host's.
    include = BUILD / "include"
    include.mkdir(parents=True, exist_ok=True)
    if not (include / "hwy").exists():
        (include / "hwy").symlink_to(HIGHWAY)
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
        "GOOGLETEST_SOURCE_DIR": GOOGLETEST,
        "HIGHWAY_INCLUDE_DIR": include,
    }
    flags = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", HERE / "aarch64", "-B", BUILD, "-G", "Ninja", *flags)


@pytest.mark.timeout(1200)
def test_the_neon_kernels_pass_their_tests(tmp_path):
    if platform.machine() == "aarch64":
        pytest.skip("this host runs the neon tier natively, in the C++ tests")
    missing = [tool for tool in TOOLS if not shutil.which(tool)]
    missing += [str(folder) for folder in (GOOGLETEST, HIGHWAY) if not folder.is_dir()]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}, which ./dev test installs")

    if not (BUILD / "build.ninja").exists():
        configure()
    run("cmake", "--build", BUILD, "--parallel", str(os.cpu_count() or 1))
    report = tmp_path / "report.json"
    # The oldest core of the architecture. The portable tier is slow there, so it only tests itself.
    run(
        *("qemu-aarch64", "-cpu", "cortex-a53", BUILD / "cpu_dispatch_test"),
        "--gtest_filter=*/neon:*SelfTest*:ProbeTest.*:FloatModeTest.*",
        f"--gtest_output=json:{report}",
    )

    suites = json.loads(report.read_text())["testsuites"]
    results = {
        (suite["name"], test["name"]): test["result"]
        for suite in suites
        for test in suite["testsuite"]
    }
    assert set(results.values()) == {"COMPLETED"}
    on_neon = {suite for suite, name in results if name.endswith("/neon")}
    families = ["Map", "Matmul", "Random", "Reduce", "Softmax", "Transpose"]
    assert on_neon >= {f"Tiers/{family}Test" for family in families}
