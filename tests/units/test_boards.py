import pytest

from edge_agent.meter import Meter, Reading
from fedling.board_files import detect_board, load_board
from fedling.errors import FedlingError
from fleet_lab.fleet_file import read_fleet


@pytest.mark.parametrize(
    ("model", "compatible", "name"),
    [
        ("Raspberry Pi Zero 2 W Rev 1.0", "", "pi-zero-2w"),
        ("Raspberry Pi Zero 2 Rev 1.0", "", "pi-zero-2w"),
        ("Raspberry Pi 3 Model B Plus Rev 1.3", "", "pi3b-plus"),
        ("Raspberry Pi 4 Model B Rev 1.4", "", "pi4"),
        ("Raspberry Pi 5 Model B Rev 1.0", "", "pi5"),
        ("NVIDIA Jetson Nano 2GB Developer Kit", "", "jetson-nano"),
        ("NVIDIA Jetson Xavier NX Developer Kit", "", "xavier-nx"),
        ("NVIDIA Orin Nano Developer Kit", "", "orin-nano"),
        ("NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super", "", "orin-nano"),
        ("NVIDIA Orin Jetson-Small Developer Kit", "nvidia,p3737-0000+p3701-0000", "agx-orin"),
        ("Some Other Board", "vendor,board", "generic"),
    ],
)
def test_a_board_is_detected(tmp_path, model, compatible, name):
    (tmp_path / "model").write_text(f"{model}\0")
    (tmp_path / "compatible").write_text(f"{compatible}\0")
    assert detect_board(tmp_path).name == name


def test_a_users_own_profile_sets_the_estimate(tmp_path):
    text = "{name: mine, cores: 2, memory_mib: 512, idle_w: 5, load_w: 9, train_gflops: 1}"
    (tmp_path / "mine.yaml").write_text(text)
    board = load_board("mine.yaml", tmp_path)
    meter = Meter(board, lambda: Reading(elapsed_s=10, cpu_s=10, bytes_up=10**6), {}, bytes)
    assert meter.usage().energy_mj == 72_400


def test_the_shipped_fleets_read():
    sizes = {name: len(read_fleet(name)) for name in ("demo", "field", "flaky", "mixed")}
    assert sizes == {"demo": 4, "field": 6, "flaky": 10, "mixed": 10}


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("[{board: pi44}]", "did you mean 'pi4'"),
        ("[{link: wi-fi}]", "line 1: .*did you mean 'wifi'"),
        ("[{name: a}, {name: a}]", "two devices are named 'a'"),
        ("[{faults: [{kind: stall}]}]", "line 1: .*one of at_s and at_round"),
        ("[{count: 9000}, {count: 9000}]", "more than 10,000 devices"),
    ],
)
def test_a_wrong_fleet_file_names_the_cause(tmp_path, devices, message):
    (tmp_path / "fleet.yaml").write_text(f"devices: {devices}")
    with pytest.raises(FedlingError, match=message):
        read_fleet(tmp_path / "fleet.yaml")
