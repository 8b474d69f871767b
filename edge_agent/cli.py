"""`fedling-agent`. Each command imports what it needs, so that `--help` stays quick."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from fedling.boards import MIN_LIMIT_MIB
from fedling.command import FILE_OR_FOLDER, FOLDER, Program, root_option
from fedling.errors import FedlingError
from fedling.plan.privacy import MAX_DELTA, MAX_EPSILON, MIN_DELTA, MIN_EPSILON, USUAL_DELTA, Budget

if TYPE_CHECKING:
    from edge_agent.home import Home, Membership
    from edge_agent.pace import Pace

CAP_MB = click.FloatRange(0.25, 1e9)


def _number(_context: click.Context, _option: click.Parameter, given: float | None) -> float | None:
    if given is not None and math.isnan(given):
        raise click.BadParameter("give a number")
    return given


def _hours(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    from edge_agent.guest import parse_hours

    try:
        return parse_hours(text) if text else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _home(_context: click.Context, _option: click.Parameter, folder: Path | None) -> "Home":
    from edge_agent.home import Home

    return Home(folder.absolute()) if folder else Home.default()


def _privacy_limit(home: "Home", epsilon: float | None, delta: float | None) -> Budget | None:
    if epsilon is None:
        if delta:
            raise click.UsageError("--max-delta goes with --max-epsilon")
        return home.privacy_limit()
    if MAX_EPSILON < epsilon < math.inf:
        raise click.UsageError(f"--max-epsilon is at most {MAX_EPSILON:g}, or inf for no limit")
    return Budget(epsilon, delta or USUAL_DELTA) if epsilon < math.inf else None


def _options_of(membership: "Membership") -> list[str]:
    """Those that last only until the next join."""
    given = {
        "--loader": membership.loader,
        "--board": membership.board,
        "--memory-mib": membership.memory_mib,
        "--threads": membership.threads,
        "--torch-model": membership.torch_model,
        "--torch-loss": membership.torch_loss,
        **{f"--{period}-mb": cap for period, cap in membership.cap_bytes.items()},
        "--hours": membership.manners.hours,
        "--daily-wh": membership.manners.daily_wh,
        "--power-command": membership.power_command,
    }
    return [option for option, value in given.items() if value]


state_option = click.option(
    "--state",
    "home",
    type=FOLDER,
    callback=_home,
    help="The agent's folder.  [default: the service's, or else ~/.local/state/fedling-agent]",
)


@click.group(cls=Program)
@click.version_option(package_name="fedling")
def main() -> None:
    """Trains on this device's data, which never leaves it."""


@main.command()
@click.argument("bundle", type=click.File("rb"))
@click.option(
    "--data", type=FILE_OR_FOLDER, required=True, help="A file or folder of this device's data."
)
@click.option("--loader", metavar="FILE:FUNCTION", help="Your own function that reads that data.")
@click.option("--board", help="A board's name or profile file.  [default: detected]")
@click.option(
    "--memory-mib",
    type=click.IntRange(MIN_LIMIT_MIB),
    help="The most memory that the agent may claim.  [default: 80% of the board's]",
)
@click.option(
    "--threads", type=click.IntRange(1), help="The most to train on.  [default: all cores]"
)
@click.option(
    "--torch-model",
    metavar="FILE:FUNCTION",
    help="This device's own copy of the job's model, to train in torch, on a GPU if there is one.",
)
@click.option("--torch-loss", metavar="FILE:FUNCTION", help="Its copy of the job's own loss.")
@click.option(
    "--daily-mb",
    "daily",
    type=CAP_MB,
    callback=_number,
    help="The most traffic in any 24 hours.",
)
@click.option(
    "--monthly-mb",
    "monthly",
    type=CAP_MB,
    callback=_number,
    help="The most traffic in any 31 days.",
)
@click.option(
    "--hours", callback=_hours, metavar="22:00-06:00", help="Train only then, by local time."
)
@click.option(
    "--daily-wh",
    type=click.FloatRange(0.01, 1e6),
    callback=_number,
    help="The most energy above idle in any 24 hours.",
)
@click.option(
    "--max-epsilon",
    type=click.FloatRange(MIN_EPSILON),
    callback=_number,
    help="Take part only in private jobs, up to this epsilon in all. It stays until set to inf.",
)
@click.option(
    "--max-delta",
    type=click.FloatRange(MIN_DELTA, MAX_DELTA),
    callback=_number,
    help=f"The delta of that limit.  [default: {USUAL_DELTA}]",
)
@click.option("--power-command", help="A command that prints an outside meter's watts.")
@state_option
def join(
    bundle: BinaryIO,
    data: Path,
    loader: str | None,
    board: str | None,
    memory_mib: int | None,
    threads: int | None,
    torch_model: str | None,
    torch_loss: str | None,
    daily: float | None,
    monthly: float | None,
    hours: tuple[int, int] | None,
    daily_wh: float | None,
    max_epsilon: float | None,
    max_delta: float | None,
    power_command: str | None,
    home: "Home",
) -> None:
    """Make this device a member of the fleet that wrote BUNDLE."""
    from edge_agent.guest import Manners
    from edge_agent.home import Membership
    from edge_agent.inventory import describe_data
    from edge_agent.owners_model import check_owners_model
    from edge_agent.sensors.power import checked_meter
    from fedling.board_files import load_board
    from fedling.config import split_function
    from fedling.data.blocks import DataError
    from fedling.protocol.bundle import read_bundle

    code, caps = (torch_model, torch_loss, loader), {"daily": daily, "monthly": monthly}
    torch_model, torch_loss, loader = (str(Path(f).absolute()) if f else None for f in code)
    membership = Membership(
        bundle=read_bundle(bundle),
        data=str(data.absolute()),
        board=load_board(board) if board else None,
        memory_mib=memory_mib,
        threads=threads,
        torch_model=torch_model,
        torch_loss=torch_loss,
        cap_bytes={period: round(1e6 * mb) for period, mb in caps.items() if mb},
        loader=loader,
        power_command=checked_meter(power_command) if power_command else None,
        manners=Manners(hours, daily_wh),
        privacy_limit=_privacy_limit(home, max_epsilon, max_delta),
    )
    check_owners_model(membership)
    if loader and not Path(file := split_function(loader, "load")[0]).is_file():
        raise click.ClickException(f"{file} is not a file")
    earlier = []
    with suppress(FedlingError):  # A first join, or one that replaces a damaged identity.
        earlier = _options_of(home.membership())
    home.join(membership)
    click.echo(f"Joined as {membership.bundle.name}, on a {membership.profile().name} board.")
    if dropped := [option for option in earlier if option not in _options_of(membership)]:
        click.echo(f"No longer set, since this join did not repeat them: {', '.join(dropped)}.")
    if limit := membership.privacy_limit:
        click.echo(f"It takes part only in private jobs, up to {limit}.")
    try:
        click.echo(f"Found {describe_data(home, None)}.")
    except DataError as error:
        click.echo(f"It cannot train until its data is in order: {error}")
    click.echo("Start it with `fedling-agent run`, or as a service.")


@main.command()
@state_option
@click.pass_obj
def run(pace: "Pace | None", home: "Home") -> None:
    """Take part in the fleet's jobs until stopped."""
    from edge_agent.pace import Pace
    from edge_agent.run import run_agent

    run_agent(home, pace or Pace())


@main.command()
@state_option
def status(home: "Home") -> None:
    """Show what this device holds and what it is doing."""
    from edge_agent.status import describe

    for subject, text in describe(home).items():
        click.echo(f"{subject:8} {text}")


@main.command()
@click.argument("path", metavar="INPUT", type=FILE_OR_FOLDER)
@click.option("--state", type=FOLDER, help="The agent's folder.  [default: as for `run`]")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line, and not CSV.")
def predict(path: Path, state: Path | None, as_json: bool) -> None:
    """Run the newest model on a raw file, or on a folder of them."""
    from edge_agent.predict import print_predictions

    print_predictions(path, state, as_json)


@main.command()
@state_option
def doctor(home: "Home") -> None:
    """Check the credentials, board, sensors, disk, data, broker and coordinator."""
    from edge_agent.doctor import examine

    healthy = True
    for finding in examine(home):
        click.echo(f"{'ok' if finding.ok else 'FAIL':5}{finding.subject:12} {finding.text}")
        healthy &= finding.ok
    click.get_current_context().exit(0 if healthy else 1)


@main.command()
@state_option
@root_option
def install_service(home: "Home", root: Path) -> None:
    """Run the agent from boot onwards, as a systemd service."""
    from edge_agent import service

    click.echo(f"Installed {service.install_service(home, root)}.")
    click.echo(f"The device's key and state now lie in {service.home_under(root).folder}.")
