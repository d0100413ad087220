"""Damaged copies of valid files, for tests that a parser fails only with DataError."""

from hypothesis import strategies as st

_PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from(
    [b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"-1", b"9"]
)


@st.composite
def damaged(draw, original):
    """Draws `original` with a few spans overwritten, inserted or removed, or its end cut off."""
    data = bytearray(original)
    # Hypothesis's own integers favour the ends of a range, which would spare most of the file.
    random = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        start, patch = random.randrange(len(data) + 1), draw(_PATCHES)
        action = random.choice(["overwrite"] * 7 + ["insert", "remove", "cut"])
        stop = {"insert": start, "cut": len(data)}.get(action, start + len(patch))
        data[start:stop] = patch if action in ("overwrite", "insert") else b""
    return bytes(data)
