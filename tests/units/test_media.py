"""Photos and recordings, as cameras and recorders write them."""

import numpy as np
import pytest
import soundfile
from PIL import ExifTags, Image
from support.data import dataset, everything, job_of, tone, write_photos, write_tones

from fedling.data.audio import features_in_memory, read_recording
from fedling.data.blocks import DataError, Reading
from fedling.data.images import read_image

UPRIGHT = np.zeros((96, 64, 3), np.uint8)
UPRIGHT[:48, :32] = 160
SPEC = job_of(format="images", size=(12, 8), colour="rgb").spec
AUDIO = job_of(format="audio", max_hz=4000).spec


def expect_upright(file):
    pixels = read_image(str(file), Reading(SPEC)).astype(int)
    assert pixels.shape == (3, 12, 8)
    assert abs(pixels[:, :5, :3] - 160).max() < 8
    assert max(pixels[:, 7:].max(), pixels[:, :, 5:].max()) < 8


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(m, "jpg") for m in ("RGB", "L", "CMYK")] + [(m, "png") for m in ("RGBA", "LA", "P", "I;16")],
)
def test_every_colour_mode_gives_the_same_pixels(tmp_path, mode, suffix):
    deep = Image.fromarray(UPRIGHT[..., 0].astype(np.uint16) * 257)
    image = (
        deep if mode == "I;16" else Image.fromarray(UPRIGHT).convert(mode, palette=Image.ADAPTIVE)
    )
    image.save(file := tmp_path / f"a.{suffix}")
    expect_upright(file)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(tmp_path, suffix, orientation):
    up, across = UPRIGHT, UPRIGHT.swapaxes(0, 1)
    stored = [
        up,
        up[:, ::-1],
        up[::-1, ::-1],
        up[::-1],
        across,
        across[::-1],
        across[::-1, ::-1],
        across[:, ::-1],
    ]
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored[orientation - 1]).save(file := tmp_path / f"a.{suffix}", exif=exif)
    expect_upright(file)


def test_what_is_no_good_is_skipped_and_counted(tmp_path):
    write_photos(tmp_path, ["red", "blue"], 4)
    whole = (tmp_path / "red/0-0.JPG").read_bytes()
    files = {
        "red/cut.jpg": whole[:-60],
        "red/empty.png": b"",
        "stray.jpg": whole,
        "red/a.heic": b"x",
    }
    for name, content in (files | {"red/.DS_Store": b"x", "README.md": b"x"}).items():
        (tmp_path / name).write_bytes(content)
    data = dataset(tmp_path, format="images", holdout=0)
    assert (len(data.train), data.plan.schema.classes) == (8, ("blue", "red"))
    assert data.skipped == {
        "corrupt images": 2,
        "files outside a class folder": 1,
        "files that are not JPEG or PNG": 1,
    }


def test_small_grey_images_stay_as_they_are(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(UPRIGHT[..., 0]).save(tmp_path / "a/1.png")
    assert np.array_equal(
        everything(dataset(tmp_path, format="images").train).x[0, 0],
        UPRIGHT[..., 0] / np.float32(255),
    )


def test_folders_of_folders_need_a_pattern(tmp_path):
    for part in ("train", "test"):
        write_photos(tmp_path / part, ["red", "blue"], 2)
    with pytest.raises(DataError, match=r"unclear which.*data\.pattern"):
        dataset(tmp_path, format="images")
    data = dataset(tmp_path, format="images", pattern="train/{label}/*", holdout=0)
    assert (everything(data.train).y.tolist(), sum(data.skipped.values())) == ([0, 0, 1, 1], 4)


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"),
    [(11_025, 1, "PCM_16"), (16_000, 2, "PCM_24"), (44_100, 2, "FLOAT"), (96_000, 6, "PCM_32")],
)
def test_any_rate_and_channels_give_the_same_features(tmp_path, rate, channels, subtype):
    wave = np.tile(tone(1000, rate)[:, None], channels)
    soundfile.write(file := tmp_path / "a.wav", wave, rate, subtype)
    found, plain = (
        read_recording(str(file), Reading(AUDIO)),
        features_in_memory((tone(1000, 8000), 8000), AUDIO),
    )
    assert found.shape == (1, 40, 100)
    assert abs(found - plain)[plain > -12].max() < 0.15
    # The bands add up to a sine's power, and the loudest is that of 1 kHz, or 1,000 mel.
    assert np.exp(found[0, :, 50]).sum() == pytest.approx(0.3**2 / 2, rel=0.05)
    assert found[0, :, 50].argmax() == round((1000 - 31.7) / (2146.1 - 31.7) * 41) - 1


def test_the_sound_is_found_in_a_long_recording():
    wave = tone(1000, 8000)
    long = np.concatenate([np.zeros(8000 * 7), wave, np.zeros(8000)])
    found, plain = (features_in_memory((each, 8000), AUDIO) for each in (long, wave))
    assert abs(np.exp(found).sum(1).argmax() - np.exp(plain).sum(1).argmax()) <= 1


def test_labels_come_from_a_file_name_pattern(tmp_path):
    folder = write_tones(tmp_path / "clips", 8000, 4)
    (folder / "low_broken.wav").write_bytes(b"RIFF")
    soundfile.write(folder / "low_empty.wav", np.zeros(0), 8000)
    data = dataset(folder, format="audio", pattern="{label}_*.wav", holdout=0)
    assert (data.plan.schema.classes, len(data.train)) == (("high", "low", "mid"), 12)
    assert data.skipped == {"corrupt or empty recordings": 2}
    assert everything(data.train).x.mean((0, 1, 3)) == pytest.approx(0, abs=1e-3)


def test_every_class_has_a_say_in_the_size_whatever_its_name(tmp_path):
    for name, count, mode, side in (("a", 50, "L", 8), ("license", 150, "RGB", 16)):
        (tmp_path / name).mkdir()
        for index in range(count):
            Image.new(mode, (side, side)).save(tmp_path / name / f"{index}.png")
    plan = dataset(tmp_path, format="images").plan
    assert (plan.recipe.sample.shape, plan.schema.classes) == ((3, 16, 16), ("a", "license"))
