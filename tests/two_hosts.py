"""Two workers on two named hosts lose the link between them, and then resume. It needs root and iproute2.

python -m tests.two_hosts

The hosts are network namespaces, joined by a veth pair and by nothing else. Each sees its own /etc/hosts through a
private mount, so the machine's own network and files stay as they are.
"""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

from tests.support import config_flag, crd_look_sam, finish, scratch_folder, start, wait_until, without_timing

HOSTS = {"node01": "192.0.2.1", "node02": "192.0.2.2"}
NAMESPACES = {host: f"stillhouse-{os.getpid()}-{host}" for host in HOSTS}
TIMEOUT = 30


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def linked_hosts():
    Path("hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{at} {host}\n" for host, at in HOSTS.items()))
    with contextlib.ExitStack() as made:
        for namespace in NAMESPACES.values():
            ip("netns", "add", namespace)
            made.callback(ip, "netns", "delete", namespace)
        first, second = NAMESPACES.values()
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second)
        for host, namespace in NAMESPACES.items():
            ip("-n", namespace, "address", "add", f"{HOSTS[host]}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", namespace, "link", "set", link, "up")
        yield


@contextlib.contextmanager
def workers(*flags, **variables):
    """They find each other as under srun."""
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "node[01-02]", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    with contextlib.ExitStack() as started:
        processes = []
        for rank, (host, namespace) in enumerate(NAMESPACES.items()):
            setup = f'mount --bind hosts /etc/hosts && hostname {host} && exec "$@"'
            prefix = ["ip", "netns", "exec", namespace, "unshare", "--mount", "--uts", "sh", "-c", setup, "sh"]
            processes.append(start(*flags, prefix=prefix, SLURM_PROCID=str(rank), **job, **variables))
            started.callback(processes[-1].kill)
        yield processes


def train(*flags):
    with workers(*flags) as processes:
        return next(iter([finish(process) for process in processes]))


def main():
    with scratch_folder(), linked_hosts():
        flag = config_flag(crd_look_sam(epochs=10, schedule="stalling", peer_timeout_seconds=TIMEOUT))
        whole = json.loads(train(flag, "--workdir=whole").stdout)
        with workers(flag, "--workdir=cut", "--config.schedule.stall_at=18") as processes:
            wait_until(Path("stalled").exists, *processes)
            ip("-n", NAMESPACES["node02"], "link", "set", "wire", "down")
            cut_at = time.monotonic()
            while any(process.poll() is None for process in processes):
                assert time.monotonic() - cut_at < TIMEOUT + 5, "a worker outlived its timeout"
                Path("stalled").unlink(missing_ok=True)
                time.sleep(0.1)
            print(f"Both ended {time.monotonic() - cut_at:.1f} s after the cut, with a timeout of {TIMEOUT} s:")
            for process in processes:
                message = finish(process, 1).stderr
                assert "lost contact with a peer" in message and "Traceback" not in message, message
                print(" ", message.splitlines()[-1])
        ip("-n", NAMESPACES["node02"], "link", "set", "wire", "up")
        resumed = train(flag, "--workdir=cut")
        assert "Resuming from step 16" in resumed.stderr, resumed.stderr
        hashes = json.loads(resumed.stdout)["weights_sha256"], whole["weights_sha256"]
        print("resumed:  {}\nunbroken: {}".format(*hashes))
        assert hashes[0] == hashes[1] and without_timing("cut") == without_timing("whole")
        print("The weights and every line of metrics are the same.")


if __name__ == "__main__":
    main()
