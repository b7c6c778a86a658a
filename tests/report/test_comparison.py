import numpy as np
import pytest

from apex.launch.comparing import compare
from apex.report.comparison import band, smoothed
from apex.report.status_text import printable
from apex.report.tables import read_table
from apex.store.errors import UsageError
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


def test_the_band_covers_the_true_value_about_as_often_as_it_claims():
    rng, x = np.random.default_rng(0), np.arange(200.0)
    result = band("", [(x, rng.normal(size=200)) for _ in range(20)])
    assert 0.88 < ((result.low < 0) & (result.high > 0)).mean() < 0.99


def test_smoothing_looks_only_backwards():
    assert smoothed(np.array([2.0, 4, 12, 0]), 2).tolist() == [2, 3, 8, 6]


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
