import zlib

import numpy as np
import pytest
import torch

from apex.errors import FormatError
from apex.learner.dataset import DeviceTransfer
from apex.replay import Field
from apex.replay.blocks import Layout
from apex.replay.reader import Buffers, Reader


def sample_block(side):
    """Five items with every kind of field. Large sides make it compress."""
    rng = np.random.default_rng(side)
    stack = Field((2, 3, side, side), "uint8", pool="frames", stack_axes=2)
    vector = Field((7,), "float64", pool="vectors")
    plain = {"mask": Field((3,), "bool"), "action": Field((2,), "float16"), "step": Field((), "int64")}
    layout = Layout({"sequence": stack, "before": vector, "after": vector, **plain})
    frames, vectors = rng.integers(0, 256, (9, 1, side), np.uint8).repeat(side, 1), rng.random((6, 7))
    columns = {
        "sequence": frames[rng.integers(9, size=(5, 2, 3))],
        "before": vectors[:5],
        "after": vectors[1:],
        "mask": rng.random((5, 3)) < 0.5,
        "action": rng.random((5, 2)).astype(np.float16),
        "step": np.arange(5) - 2**62,
    }
    return layout, columns, layout.seal(layout.pack_values(columns))


def resealed(block, at, value):
    """A wrong byte under a right checksum, as a faulty writer would store it."""
    body = block[:at] + bytes([value]) + block[at + 1 : -4]
    return body + zlib.crc32(body).to_bytes(4, "little")


@pytest.mark.parametrize("side", [2, 20, 84])
def test_items_come_back_byte_for_byte(side):
    layout, columns, block = sample_block(side)
    offsets = np.array([4, 0, 2, 2])
    for name, column in Reader(layout).gather([block] * 4, offsets).items():
        assert column.dtype == columns[name].dtype
        np.testing.assert_array_equal(column, columns[name][offsets])


def test_repeated_rows_are_stored_once():
    layout, columns, _ = sample_block(84)
    assert len(layout.pack_values(columns)) < 10 * 84 * 84  # 9 frames, for 30 in the items


@pytest.mark.parametrize("side", [2, 84])
def test_any_changed_byte_and_any_cut_is_noticed(side):
    layout, _, block = sample_block(side)
    for at in range(0, len(block), 7):
        for damaged in (block[:at] + bytes([block[at] ^ 1]) + block[at + 1 :], block[:at]):
            with pytest.raises(FormatError, match="damaged"):
                Reader(layout).gather([damaged], np.array([0]))


@pytest.mark.parametrize("side", [2, 20, 84])
@pytest.mark.parametrize("at", range(1, 12))
def test_a_wrong_header_is_refused_before_it_sizes_anything(side, at):
    layout, _, block = sample_block(side)
    with pytest.raises(FormatError, match="damaged"):
        Reader(layout).gather([resealed(block, at, 255)], np.array([0]))


def test_a_newer_format_asks_for_an_upgrade():
    layout, _, block = sample_block(2)
    with pytest.raises(FormatError, match=r"format 2.*upgrade"):
        Reader(layout).gather([resealed(block, 0, 2)], np.array([0]))


@pytest.mark.parametrize("width", [4, 40_000])
def test_an_index_or_offset_outside_the_block_is_refused(width):
    layout = Layout({"x": Field((width,), "uint8", pool="rows")})
    block = layout.seal(layout.pack({"x": np.array([0, 1])}, {"rows": np.zeros((1, width))}))
    for offset in (1, 2):
        with pytest.raises(FormatError, match="damaged"):
            Reader(layout).gather([block], np.array([offset]))


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize("stacks", [True, False])
def test_threads_read_any_mix_of_compressed_and_raw_blocks(side, stacks):
    rng = np.random.default_rng(side)
    field = Field((4, side, side), "uint8", pool="frames", stack_axes=1)
    layout, blocks, wanted = Layout({"obs": field, "next_obs": field}), [], []
    for number in range(700):
        count, n = rng.integers(1, 9), 1 + number // 300  # Later items span more rows than the first ones.
        frames = rng.integers(rng.choice([2, 256]), size=(count + 3 + n, 1, side)).repeat(side, 1).astype(np.uint8)
        frames = rng.integers(256, size=frames.shape, dtype=np.uint8) if number % 3 == 0 else frames
        obs = np.arange(count)[:, None] + np.arange(4)
        blocks.append(layout.seal(layout.pack({"obs": obs, "next_obs": obs + n}, {"frames": frames})))
        wanted.append((count - 1, frames[obs[-1]], frames[obs[-1] + n]))
    offsets, *columns = map(np.array, zip(*wanted, strict=True))
    reader, transfer = Reader(layout, threads=3, stacks=stacks), DeviceTransfer(torch.device("cpu"))
    for count in (300, 700):
        read = reader.gather(blocks[:count], offsets[:count])
        assert stacks or read["obs"].rows.shape[1] == 4 + {300: 1, 700: 3}[count]
        for name, column in zip(("obs", "next_obs"), columns, strict=True):
            np.testing.assert_array_equal(transfer.send(read)[name], column[:count])


def test_sound_blocks_are_decompressed_together(monkeypatch):
    layout, columns, block = sample_block(84)
    raw = resealed(layout.pack_values(columns) + bytes(4), 1, 0)
    monkeypatch.setattr(layout, "body", None)
    read = Reader(layout).gather([block, raw, block], np.arange(3))
    np.testing.assert_array_equal(read["sequence"], columns["sequence"][:3])


def test_a_buffer_is_used_again_only_once_nothing_refers_to_it():
    buffers = Buffers()
    view = buffers.take(4, 1 << 18).view(np.float32)[2:]
    address = view.ctypes.data - (2 << 18)
    other = buffers.take(4, 1 << 18)
    assert other.ctypes.data != address
    del view
    assert buffers.take(4, 1 << 18).ctypes.data == address
