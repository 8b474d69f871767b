"""What the pages show is what the programs' own parsers and readers take."""

import itertools
import re
import shlex
from pathlib import Path

import click
import pytest
import yaml
from docs.pages import (
    MANUAL,
    PAGES,
    PROGRAMS,
    ROOT,
    anchors,
    blocks,
    fedling_words,
    links,
    on_every_page,
    shell_lines,
    spans,
    tokens,
)

from coordinator.dashboard.prometheus import _FAMILIES
from coordinator.endpoints import DASHBOARD_PORT
from coordinator.figures import DeviceSummary, Summary
from coordinator.job_file import JobFile
from fedling.boards import Board
from fedling.config import ConfigError, read_config
from fedling.shipped import MODELS
from fleet_lab.fleet_file import read_fleet
from fleet_lab.study.cells import Study

COMMANDS = [(name, c) for name, program in PROGRAMS.items() for c in program.commands.values()]
TEMPLATES = sorted(MODELS.glob("*/job.yaml"))
# These also tell of other programs.
OWN_PAGES = [page for page in MANUAL if page not in ("docs/benchmarks.md", "CONTRIBUTING.md")]
STAND_INS = {"N": "1000", "KEY=VALUE": "rounds=1", "FLEET": "demo"}


def some_template_takes(*settings):
    for template in TEMPLATES:
        try:
            JobFile.read(template, settings=settings)
        except ConfigError:
            continue
        return True
    return False


def readings(words):
    """A synopsis with all that is optional, once for each of its alternatives."""
    plain = (re.sub(r"^\[|\](\.\.\.)?$", "", word) if "=[" not in word else word for word in words)
    return itertools.product(*(STAND_INS.get(word, word).split("|") for word in plain))


@pytest.fixture
def parse(monkeypatch):
    """Checks a command as its program would, but for whether its files exist."""
    for kind in (click.Path, click.File):
        monkeypatch.setattr(kind, "convert", lambda _, value, *__: Path(value))

    def check(words, whole):
        program, name, *arguments = words
        if name.startswith("-"):
            assert name in ("--help", "--version")
            return
        command = PROGRAMS[program].commands[name]
        for parameter in () if whole else command.params:
            monkeypatch.setattr(parameter, "required", False)
            if arguments[-1:] and arguments[-1] in parameter.opts:  # It is named without a value.
                arguments.pop()
        for reading in readings(arguments):
            given = command.make_context(name, list(reading)).params
            assert some_template_takes(*given.get("settings", ()))
            if given.get("template", "NAME") != "NAME":
                assert MODELS / given["template"] / "job.yaml" in TEMPLATES
            if given.get("fleet") and not given["fleet"].endswith(".yaml"):
                read_fleet(given["fleet"])

    return check


def whole_commands(page):
    return filter(fedling_words, shell_lines(page))


def mentioned_commands(page):
    """Prose may leave out the name of a command's program."""
    for span in spans(page):
        first, _, rest = span.partition(" ")
        if rest and first in PROGRAMS:
            yield span
        elif rest.startswith("--") and page in OWN_PAGES and first.replace("-", "").isalpha():
            yield f"{next((p for p, c in COMMANDS if c.name == first), 'fedling')} {span}"


@pytest.mark.parametrize(("page", "line"), on_every_page(whole_commands))
def test_a_command_in_a_block_is_whole_and_valid(page, line, parse):
    parse(fedling_words(line), whole=True)


@pytest.mark.parametrize(("page", "line"), on_every_page(mentioned_commands))
def test_a_command_in_prose_is_valid(page, line, parse):
    parse(shlex.split(line), whole=False)


@pytest.mark.parametrize(
    "line",
    [
        "fedling survey job.yaml",
        "fedling export job.yaml",
        "fedling status job.yaml --jsn",
        "fedling status job.yaml more",
        "fedling serve job.yaml --set round=3",
        "fedling init DIR [--template mnist]",
        "sudo /opt/fedling/bin/fedling-agent join b --data d --hours late",
        'sudo "$(command -v fedling-agent)" install-service now',
        "fedling-lab run JOB --data PATH --out DIR --fleet meadow",
        "fedling-lab run JOB --data PATH --out DIR [--mapping shared|mine]",
    ],
)
def test_a_wrong_command_would_be_caught(line, parse):
    with pytest.raises((click.UsageError, ConfigError, AssertionError, KeyError)):
        parse(fedling_words(line), whole=True)


def test_options_in_prose_exist():
    def options(page):
        return [span for span in spans(page) if re.match(r"--[a-z-]+( |$)", span)]

    known = {"--help", "--version"} | {o for _, c in COMMANDS for p in c.params for o in p.opts}
    assert not [at for at in on_every_page(options, OWN_PAGES) if at[1].split()[0] not in known]


def test_every_command_is_on_some_page():
    shown = on_every_page(lambda page: [*whole_commands(page), *mentioned_commands(page)])
    names = {tuple(fedling_words(line)[:2]) for _, line in shown}
    assert not {(program, command.name) for program, command in COMMANDS} - names


def test_make_has_the_targets():
    def targets(page):
        return re.findall(r"^make ([a-z-]+)", "\n".join(shell_lines(page) + spans(page)), re.M)

    known = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert not [at for at in on_every_page(targets) if at[1] not in known]


def test_every_block_is_of_a_kind_that_is_checked():
    kinds = on_every_page(lambda page: [t.info for t in tokens(page) if t.type == "fence"])
    assert not [at for at in kinds if at[1] not in ("sh", "yaml", "python", "text")]


@pytest.mark.parametrize(
    ("page", "text"),
    on_every_page(lambda page: blocks(page, "yaml")),
    ids=lambda text: text.partition("\n")[0],
)
def test_a_yaml_example_is_read(page, text, tmp_path):
    keys, file = yaml.safe_load(text), tmp_path / "example.yaml"
    file.write_text(text)
    if "scrape_configs" in keys:
        assert f':{DASHBOARD_PORT}"' in text
    elif "devices" in keys:
        read_fleet(file)
    elif "job" in keys:
        study = read_config(file, Study)
        assert all(some_template_takes(*study.set, *case.set) for case in study.cases)
    else:
        JobFile.read(file, settings=[f"{key}=1" for key in ("model", "rounds") if key not in keys])


def settings_in_prose(page):
    found = (re.fullmatch(r"([a-z_.]+): (.+)", span) for span in spans(page))
    return [f"{m[1]}={m[2]}" for m in found if m and m[1] not in Board.__struct_fields__]


@pytest.mark.parametrize(("page", "setting"), on_every_page(settings_in_prose, OWN_PAGES))
def test_a_setting_in_prose_is_read(page, setting):
    sections = "", "data.", "training.", "privacy."
    assert any(some_template_takes(section + setting) for section in sections)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/jobs.md", [template.parent.name for template in TEMPLATES]),
        ("docs/jobs.md", Summary.__struct_fields__ + DeviceSummary.__struct_fields__),
        ("docs/dashboard.md", _FAMILIES),
    ],
    ids=["templates", "status", "metrics"],
)
def test_a_list_is_complete(page, names):
    assert not set(names) - set(spans(page))


def test_the_readme_leads_to_every_page():
    assert not {page for page in PAGES if page.startswith("docs/")} - set(links("README.md"))


def test_links_lead_somewhere():
    def is_sound(page, link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    relative = [at for at in on_every_page(links, PAGES) if "://" not in at[1]]
    assert not [at for at in relative if not is_sound(*at)]
