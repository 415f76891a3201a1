from types import SimpleNamespace

import psutil
import pytest

from himamba_cli.engine import main_memory

HOST = 64_000
VERSION_2 = {"memory.max": 2000, "memory.current": 1500, "memory.stat": "anon 500\nactive_file 400\ninactive_file 600"}
VERSION_1 = {"memory.limit_in_bytes": 2000, "memory.usage_in_bytes": 900, "memory.stat": "total_inactive_file 400"}


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("0::/", {".": VERSION_2}, 1500),
        ("0::/pod/box", {"pod": VERSION_2, "pod/box": VERSION_2 | {"memory.max": "max"}}, 1500),
        ("0::/user", {"user": VERSION_2 | {"memory.max": "max"}}, HOST),
        ("5:cpu,cpuacct:/docker/a:b\n4:memory:/docker/a:b\n0::/", {"memory": VERSION_1}, 1500),
        ("4:memory:/", {"memory": VERSION_1 | {"memory.limit_in_bytes": 2**63 - 4096}}, HOST),
        (None, {}, HOST),
    ],
)
def test_a_limit_counts_less_the_files_that_are_cached(tmp_path, monkeypatch, membership, groups, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    monkeypatch.setattr(main_memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(main_memory, "GROUPS", tmp_path)
    if membership:
        main_memory.MEMBERSHIP.write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    assert main_memory.free_main_memory() == free
