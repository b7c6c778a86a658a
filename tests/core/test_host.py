import pytest

from apex.core import host


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/slurm/job/step",
            {
                "memory.max": 9000,
                "slurm/job/memory.max": 5000,
                "slurm/job/step/memory.max": "max",
                "slurm/other/memory.max": 10,
                "slurm/cpu.max": "250000 100000",
                "slurm/job/step/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/",
            {
                "memory/job/memory.limit_in_bytes": 5000,
                "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 250000,
                "cpu/job/cpu.cfs_period_us": 100000,
            },
        ),
        ("0::/a/path/that/the/container/hides", {"memory.max": 5000, "cpu.max": "250000 100000"}),
    ],
)
def test_the_least_limit_along_the_own_cgroups_path_counts(memberships, files, tmp_path, monkeypatch):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (host.free_memory(), host.cores()) == (5000, 3)


def test_memory_that_the_cgroup_uses_is_not_free_but_its_file_cache_is(tmp_path, monkeypatch):
    (tmp_path / "memberships").write_text("0::/")
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 1500\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
    assert host.free_memory() == 2000


@pytest.mark.parametrize("name", ["PYTHON_CPU_COUNT", "SLURM_CPUS_ON_NODE"])
def test_the_cores_that_a_scheduler_grants_count_though_it_does_not_enforce_them(name, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv(name, "5")
    assert host.cores() == 5
