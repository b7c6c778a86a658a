import re

import pytest

from apex.roles.recorder import Recorder
from apex.run import events
from apex.run.folder import RunFolder
from apex.store.errors import FormatError
from tests.support.processes import read_csv
from tests.support.runs import claim, create_run, report_episodes


@pytest.fixture
def lease(store, name):
    return claim(create_run(store, name), "actor 0")


def record(lease, path):
    Recorder(lease.run, RunFolder(path), plot_every=1000).step()
    return [float(row["return"]) for row in read_csv(path / "episodes.csv")]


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


@pytest.mark.parametrize("damage", [lambda text: text.replace(",", ";"), lambda text: text.replace("1.5", "x")])
def test_a_file_that_someone_changed_is_refused_and_left_alone(lease, tmp_path, damage):
    report_episodes(lease, [1.5])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    path.write_text(changed := damage(path.read_text()))
    with pytest.raises(FormatError, match=r"episodes\.csv is not as apex wrote it"):
        record(lease, tmp_path)
    assert path.read_text() == changed


def test_the_file_goes_on_after_a_server_whose_clock_is_behind_took_over(lease, tmp_path):
    report_episodes(lease, [1, 2])
    record(lease, tmp_path)
    path = tmp_path / "episodes.csv"
    path.write_text(re.sub(r",\d(\d+-\d+)\n", r",9\1\n", path.read_text()))
    report_episodes(lease, [3])
    assert record(lease, tmp_path) == [1, 2, 3]
