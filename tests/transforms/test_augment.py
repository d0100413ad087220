import grain
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from input_pipeline.errors import ConfigError, DataError
from input_pipeline.transforms.augment import (
    AddNoise,
    ChangeSpeed,
    Gain,
    SpecAugment,
    length_at_speed,
)


def frozen(values):
    array = np.array(values, np.float32)
    array.flags.writeable = False
    return array


def hiss(*shape):
    return frozen(np.random.default_rng(shape).normal(0, 0.1, shape))


TONE = frozen(np.sin(2 * np.pi * 400 * np.arange(16_000) / 16_000))


def draws(transform, field, value, count=200):
    dataset = grain.MapDataset.source([{field: value}] * count).random_map(transform, seed=0)
    return np.stack([dataset[i][field] for i in range(count)])


def add_noise(noise, **options):
    options = {"min_snr_db": 10, "max_snr_db": 10, **options}
    return AddNoise(noise=[{"waveform": waveform} for waveform in noise], **options)


@pytest.mark.parametrize(
    "transform", [Gain(max_db=6), add_noise([hiss(50), hiss(5000)]), SpecAugment(key="waveform")]
)
def test_a_seed_decides_the_result_and_the_input_is_left_alone(transform):
    value = hiss(100, 80) if isinstance(transform, SpecAugment) else hiss(1000)
    record = {"waveform": value, "id": "a"}
    a, b, c = (transform.random_map(record, np.random.default_rng(seed)) for seed in (0, 0, 1))
    np.testing.assert_equal(a, b)
    assert not np.array_equal(a["waveform"], c["waveform"])
    assert (a["id"], a["waveform"].dtype) == ("a", np.float32)
    assert record["waveform"] is value


def test_gain_covers_its_range_in_decibels():
    decibels = 20 * np.log10(draws(Gain(max_db=6), "waveform", frozen([1])))
    assert -6 <= decibels.min() < -5.5
    assert 5.5 < decibels.max() <= 6


@pytest.mark.parametrize("length", [7, 15_999, 16_000, 40_000])
def test_noise_of_any_length_is_added_at_the_snr(length):
    added = draws(add_noise([hiss(length)]), "waveform", TONE, 5) - TONE
    np.testing.assert_allclose(10 * np.log10(TONE.var() / (added**2).mean(1)), 10, atol=1e-3)
    np.testing.assert_allclose(added[:, length:], added[:, :-length], atol=1e-6)


def test_noise_follows_its_probability_and_range():
    transform = add_noise([hiss(99)], min_snr_db=0, max_snr_db=20, probability=0.25)
    power = ((draws(transform, "waveform", TONE, 400) - TONE) ** 2).mean(1)
    snr = 10 * np.log10(TONE.var() / power[power > 0])
    assert 70 < len(snr) < 130
    assert 0 <= snr.min() < 2
    assert 18 < snr.max() <= 20


@pytest.mark.parametrize(
    ("speech", "noise"),
    [(TONE, frozen([0] * 9)), (TONE, frozen([])), (TONE * 0, hiss(9)), (frozen([]), hiss(9))],
)
def test_silence_on_either_side_adds_nothing(speech, noise):
    np.testing.assert_array_equal(draws(add_noise([noise]), "waveform", speech, 1)[0], speech)


@pytest.mark.parametrize(("frames", "widest"), [(20, 4), (60, 6)])
def test_masks_are_whole_spans_of_every_allowed_width_and_place(frames, widest):
    mel = hiss(frames, 10)
    transform = SpecAugment(
        time_masks=1, time_mask_frames=6, frequency_masks=1, frequency_mask_bins=3
    )
    results = draws(transform, "mel", mel, 1000)
    masked = results != mel
    rows, columns = masked.all(2), masked.all(1)
    np.testing.assert_array_equal(masked, rows[:, :, None] | columns[:, None, :])
    np.testing.assert_allclose(results[masked], mel.mean())
    assert set(rows.sum(1)) == set(range(widest + 1))
    assert set(columns.sum(1)) == {0, 1, 2, 3}
    assert rows.any(0).all()
    assert columns.any(0).all()


@pytest.mark.filterwarnings("error")
def test_masks_fit_features_smaller_than_they_are():
    for shape in [(0, 80), (1, 2)]:
        assert draws(SpecAugment(), "mel", hiss(*shape), 9).shape == (9, *shape)
    with pytest.raises(DataError, match=r"'mel' as \[frames, bins\], not \[5\]"):
        draws(SpecAugment(), "mel", hiss(5))


def test_speed_raises_the_pitch_as_it_shortens():
    faster = ChangeSpeed().map({"waveform": TONE, "speed": 1.25})["waveform"]
    expected = np.sin(2 * np.pi * 500 * np.arange(12_800) / 16_000)
    np.testing.assert_allclose(faster[200:-200], expected[200:-200], atol=1e-4)


@hypothesis.given(st.integers(0, 3000), st.sampled_from([0.8, 0.9, 1, 1.1, 2]) | st.floats(0.5, 2))
def test_length_at_a_speed_is_the_predicted_one(samples, speed):
    length = len(ChangeSpeed().map({"waveform": TONE[:samples], "speed": speed})["waveform"])
    assert length == length_at_speed(samples, speed)
    assert length == length_at_speed(np.int32([samples]), np.array([speed]))[0]
    assert length == pytest.approx(samples / speed, abs=1.2)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Gain(max_db=-1), "Gain.max_db=-1"),
        (lambda: add_noise([]), "no records"),
        (lambda: add_noise([TONE], min_snr_db=11), "min_snr_db=11"),
        (lambda: add_noise([TONE], probability=50), "probability=50"),
        (lambda: SpecAugment(frequency_mask_bins=-1), "frequency_mask_bins=-1"),
        (lambda: length_at_speed(5, 0.0), "speed must be"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ConfigError, match=words):
        make()
