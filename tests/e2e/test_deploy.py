"""What an operator meets: services and pods, --check, the packages and their units."""

import errno
import gzip
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import walked
from harness import AGENT, BUILD, ROOT, TIMEOUT_S, Store, needs_root, run, wait_for

CONTAINER = "3f4e8a1b9c2d7e6f" * 4
POD_UID = "0c1d2e3f-4a5b-6c7d-8e9f-a0b1c2d3e4f5"
OWN_HOST = ["unshare", "--pid", "--fork", "--mount-proc"]


@pytest.fixture
def cgroup():
    """A new cgroup in the unified hierarchy, which goes again with those below it."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [Path(fields[1]) for fields in mounts if fields[2] == "cgroup2"]
    if not roots or not os.access(roots[0], os.W_OK):
        pytest.skip("needs a writable cgroup2 hierarchy")
    top = roots[0] / f"farstack-test-{os.getpid()}"
    top.mkdir()
    yield top
    wait_for(lambda: "populated 0" in (top / "cgroup.events").read_text(), "the cgroup to empty")
    for directory, _, _ in os.walk(top, topdown=False):
        os.rmdir(directory)


@needs_root
def test_samples_carry_their_service_container_and_pod(cgroup, collector, workload):
    unit = cgroup / "system.slice/worker@1.service"
    pod = cgroup / (f"kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice"
                    f"/cri-containerd-{CONTAINER}.scope")
    for path in unit, pod:
        path.mkdir(parents=True)
    node = f"""mount -t tmpfs none /var/log
               mkdir -p /var/log/pods/shop_web-7d4b9c8f6d-x2k9p_{POD_UID} /var/log/containers
               touch /var/log/containers/web-7d4b9c8f6d-x2k9p_shop_app-{CONTAINER}.log
               exec "$@" """
    visit = 'for path; do echo $$ > "$path/cgroup.procs"; RELEASE=7 "$0" 100; done'
    run("unshare", "--mount", "sh", "-ec", node, "sh",
        *collector.agent_argv("--label-from-env", "RELEASE=release", "--",
                              "sh", "-ec", visit, workload("spin.c"), unit, pod))
    collector.settle()

    rows = collector.store.rows("SELECT DISTINCT service, container, labels FROM samples "
                                "JOIN stacks USING (stack_id) WHERE leaf = 'spin' ORDER BY 1")
    assert [(service, container or None, json.loads(labels))
            for service, container, labels in rows] == [
        ("web", CONTAINER, {"namespace": "shop", "pod": "web-7d4b9c8f6d-x2k9p", "release": "7",
                            "container_name": "app"}),
        ("worker@1.service", None, {"release": "7"})]


@needs_root
@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
def test_a_cpu_is_sampled_once_after_each_time_it_comes_online(cgroup, collector, start, workload,
                                                               tmp_path):
    """The agent sees a made-up sysfs, while the real CPUs stay as they are."""
    sysfs = tmp_path / "cpu"
    topology = sysfs / "cpu1/topology"
    topology.mkdir(parents=True)
    (sysfs / "online").write_text("0\n")
    agent = start("unshare", "--mount", "sh", "-ec",
                  'mount --bind "$0" /sys/devices/system/cpu; exec "$@"', sysfs,
                  *collector.agent_argv("--cgroup", cgroup))
    agent.wait_for_log("sampling;")

    def spin_on_cpu_1():
        return run("taskset", "-c", 1, "sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$1" 200',
                   cgroup, workload("spin.c")).pid
    offline = spin_on_cpu_1()
    (sysfs / "next").write_text("0-1\n")
    (sysfs / "next").rename(sysfs / "online")
    agent.wait_for_log("CPU 1 came online, and is sampled")
    online = spin_on_cpu_1()
    (sysfs / "next").mkdir()
    (sysfs / "next").rename(topology)
    wait_for(lambda: agent.stderr.count("CPU 1 came online, and is sampled") == 2)
    returned = spin_on_cpu_1()
    agent.stop()
    collector.settle()

    counts = [collector.store.count("pid = ? AND folded LIKE '%;main;outer;burn;%'", pid)
              for pid in (offline, online, returned)]
    assert counts == [0, pytest.approx(100, rel=0.4), pytest.approx(100, rel=0.4)]


def findings(check, verdict):
    return [line.split(None, 1)[1] for line in check.stdout.splitlines()
            if line.split()[0] == verdict]


def test_a_check_passes_and_neither_runs_nor_stores_anything(collector, tmp_path):
    check = run(*collector.agent_argv("--check", "--", "touch", tmp_path / "ran"))
    assert f"collector: {collector.address} accepts this agent" in findings(check, "ok")
    assert not (tmp_path / "ran").exists()
    assert collector.store.rows("SELECT * FROM hosts") == []


def test_a_check_reports_every_fault(collector, tmp_path):
    (tmp_path / "file").touch()
    check = run(AGENT, "--check", "--collector", f"{collector.address},unix:{tmp_path}/standby",
                "-e", "cpu-clock/call-graph=fp,max-stack=8192/",
                "--spool", tmp_path / "file/spool", "--", "true", status=1)
    events, spool, standby = findings(check, "FAILED")
    assert "kernel.perf_event_max_stack" in events
    assert "Not a directory" in spool and "--spool" in spool
    assert "standby" in standby and "--collector" in standby


def test_a_check_finds_a_wrong_token(start_collector, tmp_path):
    (tmp_path / "tokens").write_text(f"fleet agent {'right' * 8}\n")
    collector = start_collector("--tokens", tmp_path / "tokens")
    for token, status in ("right", 0), ("wrong", 1):
        (tmp_path / "token").write_text(token * 8)
        check = run(*collector.agent_argv("--check", "--token-file", tmp_path / "token",
                                          "--", "true"), status=status)
    assert "token" in findings(check, "FAILED")[0]


def test_an_agent_that_may_not_read_stacks_says_so_once(collector, workload):
    denying = workload("denying.c", "-lseccomp"), errno.EPERM, "process_vm_readv"
    command = "--", workload("spin.c"), 50
    assert run(*denying, *collector.agent_argv(*command)).stderr.count("process_vm_readv") == 1
    check = run(*denying, *collector.agent_argv("--check", *command))
    assert any("process_vm_readv" in line and "SystemCallFilter" in line
               for line in findings(check, "warning"))
    assert "process_vm_readv" not in run(
        *denying, *collector.agent_argv("--call-graph", "fp", *command)).stderr


@needs_root
def test_a_check_as_root_warns_if_only_root_can_sample(collector, tmp_path):
    """The agent sees a made-up setting, while the real one stays as it is."""
    (tmp_path / "setting").write_text("3\n")
    check = run(*OWN_HOST, "sh", "-ec",
                'mount --bind "$0" /proc/sys/kernel/perf_event_paranoid; exec "$@"',
                tmp_path / "setting", *collector.agent_argv("--check"))
    assert any("perf_event_paranoid" in line and "service" in line
               for line in findings(check, "warning"))


@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_daemons_tell_systemd_when_they_have_started(start, start_collector, tmp_path,
                                                         monkeypatch, is_abstract):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, \
            tempfile.TemporaryDirectory() as short_path:
        systemd.bind("\0" * is_abstract + f"{short_path}/notify")
        systemd.settimeout(TIMEOUT_S)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" * is_abstract + f"{short_path}/notify")
        collector = start_collector()
        assert systemd.recv(100) == b"READY=1"
        agent = start(*collector.agent_argv("-p", start("sleep", "infinity").pid))
        assert systemd.recv(100) == b"READY=1"
        agent.stop()


@pytest.fixture(scope="module")
def root():
    """Both packages, unpacked where any user can reach them."""
    with tempfile.TemporaryDirectory() as directory:
        run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", directory)
        for name in "agent", "collector":
            (package,) = Path(directory).glob(f"farstack-{name}_*.deb")
            run("dpkg-deb", "--extract", package, directory)
        os.chmod(directory, 0o755)
        yield Path(directory)


def test_the_packages_record_and_report(root, workload, tmp_path):
    farstack = root / "usr/bin/farstack"
    run(farstack, "record", "--", workload("spin.c"), 200, cwd=tmp_path)
    assert "main;outer;burn;spin" in run(farstack, "export", "--format", "folded",
                                         cwd=tmp_path).stdout


def test_the_agents_package_needs_none_of_the_collectors_libraries(root):
    (package,) = root.glob("farstack-agent_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends").stdout
    assert "libzstd" in depends and "libbpf" in depends
    assert not re.search("sqlite|libdw|curl", depends)


def test_the_collectors_package_needs_libcurl_although_no_program_links_it(root):
    (package,) = root.glob("farstack-collector_*.deb")
    assert "libcurl4" in run("dpkg-deb", "--field", package, "Depends").stdout
    for name in "farstack", "farstack-collector":
        assert "libcurl" not in run("ldd", root / "usr/bin" / name).stdout


def test_cmake_installs_what_the_packages_hold(root, tmp_path):
    def files(top):
        return {path.relative_to(top) for path in top.rglob("*") if path.is_file()}
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    assert files(tmp_path) == files(root / "usr")


@pytest.mark.parametrize("command", ["farstack-agent", "farstack-collector", "farstack top",
                                     "farstack debuginfo add"])
def test_manual_pages_and_completion_have_every_option(root, command, tmp_path):
    name, *words = command.split()
    program = root / "usr/bin" / name
    options = set(re.findall(r"^ +(?:-., )?(--[a-z-]+)", run(program, *words, "--help").stdout,
                             re.M))
    assert len(options) > 3

    (page,) = root.glob(f"usr/share/man/man?/{name}.?.gz")
    (tmp_path / "page").write_bytes(gzip.decompress(page.read_bytes()))
    manual = run("groff", "-man", "-ww", "-Tascii", "-P-cbou", tmp_path / "page")
    assert manual.stderr == "" and options <= set(re.findall(r"--[a-z-]+", manual.stdout))

    def complete(*line):
        script = ('. "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _farstack "$1"; '
                  'echo "${COMPREPLY[@]}"')
        return run("bash", "-c", script, root / "usr/share/bash-completion/completions" / name,
                   program, *line).stdout.split()
    assert set(complete(*words, "--")) == options
    if words:
        assert words[-1] in complete(*words[:-1], words[-1][:2])


@pytest.mark.parametrize("name", ["farstack-agent.service", "farstack-collector.service"])
def test_systemd_accepts_the_unit_and_rates_it_as_confined(root, name, tmp_path):
    unit = tmp_path / name
    text = (root / "usr/lib/systemd/system" / name).read_text()
    unit.write_text(text.replace("ExecStart=", f"ExecStart={root}/usr/bin/"))
    assert name not in run("systemd-analyze", "verify", "--man=no", unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=40", unit)


def as_service(root, without=None):
    """Runs a command as nobody, with the capabilities of the agent's unit."""
    unit = (root / "usr/lib/systemd/system/farstack-agent.service").read_text()
    names = " ".join(re.findall(r"^AmbientCapabilities=(.*)", unit, re.M)).split()
    kept = "-all" + "".join(f",+{name[4:].lower()}" for name in names if name != without)
    return ["prlimit", "--memlock=65536", "setpriv", "--reuid=65534", "--regid=65534",
            "--clear-groups", "--no-new-privs", f"--inh-caps={kept}", f"--ambient-caps={kept}",
            f"--bounding-set={kept}"]


def system_calls(*words):
    """Expands the groups among these words as systemd does."""
    names = set()
    for word in words:
        if word.startswith("@"):
            lines = run("systemd-analyze", "syscall-filter", word).stdout.splitlines()[1:]
            names |= system_calls(*(line.strip() for line in lines if "#" not in line and line))
        else:
            names.add(word)
    return names


def under_the_units_filter(root, workload):
    """Runs a command under the system call filter of the agent's unit."""
    allowed = set()
    unit = (root / "usr/lib/systemd/system/farstack-agent.service").read_text()
    for denies, words in re.findall(r"^SystemCallFilter=(~?)(.*)", unit, re.M):
        names = system_calls(*words.split())
        allowed = allowed - names if denies else allowed | names
    program = shutil.copy(workload("denying.c", "-lseccomp"), root)
    os.chmod(program, 0o755)
    return [program, errno.EPERM, ",".join(system_calls("@known") - allowed)]


needs_capabilities = pytest.mark.skipif(
    os.geteuid() != 0 or int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) != 2,
    reason="needs root and kernel.perf_event_paranoid=2")


@needs_capabilities
def test_the_units_privileges_profile_another_users_programs(root, start, workload, tmp_path):
    collector = start(root / "usr/bin/farstack-collector", "--data", tmp_path / "data",
                      "--config", root / "usr/share/farstack/collector.conf",
                      "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
    address = collector.wait_for_log(r"listening for agents on (\S+),")[1]
    os.chmod(shutil.copy(workload("spin.c"), tmp_path / "private"), 0o700)
    spool = tempfile.mkdtemp(dir=root)
    os.chown(spool, 65534, 65534)
    script = f"""mkfifo go; {shlex.join(map(str, walked.ARGV))} told 60 < go & python=$!
                 exec 3> go; read -r _; "$@" & read -r _; ./private 200
                 dd if=/dev/zero of=/dev/null bs=1M count=2000
                 echo >&3; wait $python; kill $!; wait $!"""
    host = start(*OWN_HOST, "sh", "-ec", script, "sh", *as_service(root),
                 *under_the_units_filter(root, workload),
                 root / "usr/bin/farstack-agent", "--spool", spool, "--collector", address,
                 "--config", root / "usr/share/farstack/agent.conf", "-F", 499,
                 "-e", "cpu-clock", "-e", "offcpu", stdin=subprocess.PIPE, cwd=tmp_path)
    for line in "ready", "sampling;":
        host.wait_for_log(line)
        host.stdin.write(b"\n")
        host.stdin.flush()
    assert not re.search("warning: (?!offcpu)", host.wait().stderr)  # tracefs may not be mounted.
    run(root / "usr/bin/farstack", "status", "--data", tmp_path / "data", "--wait")
    collector.stop()

    store = Store(tmp_path / "data")
    assert store.count("folded LIKE '_start;%;main;outer;burn;spin'") >= 50
    assert store.count("comm = 'dd' AND folded LIKE '%;vfs_read;%'") > 0
    walked.check_work(store, "--event", "cpu-clock")
    walked.check_naps(store)
    walked.check_waited_before_the_agent(store)


def test_the_manifest_and_the_manual_grant_the_units_capabilities():
    unit = (ROOT / "deploy/systemd/farstack-agent.service").read_text()
    needed = set(re.findall(r"CAP_(\w+)", unit))
    manifest = (ROOT / "deploy/kubernetes/agent.yaml").read_text()
    assert needed <= set(re.findall(r"\w+", re.search(r"add: \[(.*?)\]", manifest, re.S)[1]))
    assert needed <= set(re.findall(r"--cap-add (\w+)", (ROOT / "docs/containers.md").read_text()))


@needs_capabilities
@pytest.mark.parametrize("capability", ["CAP_PERFMON", "CAP_BPF", "CAP_IPC_LOCK", "CAP_SYSLOG",
                                        "CAP_SYS_PTRACE", "CAP_DAC_READ_SEARCH",
                                        "CAP_CHECKPOINT_RESTORE"])
def test_a_check_names_each_capability_that_is_missing(root, collector, capability):
    def check(without, status):
        return run(*OWN_HOST, *as_service(root, without), root / "usr/bin/farstack-agent",
                   "--collector", collector.address, "--check", status=status).stdout
    assert "CAP_" not in check(None, status=0)
    assert capability in check(capability, status=None)
