"""Runs the installed commands and real brokers, as a user would."""

import getpass
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fedling.plan import runtime
from fleet_lab.proxy import free_port, listens

SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def need(program, package=None):
    if found := shutil.which(program, path=SEARCH_PATH):
        return found
    reason = f"needs {program}: install the system package {package or program}"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


def wait_for(condition, timeout_s=90):
    give_up_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < give_up_s, "waited in vain"
        time.sleep(0.1)
    return result


def onnx_accuracy(model, test_file):
    test = np.load(test_file)
    session = runtime.onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (only_input,) = session.get_inputs()
    return (session.run(None, {only_input.name: test["x"]})[0].argmax(axis=1) == test["y"]).mean()


class Programs:
    def __init__(self, folder):
        self.folder, self._started = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
            print(f"--- {process.args}\n{process.log.read_text()[-1500:]}")

    def start(self, program, *arguments, **options):
        log = self.folder / f"{Path(program).name}-{len(self._started)}.log"
        with log.open("w") as file:
            command = [need(str(program)), *map(str, arguments)]
            process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=self.folder, **options
            )
        process.log = log
        self._started.append(process)
        return process

    def run(self, *command, code=0, **options):
        process = self.start(*command, **options)
        process.wait(200)
        self._started.remove(process)
        output = process.log.read_text()
        assert process.returncode == code, output
        assert "Traceback" not in output, output
        return output

    def status(self, job):
        return json.loads(self.run("fedling", "status", job, "--json"))

    def join(self, job, name, data=None):
        self.run("fedling", "enroll", job, name, "--out", f"{name}.bundle")
        data = data or job.with_name("train.npz")
        self.run("fedling-agent", "join", f"{name}.bundle", "--data", data, "--state", name)

    def agent(self, name, **options):
        return self.start("fedling-agent", "run", "--state", name, **options)


class Mosquitto:
    """It keeps nothing on disk, so a restart forgets everything."""

    def __init__(self, programs):
        need("mosquitto")
        self._programs, self.port = programs, free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def start(self, *lines):
        config = self._programs.folder / f"mosquitto-{self.port}.conf"
        usual = [f"listener {self.port} 127.0.0.1", "allow_anonymous true", "set_tcp_nodelay true"]
        usual.append(f"user {getpass.getuser()}")
        config.write_text("\n".join([*usual, *lines, ""]))
        self.process = self._programs.start("mosquitto", "-c", config)
        wait_for(lambda: listens(self.port))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
