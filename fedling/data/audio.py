"""The `audio` format: the loudest stretch of each recording, as log-mel power (1, mels, frames).

Windows and bands are set in seconds and hertz, so any sample rate serves without resampling.
"""

import io
import os
from functools import lru_cache

import numpy as np
import soundfile

from fedling.data.blocks import DataError, Reading
from fedling.data.spec import DataSpec
from fedling.plan.format import Array

FRAMES_PER_S, WINDOW_S, MIN_HZ, BIN_HZ = 100, 0.025, 20, 25
FLOOR = 1e-9
"""A band's power at silence: just above the noise of sixteen bits."""

RATES_HZ = range(1000, 768_001)
_FRAMES_AT_ONCE = 256


def read_recording(file: str, reading: Reading) -> Array | None:
    # libsndfile would call a file that it may not open corrupt.
    descriptor = os.open(file, os.O_RDONLY)
    try:
        with soundfile.SoundFile(descriptor) as sound:
            playable = sound.frames and sound.samplerate in RATES_HZ
            if playable and np.isfinite(features := _features(sound, reading.spec)).all():
                return features
    except soundfile.SoundFileError:
        pass
    reading.skipped["corrupt or empty recordings"] += 1
    return None


def features_in_memory(sample: tuple[Array, int], spec: DataSpec) -> Array:
    wave, rate = sample if isinstance(sample, tuple) and len(sample) == 2 else (np.zeros(0), 0)
    if not len(wave := np.asarray(wave)) or rate not in RATES_HZ or wave.dtype.char not in "hifd":
        raise DataError(
            "give (wave, rate), with floats, int16 or int32 of shape (frames[, channels])"
        )
    scale = 1 if wave.dtype.kind == "f" else -np.iinfo(wave.dtype).min
    soundfile.write(file := io.BytesIO(), wave / scale, int(rate), "FLOAT", format="WAV")
    with soundfile.SoundFile(io.BytesIO(file.getvalue())) as sound:
        return _features(sound, spec)


def _features(sound: soundfile.SoundFile, spec: DataSpec) -> Array:
    """A short recording is centred in silence."""
    wave = _loudest(sound, round(spec.seconds * (rate := sound.samplerate)))
    window, bands, frames = (
        *_analysis(rate, spec.mels, spec.max_hz),
        round(spec.seconds * FRAMES_PER_S),
    )
    padded = np.zeros(round(spec.seconds * rate) + len(window), np.float32)
    left = (len(padded) - len(wave)) // 2
    padded[left : left + len(wave)] = wave - wave.mean()
    starts = ((np.arange(frames) + 0.5) * (rate / FRAMES_PER_S)).astype(int)
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(window))
    powers = np.empty((spec.mels, frames), np.float32)
    for first in range(0, frames, _FRAMES_AT_ONCE):
        some = slice(first, first + _FRAMES_AT_ONCE)
        spectra = np.fft.rfft(windows[starts[some]] * window, round(rate / BIN_HZ))
        powers[:, some] = (np.square(np.abs(spectra)) @ bands).T
    features: Array = np.log(powers + np.float32(FLOOR))[None]
    return features


def _loudest(sound: soundfile.SoundFile, length: int) -> Array:
    if sound.frames > length:
        step = sound.samplerate // FRAMES_PER_S
        blocks = (_mono(b) for b in sound.blocks(step * _FRAMES_AT_ONCE, dtype="float32"))
        energies = [b[: len(b) // step * step].reshape(-1, step).var(1) for b in blocks]
        totals, steps = np.cumsum(np.concatenate([[0], *energies])), length // step
        # Of stretches that hold the whole sound, the middle one centres it.
        sums = np.nan_to_num(totals[steps:] - totals[:-steps])
        best = np.flatnonzero(sums >= 0.99 * sums.max())
        sound.seek(min(step * int(best[len(best) // 2]), sound.frames - length))
    return _mono(sound.read(length, dtype="float32"))


def _mono(wave: Array) -> Array:
    if wave.ndim == 1:
        return wave
    mixed: Array = wave @ np.full(wave.shape[1], 1 / wave.shape[1], np.float32)
    return mixed


@lru_cache(maxsize=8)
def _analysis(rate: int, mels: int, max_hz: int) -> tuple[Array, Array]:
    """A Hann window, and triangular bands on the HTK mel scale that sum power over their width."""
    window = np.hanning(round(WINDOW_S * rate))
    size = round(rate / BIN_HZ)
    edges = 700 * np.expm1(np.linspace(np.log1p(MIN_HZ / 700), np.log1p(max_hz / 700), mels + 2))
    hz = np.fft.rfftfreq(size, 1 / rate)
    bands = np.stack([np.interp(hz, edges[i : i + 3], [0, 1, 0]) for i in range(mels)], 1)
    return window.astype(np.float32), (2 * bands / size / (window @ window)).astype(np.float32)
