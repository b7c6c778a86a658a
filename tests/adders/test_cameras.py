"""Large frames are stored about once, and the estimate of memory says what they take."""

import numpy as np
import pytest

from apex.adders.nstep import NStepAdder, transition_fields
from apex.config.memory import estimate_item_bytes
from apex.config.settings import Settings
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.core.steps import PolicyOutput
from apex.envs.convert import observe
from apex.replay.blocks import MAX_BODY_BYTES, Layout, allocated_bytes
from apex.replay.inserter import Inserter
from apex.replay.npz import pack_pages
from apex.replay.reader import Reader
from apex.replay.sampler import Sampler
from apex.replay.storage import Manifest, Storage
from tests.support.episodes import Ending, time_step

SIDE = 64, 64, 3


def camera(shape=SIDE, *, stack=4, dtype="uint8", in_dict=False):
    full = (stack, *shape) if stack else shape
    if in_dict:
        return EnvironmentSpec(
            (), "", 2, parts=(ArraySpec("camera", full, dtype, bool(stack)), ArraySpec("speed", (3,), "float32"))
        )
    return EnvironmentSpec(full, dtype, 2, stacked=bool(stack))


def picture(scene, step, shape, dtype):
    """An episode's first is black."""
    rng, frame = np.random.default_rng(step), np.zeros(shape, np.uint8)
    if scene == "noise" and step % 1000:
        frame = rng.integers(256, size=shape, dtype=np.uint8)
    elif step % 1000:
        frame[: shape[0] // 2], frame[shape[0] // 2 :] = (90, 160, 250), (40, 120, 30)
        for y, x, *colour in rng.integers(0, [*shape[:2], 256, 256, 256], (6, 5)):
            frame[y : y + shape[0] // 5, x : x + shape[1] // 5] = colour
    return frame if dtype == "uint8" else (frame / 255).astype(dtype)


def episode(spaces, length, scene="noise", number=0):
    part, seen = spaces.leaves[0], []
    for step in range(length + 1):
        frame = picture(scene, 1000 * number + step, part.frame_shape, part.dtype)
        raw = {"camera": frame, "speed": np.full(3, step, np.float32)} if spaces.parts else frame
        seen.append(observe(spaces, raw, {}, seen[-1] if seen else None))
    return seen


def manifest_of(spaces, name="camera", capacity=10_000):
    return Manifest.new(name, transition_fields(spaces), capacity=capacity, alpha=1, shards=1)


def play(spaces, seen, n=3):
    """The blocks of an episode. Each action is its step's number."""
    adder = NStepAdder(spaces, n=n, gamma=0.9, block_items=manifest_of(spaces).block_items)
    layout = Layout(transition_fields(spaces))
    for step in range(len(seen) - 1):
        endings = {0: Ending(seen[-1], terminal=True)} if step == len(seen) - 2 else {}
        outcome = time_step(seen[step + 1][None], np.ones(1), endings, actions=np.array([step]))
        for items in adder.add(seen[step][None], PolicyOutput(np.array([step]), np.zeros(1), np.zeros(1)), outcome):
            yield from items.pack(layout)


def frames_per_item(spaces, blocks):
    part = spaces.leaves[0]
    frame_bytes = np.prod(part.frame_shape) * np.dtype(part.dtype).itemsize
    return sum(len(block.data) for block in blocks) / sum(block.items for block in blocks) / frame_bytes


def unpacked(layout, blocks):
    sealed = [same for block in blocks for same in [layout.seal(block.data)] * block.items]
    return Reader(layout, threads=3).gather(sealed, np.concatenate([np.arange(block.items) for block in blocks]))


@pytest.mark.parametrize("shape", [(96, 96), (84, 84, 3), (128, 128, 3), (240, 320, 3), (480, 640, 3)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("stack", [0, 4])
def test_a_full_block_of_any_frame_size_takes_at_most_one_and_a_half_frames_per_item(shape, dtype, stack):
    manifest = manifest_of(camera(shape, stack=stack, dtype=dtype))
    items, frame_bytes = manifest.block_items, int(np.prod(shape)) * np.dtype(dtype).itemsize
    body = (items + 3 + max(0, stack - 1)) * frame_bytes
    assert allocated_bytes(body) <= min(1.5 * items * frame_bytes, MAX_BODY_BYTES)
    assert items <= 24


def test_the_blocks_of_atari_and_of_vectors_stay_small():
    spaces = [
        camera((84, 84)),
        camera((10, 10, 4), stack=0),
        EnvironmentSpec((4,), "float32", 2),
        EnvironmentSpec((376,), "float64", 2),
    ]
    assert [manifest_of(each).block_items for each in spaces] == [8, 8, 16, 8]


@pytest.mark.parametrize("length", [3, 20, 70])
@pytest.mark.parametrize("options", [{}, {"stack": 0}, {"in_dict": True}, {"shape": (32, 32, 3)}])
def test_the_adder_stores_each_frame_about_once_and_gives_it_back(options, length):
    spaces = camera(**{"shape": (128, 128, 3)} | options)
    seen = episode(spaces, length)
    blocks = list(play(spaces, seen))
    assert frames_per_item(spaces, blocks) <= 1.5
    columns, frames = unpacked(Layout(transition_fields(spaces)), blocks), spaces.leaves[0].of(np.array(seen))
    path = "/camera" if spaces.parts else ""
    assert np.array_equal(columns[f"obs{path}"], frames[:-1])
    assert np.array_equal(columns[f"next_obs{path}"], frames[np.minimum(np.arange(length) + 3, length)])


@pytest.mark.parametrize("n", [3, 30])
def test_no_block_outgrows_what_a_reader_accepts(n, monkeypatch):
    monkeypatch.setattr("apex.replay.blocks.MAX_BODY_BYTES", 10 * np.prod(SIDE))
    spaces = camera()
    layout, seen = Layout(transition_fields(spaces)), episode(spaces, 50)
    columns = unpacked(layout, list(play(spaces, seen, n)))
    assert np.array_equal(columns["next_obs"], np.array(seen)[np.minimum(np.arange(50) + n, 50)])
    order = np.random.default_rng(0).permutation(50)
    shuffled = layout.pack_all({name: column[order] for name, column in columns.items()}, 16)
    assert np.array_equal(unpacked(layout, shuffled)["obs"], columns["obs"][order])


@pytest.mark.parametrize("stack", [0, 4])
def test_exported_items_share_their_frames_again_however_they_are_paged(stack):
    spaces = camera(stack=stack)
    layout = Layout(transition_fields(spaces))
    first, second = (list(play(spaces, episode(spaces, 61, number=number))) for number in (1, 2))
    columns = unpacked(layout, [block for pair in zip(first, reversed(second), strict=True) for block in pair])
    pages = [
        ({name: column[at : at + 2] for name, column in columns.items()}, np.arange(at, at + 2))
        for at in range(0, 122, 2)
    ]
    packed, priorities = zip(*pack_pages(layout, pages, manifest_of(spaces).block_items), strict=True)
    blocks = [block for some in packed for block in some]
    assert frames_per_item(spaces, blocks) <= 1.5
    assert np.concatenate(priorities).tolist() == list(range(122))
    assert all(np.array_equal(column, columns[name]) for name, column in unpacked(layout, blocks).items())


@pytest.mark.parametrize("resident", [True, False])
def test_a_small_replay_of_frames_says_when_it_is_full_and_serves_them(store, name, resident):
    spaces = camera()
    storage, seen = Storage.create(store, name, manifest_of(spaces, name, 400)), episode(spaces, 450)
    inserter, blocks = Inserter(storage), list(play(spaces, seen))
    inserter.insert(blocks[:10], None)
    assert not storage.stats().is_full
    inserter.insert(blocks[10:], None)
    assert storage.stats().is_full
    data = Sampler(storage, resident=resident).sample(64, beta=0).data
    assert np.array_equal(data["obs"], [seen[step] for step in data["action"]])


@pytest.mark.parametrize("scene", ["noise", "flat"])
@pytest.mark.parametrize(
    "spaces", [camera(), camera((240, 320, 3), stack=0), camera((128, 128, 3), dtype="float32", in_dict=True)]
)
def test_the_estimate_is_within_a_factor_of_two_of_the_servers_memory(store, name, spaces, scene):
    storage, seen = Storage.create(store, name, manifest_of(spaces, name)), episode(spaces, 60, scene)
    Inserter(storage).insert(list(play(spaces, seen)), None)
    used = store.call("MEMORY", "USAGE", storage.shards[0].keys[1], "SAMPLES", 0) / 60
    store.call("UNLINK", *storage.shards[0].keys)
    settings = Settings.from_values({"agent.n_step": 3})
    for count in (2, 16):
        assert 0.5 < estimate_item_bytes(settings, spaces, np.array(seen[:count])) / used < 2
    assert estimate_item_bytes(settings, spaces, np.array(seen[:1])) / used > 0.5  # A black frame tells nothing.


def test_cameras_that_step_together_get_the_blocks_that_each_would_get_alone():
    spaces = camera(in_dict=True)
    layout = Layout(transition_fields(spaces))
    episodes = [episode(spaces, 30, number=number) for number in range(3)]
    adder = NStepAdder(spaces, n=3, gamma=0.9, block_items=manifest_of(spaces).block_items)
    together = []
    for step in range(30):
        before, after = (np.array([seen[at] for seen in episodes]) for at in (step, step + 1))
        endings = {row: Ending(after[row], terminal=True) for row in range(3) if step == 29}
        outcome = time_step(after, np.ones(3), endings, actions=np.full(3, step))
        for items in adder.add(before, PolicyOutput(outcome.actions, np.zeros(3), np.zeros(3)), outcome):
            together += items.pack(layout)
    assert sorted(together) == sorted(block for seen in episodes for block in play(spaces, seen))
