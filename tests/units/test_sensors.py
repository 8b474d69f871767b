"""Each sensor on a tree like the one that its driver makes, and what the meter and guest do."""

import os
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.programs import wait_for

from edge_agent.doctor import check_sensors
from edge_agent.guest import HOLD_S, Guest, Manners, parse_hours
from edge_agent.meter import Meter, Reading
from edge_agent.sensors import power
from edge_agent.sensors.health import Health, HealthSensors
from edge_agent.sensors.power import checked_meter, find_sensors
from edge_agent.work import Restraint
from fedling.board_files import load_board
from fedling.boards import Board
from fedling.errors import FedlingError
from fedling.protocol.messages import energy_source

BOARD = Board("mine", cores=2, memory_mib=512, idle_w=5, load_w=9, train_gflops=1)
OLD, NEW = (
    "bus/i2c/drivers/ina3221x/6-0040/iio:device0",
    "bus/i2c/drivers/ina3221/1-004{}/hwmon/hwmon{}",
)
RAPL = "class/powercap/intel-rapl:"


def rails(*entries):
    files = {}
    for n, (label, mv, ma) in enumerate(entries, 1):
        files |= {f"in{n}_label": label, f"in{n}_input": mv, f"curr{n}_input": ma}
    return files | {"in4_input": 9999, "in7_label": "sum of shunt voltages", "in7_input": 9999}


TREES = {
    "Nano": {
        OLD: {
            "rail_name_0": "POM_5V_IN",
            "in_power0_input": 4500,
            "rail_name_1": "POM_5V_GPU",
            "in_power1_input": 900,
        }
    },
    "Orin Nano": {
        NEW.format(0, 3): rails(("VDD_IN", 5000, 900), ("VDD_SOC", 5000, 300), ("NC", 1, 1))
    },
    "AGX Orin": {
        NEW.format(0, 1): rails(
            ("VDD_GPU_SOC", 20_000, 100), ("VDD_CPU_CV", 20_000, 25), ("VIN_SYS_5V0", 5000, 400)
        ),
        NEW.format(1, 2): rails(("NC", 0, 0), ("VDDQ_VDD2_1V8AO", 5000, 100)),
    },
    "INA219": {"class/hwmon/hwmon0": {"name": "ina219", "power1_input": 4_500_000, "in0_input": 9}},
    "INA226": {
        "class/hwmon/hwmon0": {"name": "nvme"},
        "class/hwmon/hwmon4": {"name": "ina226", "power1_input": 4_500_000},
    },
    "battery": {
        "class/power_supply/pack": {
            "type": "Battery",
            "status": "Discharging",
            "voltage_now": 3_600_000,
            "current_now": -1_250_000,
        },
        "class/power_supply/mouse": {
            "type": "Battery",
            "scope": "Device",
            "status": "Discharging",
            "power_now": 10**6,
            "capacity": 3,
        },
        "class/power_supply/usb-c": {"type": "USB", "voltage_now": 10**6, "current_now": 10**6},
    },
}


def write(root, tree):
    for folder, files in tree.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (root / folder / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize("board", TREES)
def test_a_sensor_reads_the_whole_board_until_it_vanishes(tmp_path, board):
    (sensor,) = find_sensors(write(tmp_path, TREES[board]))
    assert sensor.watts(1) == pytest.approx(4.5)
    assert HealthSensors(tmp_path).read() == Health()
    shutil.rmtree(tmp_path / next(iter(TREES[board])).partition("/")[0])
    assert sensor.watts(1) is None


@pytest.mark.parametrize("psys", [False, True])
def test_rapl_wraps_around_and_counts_nothing_twice(tmp_path, psys):
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram"} | ({"1": "psys"} if psys else {})
    write(
        tmp_path,
        {
            RAPL + z: {"name": n, "energy_uj": 64_000_000, "max_energy_range_uj": 65_000_000}
            for z, n in zones.items()
        },
    )
    (sensor,) = find_sensors(tmp_path)
    after = {"0": 7_000_000, "0:0": 5_000_000, "0:1": 64_500_000, "1": 19_000_000}
    write(tmp_path, {RAPL + zone: {"energy_uj": after[zone]} for zone in zones})
    assert sensor.watts(2) == (10 if psys else 4.25)
    (tmp_path / f"{RAPL}{int(psys)}/energy_uj").unlink()
    assert sensor.watts(2) is None


def test_the_pi_5s_rails_are_paired_by_name(tmp_path, monkeypatch):
    lines = ["  VDD_CORE_A current(7)=2.00000000A", " 3V3_SYS_A current(1)=0.10000000A"]
    lines += [
        " 3V3_SYS_V volt(9)=3.30000000V",
        "  VDD_CORE_V volt(15)=0.80000000V",
        " EXT5V_V volt(24)=5.10000000V",
    ]
    (program := tmp_path / "vcgencmd").write_text(
        "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines)
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert not find_sensors(
        write(tmp_path, {"firmware/devicetree/base": {"model": "Raspberry Pi 4"}})
    )
    (sensor,) = find_sensors(
        write(tmp_path, {"firmware/devicetree/base": {"model": "Raspberry Pi 5 Model B"}})
    )
    assert sensor.watts(1) == pytest.approx(1.1451 * 1.93 + 0.5879)
    program.write_text("#!/bin/sh\necho 'VCHI initialization failed'; exit 255")
    assert sensor.watts(1) is None


def test_an_owners_meter_comes_first_and_must_print_watts(tmp_path):
    sensors = find_sensors(write(tmp_path, TREES["INA219"]), "echo '3.25 W'")
    assert [sensor.watts(1) for sensor in sensors] == [3.25, 4.5]
    for wrong in ("echo 230 V", "echo nan", "false", "no-such-program", "echo 'open", " "):
        with pytest.raises(FedlingError, match="must print watts"):
            checked_meter(wrong)


@pytest.mark.parametrize("board", ["Nano", "Orin Nano", "INA219"])
def test_a_forbidden_sensor_is_named_and_energy_is_estimated(tmp_path, programs, board):
    write(root := tmp_path / "sys", TREES[board])
    for file in (
        f for f in root.rglob("*") if f.is_file() and not f.name.endswith(("label", "name"))
    ):
        file.chmod(0)
    # Root reads whatever it likes, unless it gives that power up.
    code = "import sys, pathlib; from edge_agent import doctor as d; "
    code += "print(d.check_sensors(pathlib.Path(sys.argv[1]), d.detect_board()))"
    humble = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    said = programs.run(*humble, sys.executable, "-c", code, root)
    assert "energy is estimated" in said
    assert f"let it read {root}" in said


def test_the_doctor_minds_the_cpu_and_the_supply(tmp_path):
    zone, pi = "class/thermal/thermal_zone", load_board("pi4")
    write(
        tmp_path,
        {
            f"{zone}0": {"type": "PMIC-Die", "temp": 100_000},
            f"{zone}1": {"type": "CPU-therm", "temp": 47_000},
        },
    )
    assert (
        check_sensors(write(tmp_path, TREES["INA219"]), pi)
        == "CPU at 47 C; 4.50 W, measured by INA219"
    )
    with pytest.raises(FedlingError, match="cool the board"):
        check_sensors(write(tmp_path, {f"{zone}1": {"temp": 83_000}}), pi)
    with pytest.raises(FedlingError, match="under-volted"):
        check_sensors(
            write(tmp_path, {"class/hwmon/hwmon2": {"name": "rpi_volt", "in0_lcrit_alarm": 1}}), pi
        )


def metered(*intervals, saved=None):
    """Each is its watts, or None, and what it adds to the fields of a Reading."""
    now = [Reading()]
    meter = Meter(BOARD, lambda: now[0], saved or {}, bytes)
    for watts, *more in intervals:
        now[0] = Reading(
            *(a + b for a, b in zip(vars(now[0]).values(), [*more, 0, 0, 0, 0], strict=False))
        )
        meter.book(watts, "INA219")
    return meter


def test_five_watts_for_ten_seconds_are_fifty_joules():
    for watts, source in (
        ([5, 5], "measured"),
        ([5, None], "partly measured"),
        ([None] * 2, "estimated"),
    ):
        usage = metered(*((each, 5) for each in watts)).usage()
        assert (usage.energy_mj, energy_source(usage.energy_mj, usage.measured_mj)) == (
            50_000,
            source,
        )


def test_energy_above_the_boards_own_draw_is_split_by_cause():
    estimated = metered((None, 10, 10, 10**6, 0, 2)).usage()
    assert (
        estimated.energy_mj,
        estimated.training_mj,
        estimated.coding_mj,
        estimated.radio_mj,
    ) == (72_400, 16_000, 4000, 2400)
    # It idles at 3 W, whatever the profile says, and a quiet agent is not blamed for a burst.
    measured = metered((3, 60), (7, 10, 10, 0, 0, 1), (20, 0.001)).usage()
    assert (measured.energy_mj, measured.training_mj, measured.coding_mj) == (250_020, 36_000, 4000)


@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(0.1, 30),
            st.floats(0.01, 9),
            st.floats(0, 9),
            st.integers(0, 10**7),
            st.just(0),
            st.floats(0, 9),
        )
    )
)
def test_the_parts_never_exceed_the_whole(intervals):
    usage = metered(*intervals).usage()
    assert min(usage.training_mj, usage.coding_mj, usage.radio_mj) >= 0
    assert usage.training_mj + usage.coding_mj + usage.radio_mj <= usage.energy_mj + 2


def test_a_days_spending_outlasts_a_restart_and_a_new_job_and_then_lapses():
    (first := metered((None, 100, 100))).restart()
    assert (first.usage().energy_mj, metered(saved=first.rows()).spent_in_a_day_j) == (0, 200)
    assert metered((None, 23 * 3600), saved=first.rows()).spent_in_a_day_j == 200
    assert metered((None, 25 * 3600), saved=first.rows()).spent_in_a_day_j == 0


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ({}, Restraint()),
        ({"health": Health(76)}, Restraint(slowed="it is warm")),
        ({"health": Health(50, under_volted=True)}, Restraint("its supply is under-volted")),
        ({"health": Health(battery_percent=19)}, Restraint("its battery is low")),
        ({"others_share": 0.9}, Restraint(slowed="it is busy with other work")),
        ({"minute": 6 * 60 + 29}, Restraint()),
        ({"minute": 6 * 60 + 30}, Restraint("it is outside its allowed hours")),
        ({"spent_j": 7200}, Restraint("its daily energy budget is spent")),
    ],
)
def test_a_guest_gives_way_and_returns(now, expected):
    guest = Guest(BOARD, Manners(parse_hours("22 - 6:30"), daily_wh=2))
    well = {
        "health": Health(60, False, 20),
        "others_share": 0.5,
        "minute": 23 * 60,
        "spent_j": 7199,
    }
    assert guest.review(**well | now, now_s=0) == guest.review(**well, now_s=1) == expected
    assert guest.review(**well, now_s=HOLD_S) == Restraint()


def test_a_hot_board_must_cool_well_before_it_goes_on():
    guest = Guest(BOARD, Manners())
    paused = [
        bool(guest.review(Health(c), 0, 0, 0, 60 * i).paused)
        for i, c in enumerate([79, 80, 76, 74, 79])
    ]
    assert paused == [False, True, True, False, False]


@pytest.mark.parametrize("text", ["10pm-6am", "22:00", "25:00-03:00", "0-24", "8:60-9"])
def test_hours_that_are_unclear_are_refused(text):
    with pytest.raises(ValueError, match="24-hour clock"):
        parse_hours(text)


def test_a_board_that_was_busy_with_its_own_job_does_not_hide_training():
    meter = metered((9, 120), (6, 100, 200))
    assert (meter.usage().training_mj, meter.spent_in_a_day_j) == (100_000, 100)


def test_the_wait_for_a_job_is_not_billed_and_idling_spends_no_budget():
    (meter := metered((None, 86_400, 200), (None, 10, 10))).forget_idling()
    assert (meter.usage().energy_mj, meter.spent_in_a_day_j) == (420_000, 20)


@pytest.mark.parametrize(("present", "online", "percent"), [(1, 0, 0), (0, 0, None), (1, 1, None)])
def test_only_a_battery_that_runs_the_board_counts(tmp_path, present, online, percent):
    battery = {"type": "Battery", "status": "Discharging", "capacity": 0, "present": present}
    write(tmp_path / "class/power_supply", {"a": battery, "b": {"type": "Mains", "online": online}})
    assert HealthSensors(tmp_path).read().battery_percent == percent


def test_a_meter_that_hangs_leaves_no_process_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(power, "COMMAND_LIMIT_S", 1)
    (sensor,) = find_sensors(tmp_path, f"sh -c 'sleep 60 & echo $! > {tmp_path}/pid; wait'")
    assert sensor.watts(1) is None
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        wait_for(lambda: child.status() == psutil.STATUS_ZOMBIE, 10)
