"""Runs Kubernetes's servers from conda-forge on this machine, where they are many times faster than
in a guest. They listen in a network namespace that holds only them and a link to one guest."""

import ctypes
import json
import os
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from machine import CACHE

PACKAGES = ("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd",
            "coredns")
SERVER_IP, NODE_IP, POD_NETWORK = "10.0.2.1", "10.0.2.15", "10.244.0.0/24"
TAP = "tap0"
CLONE_NEWNET = 0x40000000
COREFILE = """cluster.local {{
    bind {address}
    kubernetes {{
        kubeconfig {kubeconfig} test
    }}
}}
"""


def install_programs():
    """Returns the folder that has them."""
    prefix = CACHE / "-".join(PACKAGES).replace("=", "-")
    if not (prefix / "bin/coredns").exists():
        assert shutil.which("micromamba"), "install micromamba, which fetches Kubernetes"
        subprocess.run(["micromamba", "create", "-yq", "-p", prefix, "--override-channels",
                        "-c", "conda-forge", *PACKAGES], check=True)
    return prefix / "bin"


def enter_own_network():
    """Leaves this machine's network for good. Call it before any thread is started."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "making a network namespace")
    subprocess.run(["ip", "-batch", "-"], check=True, text=True, input=f"""link set lo up
        tuntap add {TAP} mode tap
        address add {SERVER_IP}/24 dev {TAP}
        link set {TAP} up
        route add {POD_NETWORK} via {NODE_IP}\n""")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "DEBUGINFOD_URLS":
            del os.environ[name]


def wait_until(condition, what, timeout=1200):
    """Returns the first true result of condition()."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(3)
    return result


class ControlPlane:
    """Leaving a `with` block ends the servers. Their logs stay in `home`."""

    def __init__(self, programs, home):
        self.programs, self.home = programs, Path(home)
        self.home.mkdir(parents=True)
        self.kubeconfig = self.home / "kubeconfig"
        self.environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}",
                                         "KUBECONFIG": str(self.kubeconfig), "HOME": str(self.home)}
        self.servers = []

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self.start_api_server()
            client = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
            # An emulated node on a busy machine can be silent for minutes.
            self.start("kube-controller-manager", *client, "--node-monitor-grace-period=1h",
                       "--flex-volume-plugin-dir=plugins")
            self.start("kube-scheduler", *client)
            (self.home / "Corefile").write_text(
                COREFILE.format(address=SERVER_IP, kubeconfig=self.kubeconfig))
            self.start("coredns")
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.kill()
            server.wait()

    def start(self, program, *arguments):
        with open(self.home / f"{program}.log", "w") as log:
            self.servers.append(subprocess.Popen(
                [self.programs / program, *arguments], cwd=self.home, env=self.environment,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log))

    def start_api_server(self):
        token = secrets.token_hex()
        (self.home / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj",
                        "/CN=kubernetes", "-addext", f"subjectAltName=IP:{SERVER_IP}", "-keyout",
                        "server.key", "-out", "server.pem"],
                       cwd=self.home, check=True, capture_output=True)
        cluster = {"server": f"https://{SERVER_IP}:6443", "certificate-authority": "server.pem"}
        self.kubeconfig.write_text(json.dumps({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}]}))
        self.start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self.start("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379",
                   f"--bind-address={SERVER_IP}", f"--advertise-address={SERVER_IP}",
                   "--tls-cert-file=server.pem", "--tls-private-key-file=server.key",
                   "--token-auth-file=tokens", "--authorization-mode=RBAC",
                   "--service-account-issuer=test", "--service-account-key-file=server.key",
                   "--service-account-signing-key-file=server.key",
                   "--service-cluster-ip-range=10.96.0.0/24",
                   # This feature needs a newer etcd than conda-forge's.
                   "--feature-gates=SizeBasedListCostEstimate=false",
                   "--kubelet-preferred-address-types=InternalIP")

        def is_ready():
            assert all(server.poll() is None for server in self.servers), f"see {self.home}/*.log"
            return self.kubectl("get", "--raw=/readyz", check=False).returncode == 0
        wait_until(is_ready, "the API server")

    def run(self, *argv, check=True, **options):
        result = subprocess.run(argv, env=self.environment, text=True, capture_output=True,
                                timeout=1800, **options)
        assert not (check and result.returncode), f"{argv}:\n{result.stdout}{result.stderr}"
        return result

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments).stdout)

    def create(self, *objects):
        self.kubectl("create", "--filename=-",
                     input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
