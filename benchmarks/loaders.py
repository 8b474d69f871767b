"""CPU time to prepare images, audio and arrays, beside the obvious script for each.

    python benchmarks/loaders.py CIFAR_IMAGES RECORDINGS

CIFAR_IMAGES holds class folders, and RECORDINGS the spoken digits. Fedling's time covers finding
the files, reading them and writing its cache; `again` is a restart with that cache. Scripts keep
their result in memory. Each figure is the least of three turns. table_readers.py times tables.
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageOps
from scipy import signal
from scipy.io import wavfile

from fedling.data.shelf import Shelf
from fedling.data.sources import Source
from fedling.data.spec import DataSpec


def with_pillow(folder: Path, side: int) -> object:
    files = sorted(folder.glob("*/*.jpg"))
    images = (ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files)
    x = np.stack([np.asarray(image.resize((side, side))) for image in images])
    return x, np.unique([file.parent.name for file in files], return_inverse=True)


def with_scipy(folder: Path) -> object:
    edges, hz = 700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), 42)), np.linspace(0, 8000, 257)
    bands, features = np.stack([np.interp(hz, edges[i : i + 3], [0, 1, 0]) for i in range(40)]), []
    for file in sorted(folder.glob("*/*.wav")):
        rate, wave = wavfile.read(file)
        wave = signal.resample_poly(wave / 32768, 16_000, rate)[:16_000]
        power = signal.spectrogram(
            np.pad(wave, (0, 16_000 - len(wave))), 16_000, "hann", 400, 240, 512
        )[2]
        features.append(np.log(bands @ power + 1e-9))
    return np.stack(features)


def with_numpy(folder: Path) -> object:
    files = [np.load(file) for file in sorted(folder.glob("*/*.npz"))]
    return [np.concatenate([file[name] for file in files]) for name in "xy"]


def least_s(work: Callable[[], object], before: Callable[[], object] = int) -> float:
    times_s = []
    for _ in range(3):
        before()
        started_s = time.process_time()
        work()
        times_s.append(time.process_time() - started_s)
    return min(times_s)


def compare(
    title: str, files: list[Path], spec: DataSpec, script: Callable[[Path], object]
) -> None:
    for count in (len(files) // 10, len(files)):
        with tempfile.TemporaryDirectory() as name:
            data, cache = Path(name, "data"), Path(name, "cache")
            for index, file in enumerate(files[:count]):
                (data / str(index % 10)).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, data / str(index % 10) / f"{index}{file.suffix}")

            def read(data: Path = data, cache: Path = cache) -> object:
                return Shelf(cache, Source(data)).stock(spec)

            ours_s = least_s(read, partial(shutil.rmtree, cache, ignore_errors=True))
            again_s, theirs_s = least_s(read), least_s(partial(script, data))
        figures = f"{ours_s:.3f} s, again {again_s:.3f} s, script {theirs_s:.3f} s"
        print(f"{count:,} {title}: {figures}: {ours_s / theirs_s:.2f}", flush=True)


@click.command()
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.argument("recordings", type=click.Path(exists=True, path_type=Path))
def main(images: Path, recordings: Path) -> None:
    small, spec = sorted(images.glob("*/*.jpg"))[:10_000], DataSpec(format="images")
    compare("images of 32 by 32", small, spec, partial(with_pillow, side=32))
    compare("recordings", sorted(recordings.glob("*.wav")), DataSpec(format="audio"), with_scipy)
    with tempfile.TemporaryDirectory() as name:
        Image.open(small[0]).resize((2592, 1944)).save(photo := Path(name, "a.jpg"), quality=90)
        compare("photos of 5 megapixels", [photo] * 50, spec, partial(with_pillow, side=64))
        x = np.stack([np.asarray(Image.open(file)) for file in small[:3000]])
        np.savez_compressed(arrays := Path(name, "a.npz"), x=x, y=np.arange(len(x)) % 10)
        compare("compressed .npz files of 9 MB", [arrays] * 10, DataSpec(), with_numpy)


if __name__ == "__main__":
    main()
