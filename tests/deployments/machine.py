"""Boots Debian 12 with systemd in QEMU, in software emulation, and runs commands in it.

    with Machine(disk_with("podman"), scratch) as machine:
        machine.run("systemctl is-system-running --wait")

By default the guest has no network but its own loopback. Its disk is thrown away at the end. The
folder `machine.share` is /share in the guest. Commands go through QEMU's guest agent, as root.
"""

import base64
import fcntl
import hashlib
import json
import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "farstack-guests"
BASE_PACKAGES = ("systemd", "systemd-sysv", "udev", "dbus", "kmod", "procps", "iproute2",
                 "qemu-guest-agent", "initramfs-tools", "linux-image-amd64")
BASE_FILES = {
    "usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n",
    "etc/initramfs-tools/conf.d/guest": "MODULES=list\nCOMPRESS=zstd\nCOMPRESSLEVEL=1\n",
    "etc/initramfs-tools/modules": "virtio_pci\nvirtio_blk\next4\ncrc32c_generic\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n"
                 "share /share 9p trans=virtio,version=9p2000.L,msize=524288 0 0\n",
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n::1 localhost\n",
    # Emulation on a busy host is far slower than the machines that these limits are made for.
    "etc/systemd/system.conf.d/slow.conf":
        "[Manager]\nDefaultTimeoutStartSec=900\nDefaultDeviceTimeoutSec=900\n",
}
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 quiet mitigations=off no_timer_check nowatchdog"
DISK_SIZE = "12G"
BOOT_TIMEOUT_S = 900


def debian_mirror():
    return subprocess.check_output(["apt-get", "indextargets", "--format", "$(REPO_URI)",
                                    "Origin: Debian", "Label: Debian"], text=True).split()[0]


def run_in_root(root, script):
    """Runs a script in a root on this machine. Its processes and mounts end with it."""
    subprocess.run(["unshare", "--pid", "--fork", "--kill-child", f"--mount-proc={root}/proc",
                    "chroot", root, "env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
                    "DEBIAN_FRONTEND=noninteractive", "sh", "-ec", script],
                   check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def install(root, packages):
    for name in "etc/resolv.conf", "etc/hosts":
        shutil.copy(f"/{name}", root / name)
    run_in_root(root, "apt-get -qq update; apt-get -qq install --no-install-recommends "
                      "-o Dpkg::Options::=--force-unsafe-io -o Dpkg::Options::=--force-confold "
                      f"-o Dpkg::Use-Pty=0 {' '.join(packages)}; apt-get clean")


def cached(name, make):
    """Returns a path in the cache, which make(path) fills on first use."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path, unfinished = CACHE / name, CACHE / f"{name}.unfinished"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            subprocess.run(["rm", "-rf", "--one-file-system", unfinished], check=True)
            make(unfinished)
            unfinished.rename(path)
    return path


def minimal_root(suite="bookworm"):
    """Returns a debootstrapped root of a Debian release. Change only copies of it."""
    return cached(f"minimal-{suite}", lambda root: subprocess.run(
        ["debootstrap", "--variant=minbase", suite, root, debian_mirror()],
        check=True, stdout=subprocess.DEVNULL))


def copy_root(source, target):
    subprocess.run(["cp", "-a", "--reflink=auto", source, target], check=True)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)


def digest(*parts):
    return hashlib.sha256(repr((BASE_PACKAGES, BASE_FILES, parts)).encode()).hexdigest()[:12]


def make_base(root):
    copy_root(minimal_root(), root)
    write_files(root, BASE_FILES)
    install(root, BASE_PACKAGES)
    (root / "share").mkdir()


def disk_with(*packages):
    """Returns a cached folder with a kernel, its initrd, and a disk with these Debian packages."""
    def make(folder):
        root = folder / "root"
        folder.mkdir()
        copy_root(cached(f"base-{digest()}", make_base), root)
        if packages:
            install(root, packages)
        write_files(root, BASE_FILES)
        for name in "usr/sbin/policy-rc.d", "etc/resolv.conf":
            (root / name).unlink()
        shutil.copy(root / "vmlinuz", folder)
        shutil.copy(root / "initrd.img", folder)
        subprocess.run(["mkfs.ext4", "-q", "-d", root, folder / "disk", DISK_SIZE], check=True,
                       stdout=subprocess.DEVNULL)
        subprocess.run(["rm", "-rf", "--one-file-system", root], check=True)
    return cached(f"disk-{digest(*sorted(packages))}", make)


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str


class Machine:
    def __init__(self, disk, scratch, memory_mib=2048, cpus=1, nic="none"):
        self.scratch = Path(scratch).resolve()
        self.share = self.scratch / "share"
        self.share.mkdir(parents=True, exist_ok=True)
        self.qemu = subprocess.Popen([
            "qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", str(cpus),
            "-m", str(memory_mib), "-nic", nic, "-display", "none", "-vga", "none",
            "-monitor", "none", "-serial", "file:console.log", "-device", "virtio-rng-pci",
            "-drive", f"if=virtio,format=raw,snapshot=on,file={disk}/disk",
            "-virtfs", "local,path=share,mount_tag=share,security_model=none",
            "-chardev", "socket,id=agent,path=agent.socket,server=on,wait=off",
            "-device", "virtio-serial",
            "-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0",
            "-kernel", disk / "vmlinuz", "-initrd", disk / "initrd.img",
            "-append", KERNEL_ARGUMENTS], cwd=self.scratch, stdin=subprocess.DEVNULL)

    def __enter__(self):
        try:
            self.wait_for_boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.qemu.kill()
        self.qemu.wait()

    def ask(self, command, timeout=300, **arguments):
        return ask_agent(self.scratch, command, timeout, **arguments)

    def wait_for_boot(self, earlier_boot_id=None):
        deadline = time.monotonic() + BOOT_TIMEOUT_S
        while self.qemu.poll() is None and time.monotonic() < deadline:
            try:
                self.ask("guest-ping", timeout=2)
                if self.boot_id(answer_timeout=20) != earlier_boot_id:
                    self.run("systemctl is-system-running --wait", check=False)
                    return
            except (OSError, AgentError):
                pass
            time.sleep(1)
        console = (self.scratch / "console.log").read_text(errors="replace")[-4000:]
        raise AssertionError(f"the guest did not boot:\n{console}")

    def boot_id(self, **options):
        return self.run("cat /proc/sys/kernel/random/boot_id", **options).stdout

    def reboot(self):
        boot_id = self.boot_id()
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=100ms systemctl reboot")
        self.wait_for_boot(boot_id)

    def run(self, script, **options):
        return run_in_machine(self.scratch, script, **options)

    def wait_for(self, script, timeout=600):
        """Repeats a script until it succeeds, and returns that result."""
        deadline = time.monotonic() + timeout
        while (result := self.run(script, check=False)).status:
            assert time.monotonic() < deadline, f"never true: {script}\n{result}"
            time.sleep(2)
        return result

    def put(self, *paths):
        """Copies files into /share."""
        for path in paths:
            shutil.copy(path, self.share)


class AgentError(Exception):
    pass


def ask_agent(scratch, command, timeout, **arguments):
    """Answers to requests that timed out may still arrive, so each request has an id."""
    request_id = time.monotonic_ns()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(f"{scratch}/agent.socket")
        request = {"execute": command, "arguments": arguments, "id": request_id}
        connection.sendall(json.dumps(request).encode())
        for line in connection.makefile("rb"):
            answer = json.loads(line) if str(request_id).encode() in line else {}
            if "error" in answer:
                raise AgentError(answer["error"]["desc"])
            if "return" in answer:
                return answer["return"]
    raise AgentError("the guest closed the connection")


def run_in_machine(scratch, script, check=True, timeout=1800, answer_timeout=300):
    """Runs a bash script in the guest that works in `scratch`. It stops at the first failure."""
    pid = ask_agent(scratch, "guest-exec", answer_timeout, **{
        "path": "/bin/bash", "arg": ["-e", "-o", "pipefail", "-c", script], "capture-output": True,
        "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root",
                "DEBIAN_FRONTEND=noninteractive"]})["pid"]
    deadline = time.monotonic() + timeout
    while True:
        status = ask_agent(scratch, "guest-exec-status", answer_timeout, pid=pid)
        if status["exited"]:
            break
        assert time.monotonic() < deadline, f"still running after {timeout} s: {script}"
        time.sleep(0.3)
    result = Result(status.get("exitcode", -status.get("signal", 0)),
                    *(base64.b64decode(status.get(stream, "")).decode(errors="replace")
                      for stream in ("out-data", "err-data")))
    assert not (check and result.status), (
        f"exit status {result.status} from: {script}\n{result.stdout}{result.stderr}")
    return result
