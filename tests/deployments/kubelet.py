"""Makes a guest a node of the cluster in control_plane.py, with containerd and a kubelet."""

import json
import subprocess

from control_plane import NODE_IP, POD_NETWORK, SERVER_IP, TAP, wait_until
from images import TAGS, write_image, write_layer
from machine import Machine, disk_with, write_files

NODE_NAME = "node-1"
PAUSE_TAG = "localhost/pause:1"
PAUSE_SOURCE = "#include <unistd.h>\nint main(void) { return pause(); }\n"
STATIC_PODS = "/etc/kubernetes/manifests"
VOLUMES = ("/srv/volume-0", "/srv/volume-1", "/srv/volume-2")
CONTAINERD_CONFIG = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = {has_systemd_driver}
[timeouts]
"io.containerd.timeout.task.state" = "5m"
"""
NETWORK = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{
    "type": "bridge", "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": POD_NETWORK}}]}
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [SERVER_IP], "clusterDomain": "cluster.local", "resolvConf": "",
    "staticPodPath": STATIC_PODS,
    # These spare an emulated processor.
    "runtimeRequestTimeout": "15m", "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False, "imageGCHighThresholdPercent": 100,
}


def node_disk():
    return disk_with("containerd", "runc", "containernetworking-plugins", "iptables")


def node_machine(disk, scratch):
    """Its size lets the scheduler place what the manifests request."""
    return Machine(disk, scratch, memory_mib=5120, cpus=2,
                   nic=f"tap,ifname={TAP},script=no,downscript=no,model=virtio-net-pci")


def write_pause_image(folder):
    subprocess.run(["gcc", "-static", "-xc", "-", "-o", folder / "pause"], input=PAUSE_SOURCE,
                   text=True, check=True)
    write_layer(folder, ["pause"], folder / "pause-layer")
    write_image(folder / "pause.tar", PAUSE_TAG, [folder / "pause-layer"], ["/pause"])


def local_volume(path):
    on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE_NAME]}
    return {"apiVersion": "v1", "kind": "PersistentVolume",
            "metadata": {"name": path.split("/")[-1]},
            "spec": {"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"],
                     "local": {"path": path},
                     "nodeAffinity": {"required": {
                         "nodeSelectorTerms": [{"matchExpressions": [on_node]}]}}}}


def load_images(machine, images, names):
    """`names` gives farstack's images the names that the manifests use, so nothing is pulled."""
    write_pause_image(machine.share)
    machine.put(*(images / f"{image}.tar" for image in TAGS))
    for image in "pause", *TAGS:
        machine.run(f"ctr -n k8s.io images import /share/{image}.tar")
    for image, name in names.items():
        machine.run(f"ctr -n k8s.io images tag {TAGS[image]} {name}")


def join(machine, cluster, cgroup_driver):
    write_files(machine.share / "etc", {
        "containerd/config.toml": CONTAINERD_CONFIG.format(
            pause=PAUSE_TAG, has_systemd_driver=json.dumps(cgroup_driver == "systemd")),
        "cni/net.d/pods.conflist": json.dumps(NETWORK),
        "kubernetes/kubelet.json": json.dumps(KUBELET_CONFIG | {"cgroupDriver": cgroup_driver}),
        "kubernetes/kubeconfig": cluster.kubeconfig.read_text(),
        "kubernetes/server.pem": (cluster.home / "server.pem").read_text()})
    machine.put(cluster.programs / "kubelet")
    machine.run(f"""
        link=$(basename /sys/class/net/e*)
        ip address add {NODE_IP}/24 dev $link
        ip link set $link up
        sysctl -q net.ipv4.ip_forward=1
        cp -r /share/etc /
        cp /share/kubelet /usr/local/bin
        mkdir -p {STATIC_PODS} {' '.join(VOLUMES)}
        systemctl restart containerd
        systemd-run --unit=kubelet --property=StandardError=append:/share/kubelet.log \\
            kubelet --config=/etc/kubernetes/kubelet.json --kubeconfig=/etc/kubernetes/kubeconfig \\
            --hostname-override={NODE_NAME} --node-ip={NODE_IP} --housekeeping-interval=1m""")
    cluster.create(*map(local_volume, VOLUMES))

    def is_ready():
        machine.run("systemctl is-active kubelet || { tail /share/kubelet.log; false; }")
        return any(condition["type"] == "Ready" and condition["status"] == "True"
                   for node in cluster.get("nodes")["items"]
                   for condition in node["status"].get("conditions", ()))
    wait_until(is_ready, "the node")


def add_static_pod(machine, pod):
    (machine.share / "static.json").write_text(json.dumps(pod))
    machine.run(f"cp /share/static.json {STATIC_PODS}")
