"""`fedling-lab`. Each command imports what it needs, so that `--help` stays quick."""

import warnings
from pathlib import Path
from typing import Any

import click

from fedling.command import FILE, FILE_OR_FOLDER, FOLDER, Program, settings_option


@click.group(cls=Program, extra="lab")
@click.version_option(package_name="fedling")
def main() -> None:
    """Runs jobs on emulated fleets."""


@main.command()
@click.argument("job", type=FILE)
@click.option("--data", type=FILE_OR_FOLDER, required=True, help="The data to deal out.")
@click.option("--out", type=FOLDER, required=True, help="Where the results and all state go.")
@click.option("--devices", type=click.IntRange(1, 10_000), help="How many.  [default: 4]")
@click.option(
    "--split",
    default="iid",
    help="iid (default), dirichlet:ALPHA, classes:K, disjoint, quantity:ALPHA, "
    "features:STRENGTH or folders.",
)
@click.option(
    "--mislabel", default="", metavar="NAMES", help="Devices, as in d0,d1, that get wrong labels."
)
@click.option(
    "--mapping",
    type=click.Choice(["shared", "own"]),
    default="shared",
    show_default=True,
    help="Whether they all swap the classes in the same way.",
)
@click.option("--fleet", help="A fleet file, or the name of a shipped one.")
@click.option("--simulate", is_flag=True, help="Use a simulated clock, in one process.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="For the split and the job.")
@settings_option
def run(simulate: bool, mislabel: str, **options: Any) -> None:
    """Run JOB on a fresh fleet, and write model.onnx, summary.json and a report."""
    from fleet_lab.run import run_to_end
    from fleet_lab.scenario import arrange

    run_to_end(arrange(mislabel=mislabel.replace(",", " ").split(), **options), simulate)


@main.command()
@click.argument("study", type=FILE)
@click.option(
    "--out", type=FOLDER, required=True, help="Where the results go, and are resumed from."
)
@click.option("--data", type=FILE_OR_FOLDER, help="The data to deal out.  [default: the study's]")
@click.option(
    "--jobs", type=click.IntRange(1, 10_000), help="Cells at once.  [default: one a core]"
)
@settings_option
def study(out: Path, jobs: int | None, **options: Any) -> None:
    """Compare pooled, local, federated, merged and ensemble training, as STUDY describes."""
    from rich.console import Console

    from fleet_lab.study.report import table_of
    from fleet_lab.study.run import run_study

    # joblib replaces a worker that a large fleet has left large, and loses no cell by it.
    warnings.filterwarnings("ignore", "A worker stopped while")
    Console().print(table_of(run_study(out=out, jobs=jobs or -1, tell=click.echo, **options)))
    click.echo(f"The plots are in {out / 'report/study.html'}, and every figure in study.csv.")


@main.command()
@click.option("--out", type=FOLDER, default="out/demo", show_default=True)
def demo(out: Path) -> None:
    """Learn handwritten digits on four unequal boards, one of which drops out and returns."""
    import runpy
    import tempfile

    from coordinator.templates import copy_template
    from fleet_lab.run import run_to_end
    from fleet_lab.scenario import arrange

    with tempfile.TemporaryDirectory() as name:
        job = Path(name)
        copy_template("digits", job)
        runpy.run_path(str(job / "write_data.py"), run_name="__main__")
        scenario = arrange(
            job / "job.yaml", job / "train.npz", out, split="dirichlet:1", fleet="demo"
        )
        run_to_end(scenario, simulate=False)
