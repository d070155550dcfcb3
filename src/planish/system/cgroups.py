"""The share of the processor that Linux's control groups allow this process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def quotas(root: Path) -> Iterator[int]:
    """The whole cores that this process's group allows, and each group above it. `root` is that of the file system."""
    groups = dict(_memberships(root))
    for version, shown, mount in list(_mounts(root)) or _usual_mounts(root):
        group = groups.get(version, shown)
        # A container's mount shows only a part of the hierarchy.
        below = group.relative_to(shown) if group.is_relative_to(shown) else PurePosixPath()
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        for folder in (below, *below.parents):
            with suppress(OSError, ValueError):  # no such controller, or the quota is "max"
                quota, period = map(int, " ".join((mount / folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _memberships(root: Path) -> Iterator[tuple[int, PurePosixPath]]:
    """This process's group in the hierarchy of each version."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or _has_cpu(controllers):
            yield 1 if controllers else 2, PurePosixPath(group)


def _mounts(root: Path) -> Iterator[tuple[int, PurePosixPath, Path]]:
    """Each hierarchy's version, the group at the top of its mount, and the mount's folder."""
    for line in _lines(root / "proc/self/mountinfo"):
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1]
        if kind == "cgroup2" or (kind == "cgroup" and _has_cpu(options)):
            shown, mount = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) for path in fields[3:5])
            yield 1 if kind == "cgroup" else 2, PurePosixPath(shown), root / mount.lstrip("/")


def _usual_mounts(root: Path) -> list[tuple[int, PurePosixPath, Path]]:
    """For a process that cannot see /proc."""
    top, whole = root / "sys/fs/cgroup", PurePosixPath("/")
    with suppress(OSError):
        return [(2, whole, top), *((1, whole, folder) for folder in top.iterdir() if _has_cpu(folder.name))]
    return []


def _has_cpu(controllers: str) -> bool:
    return "cpu" in controllers.split(",")


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return list(map(os.fsdecode, path.read_bytes().split(b"\n")[:-1]))
    return []
