"""Constants shared by the host and the launcher."""

SHARED_DIRECTORY = "/sys"
"""A tmpfs in the launcher. /sys always exists and no sandbox needs it, so no mount point is created on the host."""
BWRAP_PATH = f"{SHARED_DIRECTORY}/bwrap"
ETC_DIRECTORY = f"{SHARED_DIRECTORY}/etc"
EMPTY_DIRECTORY = f"{SHARED_DIRECTORY}/empty"
STORE_DIRECTORY = f"{SHARED_DIRECTORY}/store"
CGROUP_DIRECTORY = f"{SHARED_DIRECTORY}/cgroup"
"""Has the host's writable cgroups: `unified` for cgroup v2, or `memory` and `cpu` for v1."""
NOBODY_ID = 65534
