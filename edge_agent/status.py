"""What `fedling-agent status` shows. It reads the saved rows, so it works on a stopped agent."""

from edge_agent.assignment import OUTBOX_KEY, TASK_KEY
from edge_agent.fitness import CALIBRATION_KEY
from edge_agent.home import Home
from edge_agent.machine import TROUBLE_KEY
from edge_agent.meter import USAGE_KEY
from edge_agent.replica import MODEL_PREFIX
from edge_agent.work import Calibration
from fedling.errors import PrivacyError
from fedling.files import is_locked
from fedling.machine import rows_under
from fedling.packing import pack, unpack
from fedling.protocol.messages import ModelParcel, Usage, energy_source
from fedling.store import read_rows


def describe(home: Home) -> dict[str, str]:
    membership, running = home.membership(), is_locked(home.lock)
    keys = (MODEL_PREFIX, TASK_KEY, OUTBOX_KEY, CALIBRATION_KEY, TROUBLE_KEY, USAGE_KEY)
    rows = read_rows(home.state, *keys)
    usage = unpack(rows.get(USAGE_KEY, pack([])), Usage)
    source, above_mj = (
        energy_source(usage.energy_mj, usage.measured_mj),
        usage.training_mj + usage.coding_mj + usage.radio_mj,
    )
    energy = f"{usage.energy_mj / 1000:.1f} J ({source}), {above_mj / 1000:.1f} J of it above idle"
    lines = {
        "device": f"{membership.bundle.name}, on a {membership.profile().name} board",
        "agent": "running" if running else "not running",
        "broker": ", ".join(membership.bundle.broker.urls),
        "data": membership.data,
        "model": "none yet",
        "work": "sending an update"
        if OUTBOX_KEY in rows
        else "training"
        if TASK_KEY in rows
        else "none",
        "traffic": f"{usage.bytes_up:,} bytes up, {usage.bytes_down:,} down",
        "energy": f"{energy}, {usage.cpu_ms / 1000:.1f} s of CPU",
    }
    if parcels := list(rows_under(rows, MODEL_PREFIX).values()):
        parcel = unpack(parcels[-1], ModelParcel)
        lines["model"] = f"version {parcel.version}, digest {parcel.model.hex()}"
    if CALIBRATION_KEY in rows:
        speed = unpack(rows[CALIBRATION_KEY], Calibration)
        lines["speed"] = speed.describe()
        if speed.choice.economy:
            lines["memory"] = speed.choice.economy
    if cap := home.cap():
        uses = ((p, used / 1e6, membership.cap_bytes[p] / 1e6) for p, used in cap.used().items())
        lines["cap"] = "; ".join(f"{used:.2f} of {most:g} MB {p}" for p, used, most in uses)
    if privacy := _privacy(home):
        lines["privacy"] = privacy
    if running and rows.get(TROUBLE_KEY):
        lines["trouble"] = rows[TROUBLE_KEY].decode()
    return lines


def _privacy(home: Home) -> str:
    try:
        return home.privacy_spent()
    except PrivacyError as error:
        return str(error)
