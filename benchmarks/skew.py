"""Skewed and mislabelled fleets, as studies of simulated runs.

    python benchmarks/skew.py FASHION MNIST OUT [PART ...]

FASHION and MNIST are folders with train.npz and test.npz. Results are kept in OUT, so the benchmark
resumes where it stopped. Trusted and anchor samples are drawn at random from the training set.

    remedies     each remedy under each skew
    defaults     two classes a device beside an IID split, for three models with default settings
    niid         NIID-Bench's LeNet and ten devices, in fewer passes and bytes than it took
    mislabelled  wrong labels on MNIST, beside a clean fleet and beside the honest devices alone
"""

import json
from pathlib import Path

import click
import numpy as np

from fedling.shipped import MODELS
from fleet_lab.scenario import arrange
from fleet_lab.simulation.fleet import SimulatedFleet
from fleet_lab.split import split_rows
from fleet_lab.study.run import run_study

ZOO, SMALL = Path(__file__).resolve().with_name("zoo.py"), MODELS / "scsk/model.py"
SKEWS = "classes:2", "dirichlet:0.5", "features:0.9", "quantity:0.5"


def drawn(data: Path, count: int, file: Path) -> Path:
    if not file.exists():
        train = np.load(data / "train.npz")
        rows = np.random.default_rng(0).permutation(len(train["y"]))[:count]
        np.savez(file, x=train["x"][rows], y=train["y"][rows])
    return file


def generator(data: Path, out: Path) -> Path:
    """Trained by a fleet with two classes a device."""
    if not (file := out / "generator.onnx").exists():
        job = MODELS / "generator/job.yaml"
        fleet = SimulatedFleet(arrange(job, data / "train.npz", out, 10, "classes:2"))
        fleet.finish()
        file.write_bytes(fleet.model())
    return file


def case(name: str, split: str, *settings: str, **more: object) -> dict:
    return {"name": f"{name}, {split}", "devices": 10, "split": split, "set": settings} | more


def remedies(data: Path, out: Path) -> list[dict]:
    normed = f"model={ZOO}:normed"
    ways = {
        "FedSGD": ["schedule=sync", "training.local_steps=1", "training.learning_rate=0.3"],
        "FedAvg": ["server.optimizer=average"],
        "FedProx": ["server.optimizer=average", "training.proximal=0.1"],
        "momentum": ["server.optimizer=momentum"],
        "FedAdam": ["server.optimizer=adam"],
        "default": [],
        "no defences": ["defences=none"],
        "trusted": [f"data.trusted={drawn(data, 100, out / 'trusted.npz')}"],
        "label-aware": ["training.label_aware=true"],
        "augmented": ["training.augment={crop: 1, flip: true}"],
        "anchors": [f"data.anchor={drawn(data, 200, out / 'anchor.npz')}"],
        "generated": [f"data.generator={generator(data, out)}"],
        "personal": ["training.personal_pull=1"],
        "BatchNorm": [normed],
        "FedBN": [normed, "training.local_norms=true"],
    }
    short = "training.local_steps=20", "rounds=30"
    cases = [case(name, split, *short, *ways[name]) for name in ways for split in SKEWS]
    cases += [
        case(f"FedAvg, {name}", SKEWS[0], *short, *ways["FedAvg"], *ways[name])
        for name in ("label-aware", "anchors", "generated")
    ]
    cases += [case("GroupNorm", SKEWS[0], *short, f"model={ZOO}:group_normed")]
    return [case("default", "iid", *short), *cases]


def defaults(_data: Path, _out: Path) -> list[dict]:
    models = {"CNN": f"{SMALL}:build", "MLP": f"{ZOO}:narrow_mlp", "LeNet": f"{ZOO}:lenet"}
    splits = "iid", "classes:2"
    return [case(name, split, f"model={models[name]}") for name in models for split in splits]


def niid(_data: Path, _out: Path) -> list[dict]:
    given = f"model={ZOO}:lenet", "evaluate_every=100", "data.holdout=0", "rounds=500"
    given += "training.local_steps=2", "training.batch_size=64", "training.learning_rate=0.1"
    return [case("LeNet", split, *given) for split in ("classes:2", "classes:1")]


def mislabelled(data: Path, out: Path) -> list[dict]:
    trusted, cases = f"data.trusted={drawn(data, 100, out / 'trusted.npz')}", []
    for split in ("iid", "dirichlet:0.5"):
        cases += [case("clean", split), case("2 wrong", split, mislabel=2)]
        cases += [case("2 wrong, no defences", split, "defences=none", mislabel=2)]
        for wrong in (5, 8):
            honest = str(honest_folders(data, split, wrong, out))
            cases += [case(f"{wrong} wrong, trusted", split, trusted, mislabel=wrong)]
            cases += [{"name": f"{10 - wrong} honest, {split}", "split": "folders", "data": honest}]
    return cases


def honest_folders(data: Path, split: str, wrong: int, out: Path) -> Path:
    """The very samples that the honest devices get in the whole fleet."""
    if not (folder := out / f"{split}-{wrong}").exists():
        train = dict(np.load(data / "train.npz"))
        for index, rows in list(enumerate(split_rows(train["y"], 10, split, 0)))[wrong:]:
            (folder / f"d{index}").mkdir(parents=True)
            np.savez(folder / f"d{index}/data.npz", x=train["x"][rows], y=train["y"][rows])
    return folder


PARTS = {part.__name__: part for part in (remedies, defaults, niid, mislabelled)}


@click.command()
@click.argument("fashion", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("mnist", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("out", type=click.Path(path_type=Path, resolve_path=True))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(fashion: Path, mnist: Path, out: Path, parts: tuple[str, ...]) -> None:
    for name in parts or PARTS:
        data, folder = mnist if name == "mislabelled" else fashion, out / name
        folder.mkdir(parents=True, exist_ok=True)
        study = {
            "job": str(MODELS / "fashion_mnist/job.yaml"),
            "data": str(data / "train.npz"),
            "methods": ["federated"],
            "set": [f"model={SMALL}:build", f"data.test={data}/test.npz", "evaluate_every=5"],
            "cases": PARTS[name](data, folder),
        }
        (folder / "study.yaml").write_text(json.dumps(study))
        for row in run_study(folder / "study.yaml", folder):
            (outcome,) = row.outcomes.values()
            scores = (f"{k} {v:.2%}" for k, v in outcome.metrics.items() if "accuracy" in k)
            suspects = f"suspects: {' '.join(outcome.suspects) or 'none'}"
            print(row.case, *scores, f"{outcome.bytes:,} bytes", suspects, sep="; ", flush=True)


if __name__ == "__main__":
    main()
