"""Builds the images of deploy/Dockerfile with podman in a guest, and an image to profile.

The guest has no network and is slow. So the base is a debootstrapped root that already has what
the packages depend on, and the packages come from a native build in place of the stage `build`.
All three images share the base's layer.
"""

import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from machine import Machine, cached, copy_root, disk_with, install, minimal_root, run_in_root

HERE = Path(__file__).resolve().parent
DOCKERFILE = HERE.parents[1] / "deploy/Dockerfile"
SHOP = HERE / "shop"
PODMAN_PACKAGES = ("podman", "crun", "netavark", "iptables")
TAGS = {"agent": "localhost/farstack-agent:latest",
        "collector": "localhost/farstack-collector:latest",
        "workload": "localhost/workload:latest"}
BASE_TAG = "localhost/base:latest"
NATIVE_WORKLOAD = ["/opt/shop/orders"]  # This is the default command of the workload's image.
PYTHON_WORKLOAD = ["python3", "/opt/shop/invoices.py"]
# Debian's slim image also lacks the documentation and the translations.
SLIM_DOWN = ("rm -rf /usr/share/doc/* /usr/share/info/* /usr/share/locale/* /usr/share/man/*/* "
             "/var/lib/apt/lists/* /var/cache/apt/* /var/cache/debconf/*-old")


def content_hash(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def built_packages(build):
    subprocess.run(["cmake", "--build", build, "--target", "package"], check=True,
                   stdout=subprocess.DEVNULL)
    return [max(Path(build).glob(f"farstack-{name}_*.deb"), key=os.path.getmtime)
            for name in ("agent", "collector")]


def dependencies(packages):
    """Returns the names in the packages' Depends fields; of alternatives, the first."""
    fields = [subprocess.check_output(["dpkg-deb", "--field", package, "Depends"], text=True)
              for package in packages]
    return sorted({entry.split()[0] for field in fields for entry in field.split(",")})


def paths_in(root):
    return {path.relative_to(root) for path in root.rglob("*")}


def write_layer(root, paths, layer):
    names = "\0".join(map(str, sorted(paths))).encode()
    subprocess.run(["tar", "-cf", layer, "-C", root, "--numeric-owner", "--no-recursion", "--null",
                    "--files-from=-"], input=names, check=True)


def write_image(archive, tag, layers, command):
    """Writes an archive in the format of `docker save`."""
    digests = [hashlib.sha256(layer.read_bytes()).hexdigest() for layer in layers]
    config = json.dumps({
        "architecture": "amd64", "os": "linux",
        "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]},
        "history": [{"created_by": layer.name} for layer in layers],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}})
    config_name = f"{hashlib.sha256(config.encode()).hexdigest()}.json"
    layer_names = [f"{digest}.tar" for digest in digests]
    manifest = json.dumps([{"Config": config_name, "RepoTags": [tag], "Layers": layer_names}])
    with tarfile.open(archive, "w") as tar:
        for name, text in (config_name, config), ("manifest.json", manifest):
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
        for name, layer in zip(layer_names, layers):
            tar.add(layer, name)


def base_images(base_packages):
    """Returns a cached folder with base.tar and workload.tar."""
    def make(folder):
        folder.mkdir()
        root, base_layer, shop_layer = folder / "root", folder / "base", folder / "shop"
        copy_root(minimal_root(), root)
        install(root, base_packages)
        sources = root / "etc/apt/sources.list"
        sources.rename(folder / "sources.list")
        run_in_root(root, f"{SLIM_DOWN} /etc/hosts /etc/resolv.conf")
        base_paths = paths_in(root)
        write_layer(root, base_paths, base_layer)

        (folder / "sources.list").rename(sources)
        install(root, ["python3-minimal"])
        run_in_root(root, f"{SLIM_DOWN} /etc/hosts /etc/resolv.conf")
        (root / "opt/shop").mkdir()
        shutil.copy(SHOP / "invoices.py", root / "opt/shop")
        subprocess.run(["gcc", "-O2", "-g", "-fomit-frame-pointer", SHOP / "orders.c",
                        "-o", root / "opt/shop/orders"], check=True)
        write_layer(root, paths_in(root) - base_paths, shop_layer)

        write_image(folder / "base.tar", BASE_TAG, [base_layer], ["bash"])
        write_image(folder / "workload.tar", TAGS["workload"], [base_layer, shop_layer],
                    NATIVE_WORKLOAD)
        subprocess.run(["rm", "-rf", "--one-file-system", root, base_layer, shop_layer], check=True)

    inputs = [path.read_bytes() for path in (Path(__file__), *sorted(SHOP.glob("*.*")))]
    return cached(f"base-images-{content_hash(base_packages, inputs)}", make)


def build_in_guest(machine, base_archive, packages, folder):
    stage = machine.share / "stage/src/build"
    stage.mkdir(parents=True, exist_ok=True)
    for package in packages:
        shutil.copy(package, stage)
    machine.put(base_archive, DOCKERFILE)
    machine.run(f"podman load -qi /share/{base_archive.name}; cp -r /share/stage /tmp")
    for name in "agent", "collector":
        machine.run(f"""
            podman build -f /share/Dockerfile --target {name} -t {TAGS[name]} --network none \\
                --build-arg BASE={BASE_TAG} --build-context build=/tmp/stage "$(mktemp -d)"
            podman save -qo /share/{name}.tar {TAGS[name]}""")
        shutil.move(machine.share / f"{name}.tar", folder)


def built_images(build, scratch):
    """Returns a cached folder with agent.tar, collector.tar and workload.tar, named as in TAGS."""
    packages = built_packages(build)
    bases = base_images(["ca-certificates", *dependencies(packages)])

    def make(folder):
        folder.mkdir()
        os.link(bases / "workload.tar", folder / "workload.tar")
        with Machine(disk_with(*PODMAN_PACKAGES), Path(scratch) / "builder") as machine:
            build_in_guest(machine, bases / "base.tar", packages, folder)

    # A package's own bytes change with the time at which it is built.
    contents = [subprocess.check_output(["dpkg-deb", "--info", package, "control", "md5sums",
                                         "postinst"]) for package in packages]
    return cached(f"images-{content_hash(bases.name, DOCKERFILE.read_bytes(), contents)}", make)
