"""Runs a known program under each kind of controller, and reads its names from the API server."""

from typing import NamedTuple

from control_plane import wait_until
from images import NATIVE_WORKLOAD, PYTHON_WORKLOAD, TAGS
from kubelet import NODE_NAME, add_static_pod

NAMESPACE = "shop"
CPU_SECONDS = 3  # Each container's program is ended after this.
LONG_DEPLOYMENT = "a-deployment-whose-pods-keep-only-part-of-their-hash"
LONG_CRON_JOB = "a-cron-job-whose-pods-keep-only-part-of-the-schedule"
PYTHON_CONTAINER = "invoices"
STAY = "exec sleep infinity"
CONTAINER_COUNT = 11


class Names(NamedTuple):
    namespace: str
    workload: str
    pod: str
    container_name: str
    container_id: str


def container(name, program=NATIVE_WORKLOAD, then=STAY):
    script = f"(ulimit -t {CPU_SECONDS}; exec {' '.join(program)}); {then}"
    return {"name": name, "image": TAGS["workload"], "imagePullPolicy": "Never",
            "command": ["sh", "-c", script]}


def lasting_container(name):
    """Its program stops and does not exit, so that a late agent can still read its environment."""
    used = f"[ $(cut -d' ' -f14 /proc/$!/stat) -ge {100 * CPU_SECONDS} ]"
    script = (f"(ulimit -t unlimited; exec {NATIVE_WORKLOAD[0]}) & until {used}; do sleep 2; done; "
              f"kill -STOP $!; {STAY}")
    return container(name) | {"command": ["sh", "-c", script.replace("$", "$$")]}


def pod_spec(*containers, **more):
    return {"containers": containers or [container("orders")], "enableServiceLinks": False,
            "automountServiceAccountToken": False, **more}


def resource(version, kind, name, spec):
    return {"apiVersion": version, "kind": kind, "spec": spec,
            "metadata": {"name": name, "namespace": NAMESPACE}}


def controller(kind, name, spec):
    labels = {"app": name}
    return resource("apps/v1", kind, name, {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec}})


def job_spec(*containers, **more):
    return {"template": {"spec": pod_spec(*containers, restartPolicy="OnFailure")}, **more}


def start(cluster, machine):
    cluster.kubectl("create", "namespace", NAMESPACE)
    wait_until(lambda: cluster.get("serviceaccounts", "-n", NAMESPACE)["items"], "an account")
    # Its limits put this pod in the class Guaranteed, whose cgroups are one level higher.
    guaranteed = container("orders") | {"resources": {"limits": {"cpu": "200m", "memory": "64Mi"}}}
    cluster.create(
        controller("Deployment", "web", pod_spec(
            container("orders"), container(PYTHON_CONTAINER, PYTHON_WORKLOAD),
            initContainers=[container("warm-up", then="true")])),
        controller("Deployment", LONG_DEPLOYMENT, pod_spec()),
        controller("StatefulSet", "db", pod_spec(guaranteed)),
        controller("DaemonSet", "shard-2", pod_spec()),
        resource("batch/v1", "Job", "report-20240131", job_spec()),
        resource("batch/v1", "Job", "indexed", job_spec(
            lasting_container("orders"), completionMode="Indexed", completions=1)),
        resource("batch/v1", "CronJob", LONG_CRON_JOB, {
            "schedule": "* * * * *", "concurrencyPolicy": "Forbid",
            "jobTemplate": {"spec": job_spec()}}),
        resource("v1", "Pod", "bare", pod_spec()))
    add_static_pod(machine, resource("v1", "Pod", "static", pod_spec()))


def workload_name(item, items_by_uid):
    """Returns the name of the last owner. A static pod's owner is its node."""
    metadata = item["metadata"]
    for owner in metadata.get("ownerReferences", ()):
        if owner["kind"] == "Node":
            return metadata["name"].removesuffix(f"-{NODE_NAME}")
        return workload_name(items_by_uid[owner["uid"]], items_by_uid)
    return metadata["name"]


def names_in_cluster(cluster, namespace):
    """Returns the names of each container that has started."""
    items = cluster.get("pods,replicasets,deployments,statefulsets,daemonsets,jobs,cronjobs",
                        "-n", namespace)["items"]
    items_by_uid = {item["metadata"]["uid"]: item for item in items}
    return {Names(namespace, workload_name(pod, items_by_uid), pod["metadata"]["name"],
                  status["name"], status["containerID"].removeprefix("containerd://"))
            for pod in items if pod["kind"] == "Pod"
            for kind in ("initContainerStatuses", "containerStatuses")
            for status in pod["status"].get(kind, ()) if "waiting" not in status["state"]}


def wait_for_programs(machine):
    """Each container's shell runs the program, and then exits or becomes `sleep`."""
    machine.run("while pgrep -f '^sh -c .ulimit' >/dev/null; do sleep 10; done")


def run(cluster, machine):
    """Returns the names of the containers once their programs have ended. One of them runs twice.
    """
    def started():
        return names_in_cluster(cluster, NAMESPACE)

    start(cluster, machine)
    wait_until(lambda: len(started()) == CONTAINER_COUNT, "the known pods")
    wait_for_programs(machine)
    first_runs = started()
    (bare,) = [names for names in first_runs if names.pod == "bare"]
    machine.run(f"ctr -n k8s.io tasks kill --signal KILL {bare.container_id}")
    second_run = wait_until(lambda: started() - first_runs, "a restart")
    wait_for_programs(machine)
    return first_runs | second_run
