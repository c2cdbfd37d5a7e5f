import pytest

from mpcnet.errors import OutOfMemoryError
from mpcnet.kernels import memory

MACHINE = "MemTotal: 9000000 kB\nMemAvailable:    8000000 kB\nSwapFree:  1000 kB\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8_001_000 * 1024),
        ({"proc/self/cgroup": "0::/a\n", "groups/a/memory.max": "max\n"}, 8_001_000 * 1024),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "groups/a/b/memory.max": "max\n",
                "groups/a/memory.max": "5000\n",
                "groups/a/memory.swap.max": "7\n",
                "groups/a/memory.stat": "anon 2000\nfile 900\n",
            },
            3007,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/a\n0::/\n",
                "groups/memory/memory.stat": "hierarchical_memory_limit 5000\ntotal_rss 1000\n",
            },
            4000 + 1000 * 1024,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,memory:/a\n",
                "groups/memory/a/memory.stat": "hierarchical_memory_limit 5000\ntotal_rss 1000\n"
                "hierarchical_memsw_limit 6000\ntotal_shmem 200\ntotal_swap 30\n",
            },
            4770,
        ),
        (
            {
                "proc/meminfo": "",
                "proc/self/cgroup": "0::/\n",
                "groups/memory.max": "5000\n",
                "groups/memory.stat": "anon 2000\nshmem 500\n",
            },
            2500,
        ),
    ],
    ids=["machine", "no limit", "service", "container", "limited swap", "hidden figures"],
)
def test_the_free_memory_is_the_least_of_the_machine_and_its_groups(
    tmp_path, monkeypatch, files, expected
):
    for name, text in {"proc/meminfo": MACHINE, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path / "groups")
    assert memory.available() == expected


def test_more_than_this_machine_has_is_refused():
    memory.require(1 << 20, "a little")
    with pytest.raises(OutOfMemoryError, match=r"a lot needs about 1,000,000,0\d\d MB .* are free"):
        memory.require(10**15, "a lot")


def test_many_small_sizes_stop_before_the_memory_is_gone(monkeypatch):
    held = []
    monkeypatch.setattr(memory, "available", lambda: 10**9 - sum(held))
    monkeypatch.setattr(memory, "_credit", 0)

    def fill():
        for _ in range(2000):
            memory.require(10**6, "a piece")
            held.append(10**6)

    with pytest.raises(OutOfMemoryError):
        fill()
    assert 0.9e9 < sum(held) < 1e9
