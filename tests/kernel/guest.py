"""Runs a shell script under one of Debian's x86-64 kernels, in software emulation.

The guest has busybox, the given files at their usual paths with the libraries that they need, an
empty disk /dev/vdb, and no network. The script runs as root in /out, which is copied back.
Its clock counts instructions, so a busy host does not change what it measures.
"""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "farstack-kernels"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
MODULES = "virtio_pci", "virtio_blk", "crc32c_generic", "btrfs", "overlay"
OLDEST_KERNEL = "linux-image-5.10.0-32-cloud-amd64-unsigned/bullseye"
NEWEST_KERNEL = "linux-image-cloud-amd64/sid"  # Delete it from the cache to get a newer one.
TIMEOUT_S = 1200
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin:/usr/bin:/sbin:/usr/sbin HOME=/tmp DEBUGINFOD_URLS=
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done
ifconfig lo up
cd /out && sh -eux /job.sh </dev/null
echo $? >status
tar -cf /dev/vda . && sync
poweroff -f
"""


def output_of(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, **options).stdout


def apt_options_for(suite, state):
    """Has apt read another Debian release from this host's mirror, and keep its lists in state."""
    mirror = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian",
                       "Label: Debian", text=True).split()[0]
    (state / "lists/partial").mkdir(parents=True)
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {suite} main\n")
    options = [f"-oDir::State={state}", f"-oDir::Cache={state}", "-oDir::Etc::SourceParts=-",
               f"-oDir::Etc::SourceList={state}/sources.list"]
    output_of("apt-get", "-qq", *options, "update")
    return options


def unpack(package, apt_options, scratch):
    """Unpacks a kernel package, and those that it depends on for its image and its modules."""
    output_of("apt-get", "-qq", *apt_options, "download", package, cwd=scratch)
    (archive,) = scratch.glob(f"{package}_*.deb")
    output_of("dpkg-deb", "-x", archive, scratch / "files")
    needed = output_of("dpkg-deb", "-f", archive, "Depends", text=True)
    for part in re.findall(r"linux-(?:image|binary|modules)-[^\s,]+", needed):
        unpack(part, apt_options, scratch)


def unpacked_kernel(name):
    """Downloads PACKAGE or PACKAGE/RELEASE on first use, without installing it."""
    package, _, suite = name.partition("/")
    kernel = CACHE / name.replace("/", "_")
    if not kernel.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            options = apt_options_for(suite, Path(scratch, "apt")) if suite else []
            unpack(package, options, Path(scratch))
            os.rename(f"{scratch}/files", kernel)
    return kernel


def load_order(kernel, names, found):
    """Fills `found` with the contents of modules, each after those that it depends on."""
    for name in names:
        path = next(kernel.rglob(re.sub("[-_]", "[-_]", name) + ".ko*"), None)
        if path and path not in found:  # A module without a file is built in.
            contents = output_of("xz", "-dcf", path)
            needed = re.search(rb"\0depends=([^\0]*)", contents)[1].decode()
            load_order(kernel, filter(None, needed.split(",")), found)
            found[path] = contents
    return found


def add_file(root, source, target):
    libraries = subprocess.run(["ldd", source], capture_output=True, text=True).stdout
    for here, there in [(source, target), *((path, path) for path in
                                            re.findall(r"(/\S+) \(0x", libraries))]:
        copy = root / str(there).lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(here, copy)


def run_in_guest(package, script, files, scratch):
    """`files` maps paths in the guest to files here. Returns the copy of the guest's /out."""
    kernel, root, out = unpacked_kernel(package), scratch / "root", scratch / "out"
    for folder in "dev", "proc", "sys", "tmp", "out", "modules":
        (root / folder).mkdir(parents=True)
    for target, source in {"/bin/busybox": shutil.which("busybox"), "/job.sh": script,
                           **files}.items():
        add_file(root, source, target)
    for index, contents in enumerate(load_order(kernel, MODULES, {}).values()):
        (root / f"modules/{index:02}.ko").write_bytes(contents)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    (scratch / "initrd").write_bytes(output_of(
        "cpio", "--quiet", "-o", "-H", "newc", "-R", "0:0", cwd=root,
        input=output_of("find", ".", cwd=root)))

    drives = []
    for name in "results", "disk":
        with open(scratch / name, "wb") as disk:
            disk.truncate(256 << 20)
        drives += ["-drive", f"if=virtio,format=raw,file={name}"]
    output_of(
        "qemu-system-x86_64", "-accel", "tcg", "-cpu", "qemu64", "-smp", "1", "-m", "1536",
        "-icount", "shift=2",
        "-nic", "none", "-display", "none", "-monitor", "none", "-no-reboot",
        "-serial", "file:console.log",
        "-kernel", next(kernel.rglob("vmlinuz*")), "-initrd", "initrd", *drives,
        "-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check",
        cwd=scratch, stdin=subprocess.DEVNULL, timeout=TIMEOUT_S)
    with tarfile.open(scratch / "results") as results:
        results.extractall(out)
    console = (scratch / "console.log").read_text(errors="replace")[-4000:]
    assert (out / "status").exists(), f"the guest returned nothing:\n{console}"
    assert (out / "status").read_text() == "0\n", console
    return out
