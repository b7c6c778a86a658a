import logging
import sys

import numpy as np
import pytest

from apex.errors import UsageError
from apex.report.comparison import FORMATS, band, smoothed
from apex.report.tables import MAX_COLUMNS, MAX_LINE, read_table
from apex.report.text import printable
from apex.run.steering import Command, SteeringFile
from apex.tools.compare_runs import compare
from tests.support.long_files import peak_memory, write_episodes
from tests.support.processes import read_csv

PLAIN = "time,env_steps,return,length,event\n0.5,1000,-1.25,3,17-0\n1.5,2000,2,3,18-0\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")


def write_run(folder, score, **settings):
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(
        "".join(f"{name.replace('__', '.')} = {value}\n" for name, value in settings.items())
    )
    (folder / "episodes.csv").write_text(f"env_steps,return,length\n10,0,1\n20,{score},1\n")


def plot(paths, out, **options):
    return compare(paths, out, **{"labels": [], "x": "env_steps", "y": "return", "smooth": 1, **options})


def test_runs_that_differ_only_in_seed_form_a_group_whose_outliers_do_not_count(tmp_path):
    for seed, score in enumerate([-100, 2, 4, 1000]):
        write_run(tmp_path / "runs" / f"a{seed}", score, run__seed=seed, run__steps=20 + seed)
    write_run(tmp_path / "runs" / "b", 7, agent__n_step=5)
    plot([tmp_path / "runs"], tmp_path / "out.csv")
    ends = {row["label"]: row for row in read_csv(tmp_path / "out.csv")}
    assert {label: (row["runs"], float(row["return"])) for label, row in ends.items()} == {
        "agent.n_step = 3": ("4", 3),
        "agent.n_step = 5": ("1", 7),
    }
    plot([tmp_path / "runs"], tmp_path / "out.csv", labels=["=1+1", "b"])
    assert read_csv(tmp_path / "out.csv")[0]["label"] == "'=1+1"
    for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")):
        plot([tmp_path / "runs"], tmp_path / f"out.{suffix}", labels=["$\\frac{$", "_<b>"])
        assert (tmp_path / f"out.{suffix}").read_bytes().startswith(start)
    for options, message in [({"labels": ["a"]}, "1 labels for 2 groups"), ({"y": "retrun"}, "'return'")]:
        with pytest.raises(UsageError, match=message):
            plot([tmp_path / "runs"], tmp_path / "out.png", **options)
    with pytest.raises(UsageError, match="holds a run's results"):
        plot([tmp_path / "runs" / "a0"], tmp_path / "runs" / "b" / "episodes.csv")


def last_points(paths, folder, **options):
    plot(paths, folder / "out.csv", **options)
    rows = [list(row.values()) for row in read_csv(folder / "out.csv")]
    return {label: (int(runs), float(x), float(y)) for label, runs, x, y, *_ in rows}


def test_operating_settings_split_a_group_only_on_request(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_run(tmp_path / "a", 1, learner__threads=1)
    write_run(tmp_path / "b", 3, learner__threads=2, checkpoint__keep=1)
    assert last_points([tmp_path], tmp_path) == {"CartPole-v1": (2, 20, 2)}
    assert "--by learner.threads" in caplog.text
    assert list(last_points([tmp_path], tmp_path, by=["learner.threads"])) == [f"learner.threads = {n}" for n in (1, 2)]
    write_run(tmp_path / "c", 5, actor__envs=2)
    assert list(last_points([tmp_path], tmp_path)) == ["actor.envs = None", "actor.envs = 2"]


@pytest.mark.parametrize("suffix", FORMATS[:-1])
def test_a_plot_replaces_an_earlier_plot_and_no_other_file(tmp_path, suffix):
    write_run(tmp_path / "run", 1)
    out = tmp_path / f"out{suffix}"
    out.write_text("a thesis")
    with pytest.raises(UsageError, match="--overwrite"):
        plot([tmp_path / "run"], out)
    assert out.read_text() == "a thesis"

    plot([tmp_path / "run"], out, overwrite=True)
    first = out.read_bytes()
    plot([tmp_path / "run"], out, labels=["again"])
    assert first != out.read_bytes() != b"a thesis"


def test_the_texts_among_an_environments_arguments_are_shown_only_on_request(tmp_path):
    wrappers = '[{name = "Mine", token = "hunter2"}]'
    write_run(tmp_path / "a", 1, env__kwargs='{size = 3, key = "hunter2"}')
    write_run(tmp_path / "b", 2, env__kwargs='{size = 3, key = "hunter3"}', env__wrappers=wrappers)
    change = '15,1,env.kwargs,"{""key"": ""hunter1""}","{""key"": ""hunter3""}"'
    (tmp_path / "b" / "changes.csv").write_text(f"env_steps,learner_steps,setting,before,after\n{change}\n")

    said = "\n".join(plot([tmp_path], tmp_path / "out.csv")) + (tmp_path / "out.csv").read_text()
    assert "hunter" not in said and "'size': 3" in said and "Mine" in said
    assert len(last_points([tmp_path], tmp_path)) == 2
    assert "hunter2" in next(iter(last_points([tmp_path], tmp_path, by=["env.kwargs"])))


@pytest.mark.parametrize(("true", "false"), [("True", "False"), ("TRUE", "FALSE"), ("true", "false"), ("yes", "no")])
def test_true_counts_as_1_and_false_as_0(tmp_path, true, false):
    rows = [f"-5.0,50,{episode},{true if episode >= 20 and episode % 4 else false}\n" for episode in range(40)]
    (tmp_path / "0.monitor.csv").write_text('#{"t_start": 100.0}\nr,l,t,is_success\n' + "".join(rows))
    assert last_points([tmp_path], tmp_path, labels=["it"], y="is_success", smooth=20) == {"it": (1, 2000, 0.75)}


def test_the_score_is_drawn_from_the_evaluations_in_the_order_of_their_steps(tmp_path):
    (tmp_path / "metrics.csv").write_text("env_steps,score\n10,\n500,3\n")
    (tmp_path / "evaluations.csv").write_text("env_steps,score\n100,9\n300,3\n100,7\n")
    assert last_points([tmp_path], tmp_path, labels=["it"], y="score") == {"it": (1, 300, 3)}


def test_runs_that_all_have_scores_are_drawn_by_those_with_each_seed_behind_its_group(tmp_path, monkeypatch):
    for seed, score in enumerate([1, 5]):
        write_run(tmp_path / "runs" / "a" / f"seed-{seed}", 0, run__seed=seed)
        (tmp_path / "runs" / "a" / f"seed-{seed}" / "evaluations.csv").write_text(f"env_steps,score\n5,0\n9,{score}\n")
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    plot([tmp_path / "runs"], tmp_path / "out.png", y=None)
    assert [line.get_ydata()[-1] for line in figures[0].axes[0].lines] == [3, 1, 5]
    write_run(tmp_path / "runs" / "unscored", 7, agent__n_step=5)
    assert last_points([tmp_path / "runs"], tmp_path, y=None)["agent.n_step = 5"] == (1, 20, 7)


def test_a_curriculum_and_demonstrations_each_make_another_experiment(tmp_path):
    for name in ("a", "b", "c"):
        write_run(tmp_path / name, 1)
    SteeringFile(tmp_path / "b" / "steering.jsonl").append(Command("set", "level", [2]))
    (tmp_path / "c" / "demos").mkdir()
    (tmp_path / "c" / "demos" / "ab12-30.lz4").touch()
    assert list(last_points([tmp_path], tmp_path)) == [
        "steered = nothing, demos = none",
        "steered = level, demos = none",
        "steered = nothing, demos = ab12-30",
    ]


def test_a_column_that_holds_text_in_a_runs_files_may_hold_numbers_elsewhere(tmp_path):
    (tmp_path / "it.csv").write_text("env_steps,event\n10,7\n")
    assert last_points([tmp_path / "it.csv"], tmp_path, labels=["it"], y="event") == {"it": (1, 10, 7)}


def test_a_run_that_cuts_its_group_short_is_named(tmp_path, caplog):
    for name, end in (("long", 6000), ("nearly", 5990), ("short", 1500)):
        write_run(tmp_path / name, 0)
        (tmp_path / name / "episodes.csv").write_text(f"env_steps,return\n10,0\n{end},1\n")
    plot([tmp_path], tmp_path / "out.csv")
    (message,) = caplog.messages
    assert "short covers env_steps 10 to 1,500, of 10 to 6,000" in message


def test_a_setting_that_was_changed_on_a_resume_is_marked_and_makes_a_group(tmp_path, monkeypatch):
    header = "env_steps,learner_steps,setting,before,after\n10,1,learner.threads,null,2\n"
    for name, step in (("a", 1501), ("b", 1520), ("c", None)):
        write_run(tmp_path / name, 1, agent__n_step=5)
        (tmp_path / name / "episodes.csv").write_text("time,env_steps,return\n1,1000,0\n7,2000,1\n")
        (tmp_path / name / "changes.csv").write_text(header + (f"{step},9,agent.n_step,3,5\n" if step else ""))
    groups = {label: runs for label, (runs, *_) in last_points([tmp_path], tmp_path).items()}
    assert groups == {"agent.n_step = 3, then 5 from step 1,500": 2, "agent.n_step = 5": 1}
    assert list(last_points([tmp_path / "a"], tmp_path)) == ["agent.n_step = 3, then 5 from step 1,500"]
    marks = []
    monkeypatch.setattr("matplotlib.axes.Axes.axvline", lambda axes, x, **style: marks.append(x))
    for x in ("env_steps", "time"):
        plot([tmp_path], tmp_path / "out.svg", x=x)
    assert marks == [1501, 1520, 7]
    (tmp_path / "a" / "changes.csv").write_text(header + "1,2\n")
    with pytest.raises(UsageError, match=r"changes\.csv, line 3"):
        plot([tmp_path], tmp_path / "out.csv")


@pytest.mark.parametrize(
    "content",
    [
        '#{"t_start": 1700000000.0, "env_id": "CartPole-v1"}\nr,l,t\n1,100,0.5\n5,50,1\n',
        "Baseline of March, the return\n\nExported;2024\nenv_steps,return\n100,1\n150,5\n",
        "ENV_STEPS,RETURN\n100,1\n150,5\n",
        "env_steps,return\n-,-\n100,\N{MINUS SIGN}1.5\n150,5\n160,NA\n",
        'Env Steps,note,Return\n100,"two\nlines, and 7",1\n150,,5\n',
    ],
)
def test_a_curve_from_elsewhere_is_drawn(tmp_path, content):
    (tmp_path / "it.csv").write_text(content)
    assert last_points([tmp_path / "it.csv"], tmp_path, labels=["it"]) == {"it": (1, 150, 5)}


def test_the_monitor_files_of_a_folder_are_one_run_in_the_order_of_time(tmp_path):
    (tmp_path / "0.monitor.csv").write_text('#{"t_start": 105.0}\nr,l,t\n7,10,1\n')
    (tmp_path / "1.monitor.csv").write_text('#{"t_start": 100.0}\nr,l,t\n1,20,2\n2,30,4\n')
    assert last_points([tmp_path], tmp_path, labels=["it"]) == {"it": (1, 60, 7)}
    assert last_points([tmp_path], tmp_path, labels=["it"], x="t", y="r") == {"it": (1, 6, 7)}


def test_the_largest_floats_are_averaged_and_spoil_no_later_value(tmp_path):
    largest = sys.float_info.max
    assert smoothed(np.array([largest, largest, 1, 3, 5]), 2).tolist() == [largest, largest, largest / 2, 2, 4]
    for name in "abc":
        write_run(tmp_path / name, largest)
    assert last_points([tmp_path], tmp_path)["CartPole-v1"][2] == pytest.approx(largest)
    plot([tmp_path], tmp_path / "out.png")


def test_a_long_file_is_read_in_memory_near_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("apex.report.tables._PAGE_CHARACTERS", 1 << 14)  # Fixed costs shrink with the file.
    path, table = write_episodes(tmp_path / "episodes.csv", 30_000), {}
    assert peak_memory(lambda: plot([tmp_path], tmp_path / "out.csv", smooth=100)) < 1.5 * path.stat().st_size
    assert peak_memory(lambda: table.update(read_table(path))) < 1.7 * path.stat().st_size
    assert (table["number"] == np.arange(1, 30_001)).all()
    assert np.nansum(table["info_x"]) == np.isnan(table["info_x"]).sum() == 15_000
    with path.open("a") as file:
        file.write("1,many\n")
    with pytest.raises(UsageError, match="line 30002: 'many'"):
        read_table(path)


@pytest.mark.parametrize(
    ("cell", "count", "limit"), [("1,", 10 * MAX_LINE, "characters"), ("a,", MAX_COLUMNS, "columns")]
)
def test_a_file_past_a_limit_is_refused_before_it_is_read(tmp_path, cell, count, limit):
    (tmp_path / "it.csv").write_text(cell * count)

    def refuse():
        with pytest.raises(UsageError, match=limit):
            read_table(tmp_path / "it.csv")

    assert peak_memory(refuse) < 6 * MAX_LINE


def test_a_few_runs_get_their_range_and_no_claim_of_95_percent():
    result = band("few", [(np.array([1.0]), np.array([value])) for value in (-9.0, 1, 2, 3, 4, 5, 30)])
    assert (result.low[0], result.middle[0], result.high[0]) == (-9, 3, 30)
    assert result.legend == "few (7 runs, lowest to highest)"


@pytest.mark.parametrize("runs", [10, 20])
def test_the_band_covers_the_true_value_about_as_often_as_it_claims(runs):
    rng, x = np.random.default_rng(0), np.arange(200.0)
    result = band("", [(x, rng.normal(size=200)) for _ in range(runs)])
    assert "95% interval" in result.legend
    assert 0.88 < ((result.low < 0) & (result.high > 0)).mean() < 0.99


def test_smoothing_looks_only_backwards():
    assert smoothed(np.array([2.0, 4, 12, 0]), 2).tolist() == [2, 3, 8, 6]
    values = np.random.default_rng(0).normal(size=23)
    for rows in (1, 5, 23, 10**12):
        assert smoothed(values, rows) == pytest.approx([values[: end + 1][-rows:].mean() for end in range(23)])


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode() + b"2.5,30",
        GERMAN.replace("\n", "\r\n").encode("utf-8-sig") + b";;;;\r\n",
        b"sep=;\r" + GERMAN.replace("\n", "\r").encode().rstrip(),
        GERMAN.replace(";", "\t").encode("utf-16"),
        PLAIN.replace("0.5", '"0,5"').replace("1.5", '"1,5"').replace("-1.25", '"-1,25E+00"').encode(),
    ],
)
def test_a_file_that_a_spreadsheet_saved_again_has_the_same_numbers(tmp_path, content):
    (tmp_path / "it.csv").write_bytes(content)
    table = {name: column.tolist() for name, column in read_table(tmp_path / "it.csv").items()}
    assert table == {"time": [0.5, 1.5], "env_steps": [1000, 2000], "return": [-1.25, 2], "length": [3, 3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("1000", '"1,000"'), "'env_steps', line 2.*thousands"),
        (GERMAN.replace("-1,25", "1.001,25"), "'return', line 2.*thousands"),
        (GERMAN.replace("1,5", "1. Mai").replace("0,5", "0"), "'time', line 3: '1. Mai' is not a number"),
        (GERMAN.replace("1000", "1.000"), "'env_steps', line 2.*thousands"),
        (PLAIN.replace("1000", "1\N{NO-BREAK SPACE}000"), "'env_steps', line 2.*thousands"),
        (PLAIN.replace("-1.25", "-1,25"), "line 2: it has 6 cells"),
        ("PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_place(tmp_path, content, message):
    (tmp_path / "it.csv").write_text(content)
    with pytest.raises(UsageError, match=message):
        read_table(tmp_path / "it.csv")


def test_control_characters_stay_text_in_the_terminal():
    assert printable("é \x1b[2J\n") == "é \\x1b[2J\\n"
