"""`fedling`. Each command imports what it needs, so that `--help` and `status` stay quick."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedling.command import (
    FILE,
    FILE_OR_FOLDER,
    FOLDER,
    NEW_FILE,
    Program,
    root_option,
    settings_option,
)
from fedling.shipped import template_names

if TYPE_CHECKING:
    from coordinator.job_file import JobFile


def with_job(command: Callable[..., None]) -> Callable[..., None]:
    """Adds JOB, --state and --set, and passes them on as one JobFile."""

    @click.argument("job", type=FILE)
    @click.option("--state", type=FOLDER, help="The state folder.  [default: state/ beside JOB]")
    @settings_option
    @functools.wraps(command)
    def read_job(job: Path, state: Path | None, settings: tuple[str, ...], **more: Any) -> None:
        from coordinator.job_file import JobFile

        command(JobFile.read(job, state, settings), **more)

    return read_job


@click.group(cls=Program, extra="coordinator")
@click.version_option(package_name="fedling")
def main() -> None:
    """Coordinates federated training from a gateway."""


@main.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option(
    "--template",
    default="digits",
    show_default=True,
    help=f"The example to start from: {', '.join(template_names())}.",
)
def init(folder: Path, template: str) -> None:
    """Start a job in DIR from an example."""
    from coordinator.templates import copy_template

    copy_template(template, folder)
    click.echo(f"Wrote {folder / 'job.yaml'}; {folder / 'README.md'} says how to run it.")


@main.command()
@with_job
@click.option("--data", type=FILE_OR_FOLDER, help="Data as a device has it.  [default: data.test]")
def check(job_file: "JobFile", data: Path | None) -> None:
    """Compile the model, try it on some data, and show what a round takes on each board."""
    from rich.console import Console

    from coordinator.check import check_job

    console = Console(highlight=False, markup=False)
    for part in check_job(job_file, data):
        console.print(part, soft_wrap=isinstance(part, str))


@main.command()
@with_job
@click.argument("name")
@click.option("--out", type=NEW_FILE, required=True, help="Where to write the bundle.")
def enroll(job_file: "JobFile", name: str, out: Path) -> None:
    """Admit the device NAME, and write the bundle with which it joins."""
    from coordinator.enrolment import enroll_device
    from fedling.transport.access import Address

    urls = enroll_device(job_file, name, out).broker.urls
    click.echo(f"Copy {out} to {name}, and there run: fedling-agent join {out.name} --data PATH")
    click.echo(f"It will dial {', '.join(urls)}.")
    if all(Address.parse(url).is_loopback for url in urls):
        click.echo(
            "Only this machine can reach that. For boards, set broker.listen to 0.0.0.0:8883."
        )


@main.command()
@with_job
@click.argument("name")
def revoke(job_file: "JobFile", name: str) -> None:
    """Shut the device NAME out, at once."""
    from coordinator.fleet import Registry

    Registry(job_file.state).revoke(name)
    click.echo(f"Revoked {name}.")


@main.command()
@with_job
@click.option("--exit-when-done", is_flag=True, help="Exit after the last round.")
def serve(job_file: "JobFile", exit_when_done: bool) -> None:
    """Run the job, or carry on with it."""
    from coordinator import serve

    serve.serve(job_file, exit_when_done)


@main.command()
@with_job
@click.option("--json", "as_json", is_flag=True, help="Print everything, with every round.")
def status(job_file: "JobFile", as_json: bool) -> None:
    """Show how the job and each device stand."""
    from rich.console import Console

    from coordinator.dashboard.link import read_link
    from coordinator.status import read_summary, render, to_json

    summary = read_summary(job_file, history=as_json)
    if as_json:
        click.echo(to_json(summary), nl=False)
    else:
        Console().print(render(summary, job_file.job.rounds))
        if link := read_link(job_file):
            click.echo(f"dashboard: {link}")


@main.command()
@with_job
@click.option("--out", type=FOLDER, help="The folder for its files.  [default: report/ beside JOB]")
def report(job_file: "JobFile", out: Path | None) -> None:
    """Write the dashboard as one HTML file, and the records as CSV."""
    from coordinator.dashboard.report import write_report

    page = write_report(job_file, out or job_file.resolve("report"))
    click.echo(f"Wrote {page}, and the records beside it as CSV.")


@main.command()
@with_job
@click.option("--out", type=NEW_FILE, required=True, help="Where to write the model.")
@click.option("--best", is_flag=True, help="The version that did best on held-out data.")
@click.option("--int8", is_flag=True, help="Quantize it, and score it beside the float32 model.")
@click.option(
    "--calibration",
    type=FILE_OR_FOLDER,
    help="Samples that set the ranges for --int8.  [default: some of data.test]",
)
def export(
    job_file: "JobFile", out: Path, best: bool, int8: bool, calibration: Path | None
) -> None:
    """Write the last model as ONNX."""
    from coordinator.export import EXPORT_PREFIXES, plan_and_model
    from fedling.files import write_file
    from fedling.store import read_rows

    if calibration and not int8:
        raise click.UsageError("--calibration goes with --int8")
    if out.exists() and out.suffix.lower() != ".onnx":
        raise click.ClickException(f"{out} exists and is not an .onnx file; choose another --out")
    plan, model = plan_and_model(read_rows(job_file.store, *EXPORT_PREFIXES), best)
    if job_file.job.privacy and not plan.schema.spec.private:
        raise click.ClickException("this model was trained before the job had `privacy`; serve it")
    if int8:
        from coordinator.int8_export import calibrated_model

        model, report = calibrated_model(job_file, plan, model, calibration)
        click.echo(report)
    write_file(out, model, mode=0o644)
    click.echo(f"Wrote {out}.")


@main.command()
@with_job
@click.argument("number", metavar="ROUND", type=click.IntRange(0))
def rollback(job_file: "JobFile", number: int) -> None:
    """Return to the model as it was after ROUND."""
    from coordinator.rollback import roll_back

    version = roll_back(job_file, number)
    click.echo(f"Round {version} now has the model of round {number}.")
    more = ", and raise `rounds` to train on" * job_file.job.ends_at(version)
    click.echo(f"Run `fedling serve` to send it to the devices{more}.")


@main.command()
@with_job
@click.option("--out", type=NEW_FILE, required=True, help="Where to write the backup.")
def backup(job_file: "JobFile", out: Path) -> None:
    """Save the fleet's keys and every job's state in one file."""
    from coordinator.backup import write_backup

    write_backup(job_file, out)
    click.echo(f"Wrote {out}. It holds the fleet's keys: keep it secret.")


@main.command()
@with_job
@click.argument("backup", type=FILE)
def restore(job_file: "JobFile", backup: Path) -> None:
    """Bring a BACKUP to life on this gateway."""
    from coordinator.backup import restore_backup

    names = restore_backup(job_file, backup)
    click.echo(f"Restored, with these devices: {', '.join(names) or 'none'}.")
    click.echo("Revoke again any that you revoked after the backup.")


@main.command()
@with_job
@click.option("--out", type=FOLDER, required=True, help="The folder for its files.")
def mosquitto_config(job_file: "JobFile", out: Path) -> None:
    """Write a Mosquitto configuration with TLS and access rules for each device."""
    from coordinator.mosquitto import write_mosquitto_config

    click.echo(f"Wrote {write_mosquitto_config(job_file, out)}; start Mosquitto with it.")


@main.command()
@with_job
@root_option
def install_service(job_file: "JobFile", root: Path) -> None:
    """Serve JOB from boot onwards, as a systemd service."""
    from coordinator import service

    click.echo(f"Installed {service.install_service(job_file, root)}.")
