"""The tables of rotary positions."""

import hashlib

import numpy as np

from mpcnet.ml import rotary


def test_the_table_has_the_cosines_and_sines():
    positions = np.array([0, 1, 7, 1000, 131071])
    angles = np.tile(positions[:, None] * 5e5 ** -(np.arange(0, 64, 2) / 64), 2)
    table = rotary.table(rotary.Rope(rope_theta=5e5), 64, positions)
    np.testing.assert_allclose(table, np.stack([np.cos(angles), np.sin(angles)], -1), atol=1e-9)


def test_the_table_has_the_same_bits_on_every_host():
    scaling = {"factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
    rope = rotary.Rope(rope_type="llama3", original_max_position_embeddings=8192, **scaling)
    table = rotary.table(rope, 64, np.arange(0, 8192, 37))
    assert hashlib.sha256(table.astype("<f8").tobytes()).hexdigest()[:16] == "156fdda9df735fab"
