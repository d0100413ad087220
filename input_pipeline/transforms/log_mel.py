"""Log-mel features as Vocos, Whisper and Kaldi compute them."""

import dataclasses
import functools
from typing import Literal, TypeVar

import grain
import numpy as np
import scipy.fft

from input_pipeline.errors import ConfigError, DataError
from input_pipeline.kernels import kernel
from input_pipeline.lanes import weighted_sum
from input_pipeline.records import Array, Record

_Count = TypeVar("_Count", int, Array)

# Frames are transformed this many values at a time, so that they stay in the processor's cache.
_CHUNK_VALUES = 2**17
_LANES = 16
_weighted_sum = weighted_sum(_LANES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """One definition of log-mel features. Sizes are in samples.

    Attributes:
        sample_rate: The rate that waveforms must have.
        hop: The distance between frames.
        num_bins: The number of mel filters.
        window_size: The length of a frame.
        fft_size: Its length once padded with zeros.
        extra_samples: Added to a clip's length before its whole hops are counted as frames.
        kaldi_frames: Frames are centred on the middle of their hop, lose their mean, and get
            pre-emphasis and Povey's window. Otherwise they are centred on its start, under Hann's.
        filters: Triangles that are straight in hertz (`htk`; `slaney`, with equal areas and its
            own scale) or in mels (`kaldi`).
        hertz: The lowest and highest frequency.
        magnitude: Whether filters take the magnitude, rather than the power.
        floor: The least value before the logarithm.
        whisper_range: Uses (log10 + 4) / 4, raised to at least the clip's peak less 2, rather than
            the natural logarithm.
    """

    sample_rate: int
    hop: int
    num_bins: int
    window_size: int
    fft_size: int
    extra_samples: int
    kaldi_frames: bool = False
    filters: Literal["htk", "slaney", "kaldi"]
    hertz: tuple[float, float]
    magnitude: bool = False
    floor: float
    whisper_range: bool = False

    def num_frames(self, samples: _Count) -> _Count:
        """The frames that a clip gives. Under one hop of audio, that can be none."""
        return (samples + self.extra_samples) // self.hop


PRESETS: dict[str, Preset] = {
    "vocos": Preset(
        sample_rate=24_000,
        hop=256,
        num_bins=100,
        window_size=1024,
        fft_size=1024,
        extra_samples=256,
        filters="htk",
        hertz=(0, 12_000),
        magnitude=True,
        floor=1e-7,
    ),
    "whisper": Preset(
        sample_rate=16_000,
        hop=160,
        num_bins=80,
        window_size=400,
        fft_size=400,
        extra_samples=0,
        filters="slaney",
        hertz=(0, 8000),
        floor=1e-10,
        whisper_range=True,
    ),
    "kaldi": Preset(
        sample_rate=16_000,
        hop=160,
        num_bins=80,
        window_size=400,
        fft_size=512,
        extra_samples=80,
        kaldi_frames=True,
        filters="kaldi",
        hertz=(20, 7600),
        floor=2**-23,
    ),
}


@dataclasses.dataclass(frozen=True)
class LogMel(grain.transforms.Map):
    """Adds `out_key`, float32 [frames, bins], from the mono waveform in `key`.

    The waveform must be at the preset's rate, with full scale at 1. `kaldi` is Lhotse's default
    fbank. `whisper` covers the clip alone. Whisper's own extractor first pads it to 30 s, which
    can change the last frame and makes every frame of silence `max(mel.max() - 2, -1.5)`, not 0.
    """

    preset: str = "vocos"
    _: dataclasses.KW_ONLY
    key: str = "waveform"
    out_key: str = "mel"

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise ConfigError(f"No log-mel preset {self.preset!r}. Use {', '.join(PRESETS)}.")

    def map(self, record: Record) -> Record:
        waveform = np.asarray(record[self.key])
        if waveform.ndim != 1 or waveform.dtype.kind != "f":
            raise DataError(
                f"Log-mels need {self.key!r} as floats of shape [samples], "
                f"but it is {waveform.dtype} {list(waveform.shape)}."
            )
        mel = _log_mel(np.ascontiguousarray(waveform, np.float32), PRESETS[self.preset])
        return {**record, self.out_key: mel}


class LogMelUnlessStored(LogMel):
    """Passes on a record that has `out_key` already, for a mix of audio and stored features."""

    def map(self, record: Record) -> Record:
        return record if self.out_key in record else super().map(record)


def _log_mel(waveform: Array, preset: Preset) -> Array:
    window, filters = _tables(preset)
    mel = np.empty((preset.num_frames(len(waveform)), preset.num_bins), np.float32)
    if len(mel) == 0:
        return mel
    if len(waveform) == 0:
        waveform = np.zeros(1, np.float32)
    lead = (preset.window_size - preset.hop * preset.kaldi_frames) // 2
    step = _CHUNK_VALUES // preset.fft_size
    buffer = np.empty((min(step, len(mel)), preset.fft_size), np.float32)
    for first in range(0, len(mel), step):
        rows = mel[first : first + step]
        frames = buffer[: len(rows)]
        start = first * preset.hop - lead
        _cut_frames(waveform, start, preset.hop, window, preset.kaldi_frames, frames)
        spectra = scipy.fft.rfft(frames, workers=1).view(np.float32)
        _apply_filters(spectra, *filters, preset.magnitude, preset.floor, rows)
    np.log(mel, out=mel)
    if preset.whisper_range:
        mel *= 0.25 / np.float32(np.log(10))
        mel += 1
        np.maximum(mel, mel.max() - 2, out=mel)
    return mel


@functools.cache
def _tables(preset: Preset) -> tuple[Array, tuple[Array, Array, Array]]:
    """The window, and the filters: where each one's weights lie, its first frequency, and those."""
    size = preset.window_size
    window = np.hanning(size) ** 0.85 if preset.kaldi_frames else np.hanning(size + 1)[:-1]
    filters = _filters(preset)
    rows, columns = np.nonzero(filters)
    bounds = np.searchsorted(rows, np.arange(preset.num_bins + 1))
    firsts, weights = (filters > 0).argmax(axis=1), filters[rows, columns].astype(np.float32)
    return window.astype(np.float32), (bounds, firsts, weights)


def _filters(preset: Preset) -> Array:
    """The weights, [bins, frequencies]. A mel scale's unit cancels out, so none is applied."""
    points = np.fft.rfftfreq(preset.fft_size, 1 / preset.sample_rate)
    low, high = preset.hertz
    if preset.filters == "slaney":
        # Linear up to 1 kHz, which is 15 mels; then 27 mels for each factor of 6.4.
        ends = [15 * f / 1000 if f < 1000 else 15 + 27 * np.log(f / 1000) / np.log(6.4)
                for f in (low, high)]  # fmt: skip
        mels = np.linspace(ends[0], ends[1], preset.num_bins + 2)
        corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    else:
        corners = np.geomspace(700 + low, 700 + high, preset.num_bins + 2) - 700
    if preset.filters == "kaldi":
        points, corners = np.log1p(points / 700), np.log1p(corners / 700)
    filters = np.stack(
        [np.interp(points, corners[i : i + 3], [0, 1, 0]) for i in range(preset.num_bins)]
    )
    if preset.filters == "slaney":
        filters *= (2 / (corners[2:] - corners[:-2]))[:, None]
    return filters


@kernel
def _cut_frames(
    waveform: Array, start: int, hop: int, window: Array, kaldi: bool, frames: Array
) -> None:
    """Fills `frames` with windowed frames from sample `start` on, mirroring past either end."""
    size, length = len(window), len(waveform)
    # Kaldi's mirror repeats the sample at the edge; the others' does not.
    repeat = 1 if kaldi else 0
    period = max(1, 2 * (length - 1 + repeat))
    raw = np.empty(size, np.float32)
    emphasis = np.float32(0.97)
    for t in range(len(frames)):
        first = start + t * hop
        if first >= 0 and first + size <= length:
            inside = waveform[first : first + size]
            for i in range(size):
                raw[i] = inside[i]
        else:
            for i in range(size):
                at = (first + i) % period
                raw[i] = waveform[at if at < length else period - repeat - at]
        frame = frames[t]
        if kaldi:
            # Four sums, because the compiler may not reorder one into something that overlaps.
            a = b = c = d = np.float32(0)
            for i in range(size // 4):
                a += raw[4 * i]
                b += raw[4 * i + 1]
                c += raw[4 * i + 2]
                d += raw[4 * i + 3]
            mean = (a + b + c + d) / np.float32(size)
            frame[0] = 0  # Povey's window starts at 0.
            for i in range(size - 1):
                frame[i + 1] = (raw[i + 1] - mean - emphasis * (raw[i] - mean)) * window[i + 1]
        else:
            for i in range(size):
                frame[i] = raw[i] * window[i]
        frame[size:] = 0


@kernel
def _apply_filters(
    spectra: Array,
    bounds: Array,
    firsts: Array,
    weights: Array,
    magnitude: bool,
    floor: float,
    mel: Array,
) -> None:
    """Fills `mel` from spectra whose real and imaginary parts alternate, some frames at once."""
    own = np.empty(spectra.shape[1] // 2, np.float32)
    energy = np.zeros((len(own), _LANES), np.float32)
    bands, least = np.empty((mel.shape[1], _LANES), np.float32), np.float32(floor)
    source, target = np.int64(energy.ctypes.data), np.int64(bands.ctypes.data)
    table, step = np.int64(weights.ctypes.data), 4 * _LANES
    for first in range(0, len(spectra), _LANES):
        count = min(_LANES, len(spectra) - first)
        for lane in range(count):
            parts = spectra[first + lane]
            for i in range(len(own)):
                own[i] = parts[2 * i] * parts[2 * i] + parts[2 * i + 1] * parts[2 * i + 1]
            if magnitude:
                for i in range(len(own)):
                    own[i] = np.sqrt(own[i])
            for i in range(len(own)):
                energy[i, lane] = own[i]
        for band in range(len(bands)):
            start, taps = bounds[band], bounds[band + 1] - bounds[band]
            at = source + step * firsts[band]
            _weighted_sum(at, step, table + 4 * start, taps, target + step * band)
        for lane in range(count):
            row = mel[first + lane]
            for band in range(len(row)):
                row[band] = least if bands[band, lane] < least else bands[band, lane]
