"""Builds the Debian packages, and finds what they depend on."""

import re
import subprocess

NAMES = "farstack-collector", "farstack-agent"


def build_packages(build, folder):
    """Leaves a build's two packages in a folder, and returns their paths."""
    subprocess.run(["cmake", "--build", build, "--target", "farstack-man",
                    *(f"{name}-man" for name in NAMES)], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cpack", "--config", build / "CPackConfig.cmake", "-B", folder], check=True,
                   stdout=subprocess.DEVNULL)
    return [path for name in NAMES for path in folder.glob(f"{name}_*.deb")]


def dependencies(packages):
    """Returns the names of the Debian packages that `apt install` would add to these."""
    names = set()
    for package in packages:
        for field in "Depends", "Recommends":
            text = subprocess.check_output(["dpkg-deb", "--field", package, field], text=True)
            names.update(re.findall(r"(?:^|, )([a-z0-9.+-]+)", text))
    return names - set(NAMES)
