"""A private one-node Slurm cluster. It needs root, and Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

CONFIGURATION = """
ClusterName=test
SlurmctldHost={hostname}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=node NodeHostname={hostname} NodeAddr=127.0.0.1 CPUs=4
PartitionName=batch Nodes=node Default=YES MaxTime=60 PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"""


@pytest.fixture(scope="session")
def cluster():
    """Move this thread, and so each thread and process that it starts, into a new network namespace with Slurm."""
    if not os.environ.get("CI") and (os.geteuid() or not shutil.which("slurmctld")):
        pytest.skip("needs root and Slurm")
    with ExitStack() as stack:
        stack.callback(os.setns, stack.enter_context(Path("/proc/thread-self/ns/net").open("rb")))
        os.unshare(os.CLONE_NEWNET)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        # Slurm resolves with AI_ADDRCONFIG, which ignores 127.0.0.1.
        subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, since it holds sockets
        configuration = CONFIGURATION.format(directory=directory, hostname=socket.gethostname().partition(".")[0])
        (directory / "slurm.conf").write_text(configuration)
        (directory / "munge.key").write_bytes(os.urandom(128))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(*command, is_ready=lambda: True):
            with (directory / "daemons.log").open("ab") as log:
                process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=directory))
            stack.callback(process.terminate)
            deadline = time.monotonic() + 90
            while not is_ready():
                assert process.poll() is None and time.monotonic() < deadline, (directory / "daemons.log").read_text()
                time.sleep(0.1)

        def is_node_idle():
            return "idle\n" in subprocess.run(["sinfo", "-h", "-o", "%T"], capture_output=True, text=True).stdout

        munge_files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        munge_socket = directory / "munge.socket"
        start_daemon("munged", "-F", "-f", f"--socket={munge_socket}", *munge_files, is_ready=munge_socket.exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "node", is_ready=is_node_idle)
        yield
        subprocess.run(["scancel", "--user=root", "--full", "--signal=KILL"])
