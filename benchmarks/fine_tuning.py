"""Fine-tunes a pretrained ResNet-18 on CIFAR-10, on real agents with a Pi Zero 2 W's memory.

    python benchmarks/fine_tuning.py FOLDER [--set fine_tune.lora=layer4]

FOLDER is the `cifar10_resnet18` template with its weights and data in place (see its README). The
agents run at this machine's speed, and their memory is measured from outside.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import click
import numpy as np
from reference_job import peak_mib

from edge_agent.memory import limit_mib
from fedling.board_files import load_board
from fleet_lab.processes import ProcessFleet
from fleet_lab.scenario import arrange

DEVICES, SAMPLES, ROUNDS = 4, 8000, 10


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.option("--set", "settings", multiple=True)
def main(folder: Path, settings: tuple[str, ...]) -> None:
    train, limit = np.load(folder / "train.npz"), limit_mib(None, load_board("pi-zero-2w"))
    rows = np.random.default_rng(0).permutation(len(train["y"]))[:SAMPLES]
    with tempfile.TemporaryDirectory() as name:
        np.savez(data := Path(name) / "train.npz", x=train["x"][rows], y=train["y"][rows])
        boards = Path(name) / "fleet.yaml"
        boards.write_text(f"devices: [{{count: {DEVICES}, memory_mib: {limit}}}]")
        options = {"fleet": boards, "settings": (f"rounds={ROUNDS}", *settings)}
        scenario = arrange(
            folder / "job.yaml", data, Path(name) / "out", split="dirichlet:0.5", **options
        )
        with closing(ProcessFleet(scenario)) as fleet:
            summary = fleet.finish()
            memory_mib = max(peak_mib(fleet.children[name].pid) for name in fleet.names)
    devices = summary.devices.values()
    cpu_s = [sum(device.cpu_s for device in entry.devices.values()) for entry in summary.history]
    print(f"accuracy          {summary.metrics['accuracy']:.2%} after {summary.rounds} rounds")
    print(f"precision         {', '.join(sorted({device.precision for device in devices}))}")
    print(f"peak RSS, worst   {memory_mib:.0f} MiB")
    print(f"bytes, worst      {max(d.bytes_up + d.bytes_down for d in devices):,}")
    print(f"CPU s, by round   {', '.join(f'{each:.1f}' for each in cpu_s)}")


if __name__ == "__main__":
    main()
