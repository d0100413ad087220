import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom

import input_pipeline as ip

LENGTHS = [(1, 1), (1, 420), (1400, 1), (2, 2), (3, 200), (257, 64), (1024, 256), (1400, 420)]


def from_scipy(lengths, frames, tokens, scale=1.0, floor=0.0, trials="n_minus_1"):
    prior = np.full((len(lengths), frames, tokens), -1e4)
    for row, (own_frames, own_tokens) in enumerate(lengths):
        t, n = np.arange(1, own_frames + 1)[:, None], own_tokens - (trials == "n_minus_1")
        values = betabinom.logpmf(np.arange(own_tokens), n, scale * t, scale * (own_frames + 1 - t))
        prior[row, :own_frames, :own_tokens] = np.maximum(values, np.log(floor) if floor else -1e9)
    return prior


def on_host(lengths, frames, tokens, **settings):
    mlens, tlens = np.array(lengths, np.int32).T
    batch = {"mel": np.empty((len(lengths), frames, 0)), "tok": np.empty((len(lengths), tokens))}
    prior = ip.transforms.AlignmentPrior(**settings)
    return prior.map({**batch, "mlens": mlens, "tlens": tlens})["prior"]


def on_device(lengths, frames, tokens, **settings):
    mlens, tlens = np.array(lengths, np.int32).T
    prior = functools.partial(ip.alignment_prior, num_frames=frames, num_tokens=tokens, **settings)
    return np.asarray(jax.jit(prior)(tlens, mlens))


@pytest.mark.parametrize(
    "settings", [{}, {"scale": 0.05}, {"scale": 2.5, "trials": "n"}, {"floor": 1e-8}], ids=str
)
def test_host_and_device_match_scipy_from_1x1_to_1400x420(settings):
    expected = from_scipy(LENGTHS, 1400, 420, **settings)
    for compute in (on_host, on_device):
        prior = compute(LENGTHS, 1400, 420, **settings)
        assert (prior.dtype, prior.shape) == (np.float32, expected.shape)
        assert np.abs(prior - expected).max() < 1e-3


@given(
    st.lists(st.tuples(st.integers(1, 70), st.integers(1, 35)), min_size=1, max_size=3),
    st.integers(0, 3),
    st.sampled_from(["n", "n_minus_1"]),
)
def test_padding_never_changes_a_rows_prior(lengths, padding, trials):
    frames, tokens = (np.max(lengths, axis=0) + padding).tolist()
    expected = from_scipy(lengths, frames, tokens, trials=trials)
    np.testing.assert_allclose(on_host(lengths, frames, tokens, trials=trials), expected, atol=1e-4)


@pytest.mark.parametrize("compute", [on_host, on_device])
def test_two_frames_and_three_tokens_give_sixths_and_empty_rows_only_padding(compute):
    prior = compute([(2, 3), (0, 3), (2, 0)], 2, 3)
    np.testing.assert_allclose(6 * np.exp(prior[0]), [[3, 2, 1], [1, 2, 3]], rtol=1e-6)
    assert (prior[1:] == -1e4).all()


def test_lengths_past_the_batch_are_refused():
    with pytest.raises(ValueError, match="4 frames, 3 tokens"):
        on_host([(5, 3)], 4, 3)


@pytest.mark.parametrize("compute", [on_host, on_device])
@pytest.mark.parametrize(("name", "value"), [("scale", 0), ("floor", 2), ("trials", "N")])
def test_a_bad_setting_is_named(compute, name, value):
    with pytest.raises(ip.ConfigError, match=f"prior.{name}="):
        compute([(2, 2)], 2, 2, **{name: value})
