"""Installs Fedling outside the checkout, as users do, and measures it. It needs pip's index.

python benchmarks/install.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
GLIBC_OF_BOARDS = {"3.10": 35, "3.11": 36, "3.12": 39, "3.13": 41, "3.14": 43}
"""JetPack 6, Raspberry Pi OS bookworm, Ubuntu 24.04, Raspberry Pi OS trixie and Ubuntu 26.04."""


def run(folder: Path, *command: str | Path) -> str:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def size_mib(folder: Path) -> int:
    return int(run(folder, "du", "-sm", ".").split()[0])


def new_environment(folder: Path) -> Path:
    """It holds no pip, so its size is Fedling's."""
    run(folder.parent, sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


def install(environment: Path, *arguments: str | Path) -> None:
    pip = sys.executable, "-m", "pip", "--python", environment / "bin/python"
    run(environment, *pip, "install", *arguments)


def check_boards(scratch: Path, wheel: Path) -> None:
    for python, glibc in GLIBC_OF_BOARDS.items():
        platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, glibc + 1)]
        target = "--only-binary=:all:", f"--python-version={python}", *platforms
        target += ("--platform=manylinux2014_aarch64", "--no-compile", "--target", scratch / python)
        run(scratch, sys.executable, "-m", "pip", "install", *target, wheel)
        print(
            f"aarch64, Python {python}: wheels only, {size_mib(scratch / python)} MiB", flush=True
        )


def check_demo(environment: Path, source: str) -> None:
    started_s = time.monotonic()
    run(environment, environment / "bin/fedling-lab", "demo")
    accuracy = json.loads((environment / "out/demo/summary.json").read_text())["metrics"][
        "accuracy"
    ]
    print(f"demo from {source}: {accuracy:.1%} in {time.monotonic() - started_s:.0f} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(scratch, sys.executable, "-m", "pip", "wheel", "--wheel-dir=wheels", CHECKOUT)
        (wheel,) = scratch.glob("wheels/fedling-*.whl")
        environment = new_environment(scratch / "from-wheel")
        install(environment, "--no-index", "--find-links", scratch / "wheels", "fedling")
        run(environment, environment / "bin/python", "-c", "import edge_agent.run")
        print(f"base install, offline, with bytecode: {size_mib(environment)} MiB", flush=True)
        check_boards(scratch, wheel)
        install(environment, f"{wheel}[lab]")
        check_demo(environment, "the wheel")
        environment = new_environment(scratch / "from-git")
        install(environment, f"fedling[lab] @ git+file://localhost{CHECKOUT}")
        check_demo(environment, "a git URL")


if __name__ == "__main__":
    main()
