"""Reading memory and its limits from a made-up /proc and made-up cgroups."""

import pytest

from mpiscope.collect.relay.memory import MemoryMeter

GIB = 2**30
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    write("meminfo", f"MemTotal: {16 << 20} kB\nMemFree: 1 kB\nMemAvailable: {10 << 20} kB")
    write("7/status", status(rss=100, highest=100))
    return write


def status(rss, highest):
    sizes = {"VmHWM": highest, "VmRSS": rss, "RssAnon": 60, "RssShmem": 30, "VmSwap": 5}
    return "Name:\tpython\n" + "\n".join(f"{name}:\t {kb} kB" for name, kb in sizes.items())


def limit_of(tmp_path):
    row = MemoryMeter(7, tmp_path).read(0)
    return row.get("cgroup"), row["limit_bytes"] / GIB, row["used_bytes"] / GIB


def test_a_new_peak_between_two_samples_is_kept_once(write, tmp_path):
    meter, rows = MemoryMeter(7, tmp_path), []
    for rss, highest in ((100, 100), (110, 900), (120, 900)):
        write("7/status", status(rss, highest))
        rows.append(meter.read(0))
    assert [(row["rss_bytes"] >> 10, row["peak_bytes"] >> 10) for row in rows] == [
        (100, 100),
        (110, 900),
        (120, 120),
    ]
    assert rows[0]["anonymous_bytes"] == 65 << 10


def test_a_process_that_is_ending_has_no_sample(write, tmp_path):
    write("7/status", "Name:\tpython\nState:\tZ (zombie)")
    assert [MemoryMeter(pid, tmp_path).read(0) for pid in (7, 8)] == [None, None]


@pytest.mark.parametrize(
    ("job_gib", "expected"), [(4, ("/job", 4, 1)), (64, (None, 16, 6))], ids=["job", "node"]
)
def test_the_lowest_limit_of_cgroup_v2(write, tmp_path, job_gib, expected):
    write("self/mountinfo", f"1 0 0:1 / {tmp_path}/v2 rw shared:4 - cgroup2 cgroup2 rw")
    write("7/cgroup", "0::/job/step/task")
    for name, limit in (("", job_gib * GIB), ("/step", job_gib * GIB), ("/step/task", "max")):
        write(f"v2/job{name}/memory.max", limit)
    write("v2/job/memory.current", 3 * GIB)
    write("v2/job/memory.stat", f"anon 5\nactive_file {GIB}\ninactive_file {GIB}")
    assert limit_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [(2 * GIB, ("/box/a", 2, 0.5)), (UNLIMITED_V1, (None, 16, 6))]
)
def test_a_container_under_cgroup_v1(write, tmp_path, limit, expected):
    mounts = [
        f"1 0 0:1 /box/a {tmp_path}/{name} rw - cgroup cgroup rw,{name}"
        for name in ("cpu", "memory")
    ]
    write("self/mountinfo", "\n".join([*mounts, f"2 0 0:2 / {tmp_path}/v2 rw - cgroup2 none rw"]))
    write("7/cgroup", "5:cpu:/box/a/other\n4:memory:/box/a\n0::/")
    write("memory/other/memory.limit_in_bytes", 1)
    write("memory/memory.limit_in_bytes", limit)
    write("memory/memory.usage_in_bytes", GIB)
    write("memory/memory.stat", f"inactive_file 0\ntotal_inactive_file {GIB // 2}")
    assert limit_of(tmp_path) == expected
