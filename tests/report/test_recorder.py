import logging
import math
import re
import resource
import subprocess
import sys

import pytest
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from apex.errors import ApexError, NotFoundError
from apex.report.csv_log import last_row
from apex.report.recorder import FolderRecorder, RunRecorder
from apex.run import events
from apex.run.catalog import remove
from apex.run.folder import Label, RunFolder
from apex.run.status import read_status
from tests.support.long_files import peak_memory, write_episodes
from tests.support.pages import chart, report_data
from tests.support.processes import read_csv
from tests.support.runs import claim, create_run, report_episodes

LARGEST = sys.float_info.max


@pytest.fixture
def lease(store, name):
    return claim(create_run(store, name), "actor 0")


def record(lease, path):
    RunRecorder(lease.run, RunFolder(path), plot_every=1000).step()
    return returns(path)


def returns(path):
    return [float(row["return"]) for row in read_csv(path / "episodes.csv")]


def scalars(path, name):
    return [each.value for each in EventAccumulator(str(path / "tensorboard")).Reload().Scalars(f"episodes/{name}")]


def drawn(recorder):
    return sum(part.count for part in recorder.history.episodes["return"].bins())


def warnings(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING and each.name.startswith("apex")]


def test_the_file_goes_on_without_repeats_wherever_a_crash_cut_it(lease, tmp_path):
    report_episodes(lease, [1, 2, 3])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    whole = path.read_bytes()
    assert whole.startswith(b"time,env_steps,learner_steps,actor,return,length")
    report_episodes(lease, [4])
    for length in range(0, len(whole) + 1, 3):
        path.write_bytes(whole[:length])
        assert record(lease, tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
def test_a_file_that_an_editor_saved_again_is_continued(lease, tmp_path, newline):
    report_episodes(lease, [1, 2])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    path.write_bytes(saved := b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", newline))
    report_episodes(lease, [3])
    assert record(lease, tmp_path) == [1, 2, 3]
    assert path.read_bytes().startswith(saved)


def test_a_new_column_widens_the_file_and_keeps_its_rows(lease, tmp_path):
    report_episodes(lease, [1])
    record(lease, tmp_path)
    lease.report({}, events=[{"actor": 0, "return": 2, "length": 1, "frames": 4}])
    assert record(lease, tmp_path) == [1, 2]
    assert [row["frames"] for row in read_csv(tmp_path / "episodes.csv")] == ["", "4"]


def test_episodes_that_were_trimmed_unseen_are_reported(lease, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(events.STREAM_LENGTHS, "episodes", 10)
    report_episodes(lease, range(500))
    kept = record(lease, tmp_path)
    assert kept == list(range(500 - len(kept), 500))
    assert f"lacks {500 - len(kept)} rows" in caplog.text


@pytest.mark.parametrize(
    "damage", [lambda text: text.replace(",", ";"), lambda text: text + "total\n", lambda text: "notes, with no end"]
)
def test_a_foreign_file_is_left_alone_with_one_warning_and_continued_once_restored(lease, tmp_path, damage, caplog):
    report_episodes(lease, [1])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    path.write_text(changed := damage(sound := path.read_text()))
    recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000)
    for score in (2, 3):
        report_episodes(lease, [score])
        recorder.step()
    assert (path.read_text(), drawn(recorder)) == (changed, 3)
    assert ["episodes.csv is not as apex wrote it" in message for message in warnings(caplog)] == [True]
    path.write_text(sound)
    recorder.step()
    assert (returns(tmp_path), drawn(recorder)) == ([1, 2, 3], 3)


def test_a_damaged_row_is_left_out_of_the_curve_and_the_file_goes_on(lease, tmp_path, caplog):
    report_episodes(lease, [1.5, 2])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    path.write_text(path.read_text().replace(",1.5,", ",x,"))
    report_episodes(lease, [3])
    recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000)
    recorder.step()
    assert ([row["return"] for row in read_csv(path)], drawn(recorder)) == (["x", "2", "3"], 2)
    assert "line 2: 'x' is not a number" in caplog.text


@pytest.mark.parametrize("blocked", ["episodes.csv", "reward.png", "report.html", "tensorboard", ".files.lock"])
def test_an_output_that_is_blocked_holds_up_no_other_and_catches_up(lease, tmp_path, blocked, caplog, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: None)  # It takes most of the time.
    obstacle = tmp_path / blocked
    obstacle.touch() if blocked == "tensorboard" else obstacle.mkdir()
    keeper = FolderRecorder(lease.run, RunFolder(tmp_path), plot_every=0, tensorboard=True)
    for score in (1, 2):
        report_episodes(lease, [score])
        keeper.step()
    others = {"episodes.csv", "metrics.csv", "reward.png", "report.html", "tensorboard"}
    assert blocked == ".files.lock" or others <= {path.name for path in tmp_path.iterdir()}
    assert len(warnings(caplog)) == 1
    with pytest.raises(ApexError, match="something else is in its place"):
        keeper.outputs.check()
    obstacle.unlink() if blocked == "tensorboard" else obstacle.rmdir()
    keeper.step(is_last=True)
    keeper.outputs.check()
    assert returns(tmp_path) == scalars(tmp_path, "return") == [1, 2]


def test_rows_that_a_full_disk_cut_short_are_written_once(lease, tmp_path):
    recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000, tensorboard=True)
    report_episodes(lease, range(100))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    logging.disable()  # The test's own log may be a file too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        recorder.step()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
    assert (tmp_path / "episodes.csv").stat().st_size == 1000
    recorder.step()
    assert returns(tmp_path) == scalars(tmp_path, "return") == list(range(100))


def test_a_bug_in_a_report_is_a_warning_but_a_lost_run_is_not(lease, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("apex.report.recorder.draw_rewards", lambda *arguments: 1 / 0)
    recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=0)
    recorder.step()
    assert "reward.png: ZeroDivisionError" in caplog.text
    remove(lease.run.store, lease.run.name, replay_only=False)
    with pytest.raises(NotFoundError):
        recorder.step()


def test_a_monitor_that_could_not_write_its_files_fails_after_writing_the_others(lease, tmp_path):
    run = lease.run
    claim(run, "learner").publish(run.manifest.state())
    (folder := RunFolder(tmp_path)).adopt(Label(run.manifest.id, run.manifest.created, run.name, run.store.address))
    folder.plot.mkdir()
    command = ["monitor", "--redis", run.store.url, "--run", run.name, "--out", tmp_path, "--once"]
    ended = subprocess.run([sys.executable, "-m", "apex", *command], capture_output=True, text=True)
    assert (ended.returncode, "reward.png" in ended.stderr, folder.report.exists()) == (1, True, True)


def test_the_largest_floats_are_recorded_and_drawn_also_after_a_resume(lease, tmp_path, caplog):
    for values in ([1, LARGEST], [LARGEST, -LARGEST, math.inf]):
        lease.report({}, env_steps=10, events=[{"actor": 0, "return": x, "length": 1, "info_x": x} for x in values])
        recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000, tensorboard=True)
        recorder.step(is_last=True)
    assert not warnings(caplog)
    assert [part.mean for part in recorder.history.episodes["info_x"].bins()] == [LARGEST / 2, 0]
    assert chart(report_data(tmp_path / "report.html"), "info_x")[0]["y"] == [1e300, 0]
    assert list(map(math.isfinite, scalars(tmp_path, "info_x"))) == [True] * 4 + [False]
    assert read_status(lease.run)["mean_return"] == LARGEST / 4


def test_a_new_tensorboard_gets_the_rows_that_only_the_file_has(lease, tmp_path, monkeypatch):
    monkeypatch.setattr("apex.report.streams._EARLIER_ROWS_PER_STEP", 2)
    report_episodes(lease, range(5))
    record(lease, tmp_path)
    lease.run.store.call("XTRIM", lease.run.stream_key("episodes"), "MAXLEN", 1)
    recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000, tensorboard=True)
    report_episodes(lease, [5])
    for _ in range(3):
        recorder.step()
    assert scalars(tmp_path, "return") == list(range(6))


@pytest.mark.parametrize("lost", ["episodes.csv", "tensorboard/.written.json"])
def test_tensorboard_goes_on_from_its_own_last_row_in_the_next_process(lease, tmp_path, lost):
    def start(score, *, tensorboard):
        report_episodes(lease, [score])
        RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000, tensorboard=tensorboard).step()

    start(1, tensorboard=True)
    (tmp_path / lost).unlink()
    start(2, tensorboard=True)
    start(3, tensorboard=False)
    lease.run.store.call("XTRIM", lease.run.stream_key("episodes"), "MAXLEN", 0)
    start(4, tensorboard=True)
    assert scalars(tmp_path, "return") == [1, 2, 3, 4]


def test_a_long_file_is_drawn_whole_and_widened_in_less_memory_than_its_size(lease, tmp_path, monkeypatch):
    monkeypatch.setattr("apex.report.tables._PAGE_CHARACTERS", 1 << 14)  # Fixed costs shrink with the file.
    path = write_episodes(tmp_path / "episodes.csv", 40_000)
    lease.report({}, events=[{"actor": 0, "return": 2, "length": 1, "frames": 4}])
    recorder = RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000)
    assert peak_memory(recorder.step) < 0.7 * path.stat().st_size
    assert (drawn(recorder), last_row(path)["frames"]) == (40_001, "4")


@pytest.mark.parametrize(
    ("content", "row"),
    [("a,b\n1,2\r\n,\n3,", {"a": "1", "b": "2"}), ("a,b\n", None), ("a,b\n1\n", None), ("\0" * 300_000, None)],
    ids=["torn", "no rows", "damaged", "zeros"],
)
def test_the_last_row_is_a_whole_one_or_none(tmp_path, content, row):
    assert (last_row(tmp_path), last_row(tmp_path / "it.csv")) == (None, None)
    (tmp_path / "it.csv").write_text(content)
    assert last_row(tmp_path / "it.csv") == row


def test_the_file_goes_on_after_a_server_whose_clock_is_behind_took_over(lease, tmp_path):
    report_episodes(lease, [1, 2])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    path.write_text(re.sub(r",\d(\d+-\d+)\n", r",9\1\n", path.read_text()))
    report_episodes(lease, [3])
    assert record(lease, tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("is_from_file", [False, True])
def test_evaluations_that_go_back_in_steps_all_reach_tensorboard(lease, tmp_path, is_from_file):
    for env_steps, score in ((100, 9), (300, 3), (100, 7)):
        row = {"env_steps": env_steps, "score": score, "mean_return": score, "ci_low": 2, "ci_high": 9, "episodes": 5}
        lease.report({}, stream="evaluations", events=[row])
    if is_from_file:
        record(lease, tmp_path)
    RunRecorder(lease.run, RunFolder(tmp_path), plot_every=1000, tensorboard=True).step()

    scores = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("evaluations/score")
    assert [(each.step, each.value) for each in scores] == [(100, 9), (300, 3), (100, 7)]
