"""--runtimes, what --check says about runtimes, and the agent without the right to use BPF."""

import errno
import re
import subprocess

import pytest

import walked
from harness import AGENT, FARSTACK, farstack, record, run
from test_deploy import OWN_HOST, findings
from test_privileges import AS_USER, PARANOIA, home  # noqa: F401
from walked import ARGV

pytestmark = walked.needs_bpf
PYTHON = r"runtimes: python 3\.\d+\.\d+ in /usr/bin/python3\.\d+"


def about_runtimes(check, verdict):
    return "\n".join(line for line in findings(check, verdict) if line.startswith("runtimes"))


@pytest.fixture
def check(collector):
    return lambda *arguments, **options: run(*collector.agent_argv("--check", *arguments),
                                             **options)


def test_a_check_finds_the_runtime_of_a_program_or_script(check, tmp_path):
    script = tmp_path / "tool"
    script.write_text(f"#!/usr/bin/env -S A=b python3 -S\nopen('{tmp_path}/ran', 'w')\n")
    script.chmod(0o755)
    for command in "python3", script:
        found = about_runtimes(check("--", command, env={"PATH": "/usr/bin"}), "ok")
        assert "frames can be read" in found and re.search(f"{PYTHON} shows its functions", found)
    assert not (tmp_path / "ran").exists()
    assert "true has none" in about_runtimes(check("--", "true"), "ok")


def test_a_check_explains_an_unknown_version_in_a_library(check, tmp_path):
    (tmp_path / "library.c").write_text(
        "char _PyRuntime[4096], PyCode_Type[8], PyUnicode_Type[8];\n"
        "const unsigned long Py_Version = 0x046300f0;\n"
        "void _PyEval_EvalFrameDefault(void) {} void PyEval_EvalFrameEx(void) {}\n")
    (tmp_path / "main.c").write_text("int main(void) {}\n")
    run("sh", "-ec", "gcc -shared -fPIC -o libnext.so library.c\n"
        "gcc -o program main.c -Wl,--no-as-needed,-rpath,'$ORIGIN' -L. -lnext", cwd=tmp_path)
    assert re.fullmatch(r"runtimes: python 4\.99\.0 in \S+/libnext.so shows only native frames: .+",
                        about_runtimes(check("--", tmp_path / "program"), "warning"))


def test_a_check_counts_the_running_processes(collector, start):
    script = '"$0" -S "$1" told 0 <&3 & "$0" -S "$1" told 0 <&3 & shift; read -r _ <&4; "$@"'
    host = start(*OWN_HOST, "sh", "-ec", f"mkfifo idle; exec 3<>idle 4<&0; {script}", ARGV[0],
                 walked.SCRIPT, *collector.agent_argv("--check"), stdin=subprocess.PIPE,
                 cwd=collector.store.path.parent)
    host.wait_for_log("(?s)ready.*ready")
    host.stdin.write(b"\n")
    host.stdin.flush()
    assert re.search(rf"{PYTHON} \(2 processes\) shows its", about_runtimes(host.wait(), "ok"))


def test_a_check_warns_of_a_tracepoint(check, require_tracepoint):
    require_tracepoint("sched/sched_switch")
    result = check("-e", "offcpu", "-e", "sched:sched_switch", "--", "true")
    (warning,) = findings(result, "warning")
    assert "sched:sched_switch shows only native frames" in warning


@pytest.mark.parametrize("value, is_read", [("auto", True), (" Ruby , python ", True),
                                            ("php,ruby", False), (" none ", False)])
def test_runtimes_come_from_a_flag_a_variable_or_a_file(check, tmp_path, value, is_read):
    (tmp_path / "agent.conf").write_text(f"runtimes = {value}\n")
    command = "--", ARGV[0]
    for result in (check("--runtimes", value, *command),
                   check(*command, env={"FARSTACK_RUNTIMES": value}),
                   check("--config", tmp_path / "agent.conf", *command)):
        outcome = "shows its functions" if is_read else "is left out by --runtimes"
        assert re.search(f"{PYTHON} {outcome}", about_runtimes(result, "ok"))


@pytest.mark.parametrize("value", ["", "perl", "python,", "python,none", "python ruby"])
def test_a_wrong_list_of_runtimes_names_the_right_ones(tmp_path, value):
    for argv in [AGENT], [FARSTACK, "record", "--data", tmp_path]:
        log = run(*argv, "--runtimes", value, "--", "true", status=2).stderr
        assert "--runtimes" in log and "python, ruby, php" in log


def test_an_import_takes_no_runtimes(collector, tmp_path):
    log = run(AGENT, "--collector", collector.address, "--import", "/dev/null",
              "--runtimes", "none", status=2).stderr
    assert "--runtimes does not go with --import" in log
    assert "--runtimes" in farstack("import", "--data", tmp_path, "--runtimes", "none", "/dev/null",
                                    status=2).stderr


def assert_native_and_told_once(store, log, remedy):
    assert store.count("folded LIKE '%grind%'") == 0
    assert store.count("comm = 'python3'") >= 15
    (line,) = [line for line in log.splitlines()
               if line.startswith("farstack-agent") and "python functions are not shown" in line]
    assert remedy in line


def test_record_without_runtimes_says_how_to_get_them(tmp_path):
    store = record(tmp_path, "--runtimes", "none", "--call-graph", "none",
                   "--", *ARGV, "family", 20)
    assert_native_and_told_once(store, store.log, "--runtimes auto")


@pytest.mark.skipif(PARANOIA > 2, reason="needs kernel.perf_event_paranoid of 2 or less")
@pytest.mark.parametrize("cause, remedy", [
    ("user", "grant CAP_BPF and CAP_PERFMON"), ("perfmon", "or grant CAP_BPF"),
    ("seccomp", "allow the system call bpf"), ("namespace", "inside a user namespace"),
    ("kernel", "Linux 5.10 or later")])
def test_without_bpf_the_agent_goes_on_and_names_the_remedy(home, collector,  # noqa: F811
                                                            workload, cause, remedy):
    denying = workload("denying.c", "-lseccomp")
    prefix = {"user": AS_USER,
              "perfmon": [*AS_USER, "--inh-caps=+perfmon", "--ambient-caps=+perfmon"],
              "seccomp": [denying, errno.EPERM, "bpf"],
              "namespace": ["unshare", "--map-root-user"],
              "kernel": [denying, errno.EINVAL, "bpf"]}[cause]  # That is an old kernel's answer.
    agent = [*prefix, home / AGENT.name, "--collector", collector.address, "-F", 499, "--no-upload"]
    (home / "walked.py").write_bytes(walked.SCRIPT.read_bytes())
    command = ["--", *ARGV[:-1], home / "walked.py", "family", 20]
    warnings = about_runtimes(run(*agent, "--check", *command), "warning")
    assert remedy in warnings and re.search(f"{PYTHON} shows only native frames", warnings)
    log = run(*agent, *command).stderr
    collector.settle()
    assert_native_and_told_once(collector.store, log, remedy)
    assert "BPF" not in run(*agent, "--", "true").stderr
