"""Runs known workloads as services of another user, and checks the profiles that are stored."""

import re
import shutil
from pathlib import Path

from harness import WORKLOADS, compile_program
from installation import DATA, eventually
from walked import PATHS

SOURCES = Path(__file__).parent / "workloads"
GRIND_MS, DEFAULT_HZ = 6000, 19
# The library is replaced by a build whose functions have other names.
LIBRARY_BUILDS = {"libmillstone.so": [], "replacement.so": ["-Dburn=new_burn", "-Dspin=new_spin"]}
# Each of these modules computes the hash of its name, in functions that start with that name.
MODULES = EARLY_MODULE, LATE_MODULE, REPLACING_MODULE = "wp512", "rmd160", "md4"
AS_MILLER = "systemd-run --quiet --uid=miller -p PrivateTmp=yes"


def build(folder):
    folder.mkdir()
    for name, flags in LIBRARY_BUILDS.items():
        compile_program(SOURCES / "millstone.c", folder / name, f"-I{WORKLOADS}", "-shared",
                        "-fPIC", *flags)
    compile_program(SOURCES / "mill.c", folder / "mill", f"-I{WORKLOADS}", f"-L{folder}",
                    "-lmillstone", "-Wl,-rpath,$ORIGIN")
    shutil.copy(WORKLOADS / "walked.py", folder)


def start_before_the_agent(site):
    """The programs lie in a home directory that only their user can read."""
    site.run(f"""useradd --create-home miller; chmod 700 ~miller
                 install -o miller -m 700 /share/workloads/* ~miller
                 {AS_MILLER} --unit=mill /home/miller/mill serve {GRIND_MS}
                 modprobe -a algif_hash {EARLY_MODULE}""")
    site.wait_for_journal("mill", "ready")
    site.run("mv ~miller/replacement.so ~miller/libmillstone.so")


def total(stacks, pattern):
    return sum(value for stack, value in stacks.items() if re.search(pattern, stack))


def check_native(site):
    in_mill = "service = 'mill.service' AND event = 'cpu-clock'"
    stacks = site.stacks(in_mill, "weight / 1e6")
    in_library = total(stacks, r"^_start;.*;main;serve;grind;burn;spin(;|$)")
    in_kernel = total(stacks, r"^_start;.*;main;serve;fetch;.*;vfs_read;read_zero(;|$)")
    assert in_library + in_kernel > 0.8 * sum(stacks.values()), stacks
    # On a busy host the emulated agent falls behind, and counts what it loses.
    ((lost_ms,),) = site.rows(f"SELECT total(count) * 1000 / {DEFAULT_HZ} FROM losses")
    for stored_ms, used_ms in (in_library, GRIND_MS), (in_kernel, GRIND_MS / 2):
        assert max(0.7 * used_ms - lost_ms, 0) < stored_ms < 1.3 * used_ms, stacks
    assert not site.stacks(f"{in_mill} AND ending != 'complete'")
    print(f"mill.service: {in_library:.0f} of {GRIND_MS} ms in its replaced library, "
          f"{in_kernel:.0f} of {GRIND_MS // 2} ms in the kernel; the host lost {lost_ms:.0f} ms")


def check_python(site):
    for event, leaf in ("cpu-clock", "grind"), ("offcpu", "nap"):
        lines = site.run(f"farstack export --data {DATA} --service walked.service "
                         f"--event {event} --frames runtime --format folded").stdout.splitlines()
        stacks = {line.rpartition(" ")[0].partition(";")[2] for line in lines}
        assert {stack for stack in stacks if leaf in stack.split(";")} == {
            f"{path};{leaf}" for path in PATHS}, stacks
    print("walked.service: Python's frames are right, on and off the CPU")


def check_waiting_thread(site):
    """The thread has waited since before the agent started, so its stack is read from memory."""
    waits = "event = 'offcpu' AND thread = 'watchman'"
    complete = site.stacks(f"{waits} AND ending = 'complete'", "weight")
    everything = site.stacks(waits, "weight")
    assert total(complete, r";watchman;doze;\w*pause$") > 0.9 * sum(everything.values()), everything
    print("mill.service: the stack of its waiting thread is complete")


def check_module(site, name):
    leaves = site.rows(f"""
        SELECT module, function, sum(count) FROM samples JOIN stack_frames USING (stack_id)
        WHERE event = 'cpu-clock' AND thread = '{name}' AND depth = 0
        GROUP BY 1, 2""")
    named = sum(count for module, function, count in leaves
                if module == name and function.startswith(f"{name}_"))
    sampled = sum(count for _, _, count in leaves)
    assert named > sampled / 2, leaves
    assert {module for module, _, _ in leaves} & {"[unknown]", *MODULES} == {name}, leaves
    print(f"module {name}: {named} of {sampled} samples end in its functions")


def module_range(site, name):
    fields = site.run(f"grep '^{name} ' /proc/modules").stdout.split()
    return range(int(fields[5], 16), int(fields[5], 16) + int(fields[1]))


def check_modules(site):
    def use(name):
        site.run(f"modprobe {name}; ~miller/mill hash {name} 3000")

    first = EARLY_MODULE, LATE_MODULE
    for name in first:
        use(name)
    for name in first:
        eventually(check_module, site, name)
    freed = [module_range(site, name) for name in first]
    site.run(f"rmmod {' '.join(first)}")
    use(REPLACING_MODULE)
    start = module_range(site, REPLACING_MODULE).start
    assert any(start in addresses for addresses in freed), "the module got fresh addresses"
    eventually(check_module, site, REPLACING_MODULE)


def check_default_profile(site):
    site.run("systemctl kill -s USR1 mill")
    site.wait_for_journal("mill", "done")
    eventually(check_native, site)
    check_modules(site)


def check_offcpu_profile(site):
    site.sample_events("cpu-clock", "offcpu")
    site.run(f"{AS_MILLER} --wait --unit=walked python3 -S /home/miller/walked.py family 2000")
    eventually(check_waiting_thread, site)
    eventually(check_python, site)
