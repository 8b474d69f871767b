"""What a device's data holds, as `join` and `doctor` tell it."""

from collections import Counter

from edge_agent.home import Home
from edge_agent.owners_loader import source_of
from fedling.data.blocks import DataError, Reading
from fedling.data.dataset import Dataset
from fedling.data.shelf import Shelf
from fedling.data.sources import FILE_NAMES, KINDS, Source
from fedling.data.spec import DataSpec, counted
from fedling.plan.format import Plan


def describe_data(home: Home, plan: Plan | None) -> str:
    source = source_of(home.membership())
    if plan is None:
        return _without_a_job(source, bool(home.membership().loader))
    data = Dataset(Shelf(home.cache, source).stock(plan.schema.spec), plan)
    data.require(data.train)
    skipped = f"; skipped {counted(data.skipped)}" * bool(data.skipped)
    samples = f"{len(data.train) + len(data.held):,} samples of shape {data.stock.sample.shape}"
    return f"{samples}, which fit the job's model{skipped}"


def _without_a_job(source: Source, own_loader: bool) -> str:
    """Only the job says how to read the other formats, or whether labels are needed."""
    found = Counter(
        kind for kind, names in FILE_NAMES.items() for n in source.names(kind) if names.search(n)
    )
    if own_loader or list(found) == ["arrays"]:
        read, reading = source.reader("arrays"), Reading(DataSpec(), labelled=False)
        blocks = (b for name, _ in source.stamps("arrays", Counter()) for b in read(name, reading))
        return f"{sum(len(block.x) for block in blocks):,} samples"
    if not found and source.path.is_dir():
        raise DataError(f"no samples: {source.path} holds no tables, images, recordings or arrays")
    files = ", ".join(
        f"{count:,} {KINDS[kind]} file{'s' * (count > 1)}" for kind, count in found.items()
    )
    return f"{files or 'one file'}, to be read as the job says"
