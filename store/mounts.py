"""Which disks are across a network."""

import os
from functools import cache
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
# By the part before any dot. "fuse" covers mounted buckets and sshfs; "fuseblk" is a local disk.
_NETWORK = {
    *("9p", "afs", "beegfs", "ceph", "cifs", "fuse", "gfs2", "glusterfs", "gpfs", "lustre"),
    *("nfs", "nfs4", "ocfs2", "panfs", "pvfs2", "smb3", "virtiofs", "wekafs"),
}


def on_network_disk(path: Path) -> bool:
    return _is_network(path.stat().st_dev)


@cache
def _is_network(device: int) -> bool:
    mounts = _MOUNTS.read_bytes().decode(errors="replace") if _MOUNTS.exists() else ""
    number = f"{os.major(device)}:{os.minor(device)}"
    own = (line for line in mounts.splitlines() if line.split(" ")[2:3] == [number])
    return any(line.partition(" - ")[2].split(" ")[0].split(".")[0] in _NETWORK for line in own)
