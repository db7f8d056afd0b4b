"""Finding the file behind a mapping when the agent reads its record late."""

import late_agent
import pytest
from harness import needs_root, run

# Each runs in a mount namespace, and leaves a file system on the folder `mounted`.
MOUNTS = {
    "plain": "true",
    "tmpfs": "mount -t tmpfs none mounted",
    "overlay": "mount -t tmpfs none top && mkdir top/upper top/work && mount -t overlay none "
               "-o lowerdir=lower,upperdir=top/upper,workdir=top/work mounted"}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    late_agent.build_programs(folder)
    return folder


@needs_root
@pytest.mark.parametrize("file_system", MOUNTS)
def test_a_late_agent_names_the_file_that_ran_or_none(collector, programs, tmp_path, file_system):
    for folder in "mounted", "lower", "top":
        (tmp_path / folder).mkdir()
    mounted = "unshare", "--mount", "sh", "-c", MOUNTS[file_system] + ' && exec "$@"', "sh"
    if run(*mounted, "true", cwd=tmp_path, status=None).returncode != 0:
        pytest.skip(f"cannot mount {file_system}")
    run(*mounted, *collector.agent_argv("-e", "cpu-clock/call-graph=none/u", "--", "sh",
                                        late_agent.SCRIPT, programs, tmp_path / "mounted"),
        cwd=tmp_path)
    collector.settle()
    late_agent.check_names(collector.store.folded())


def test_a_program_that_is_overwritten_between_runs_gets_the_names_of_each_run(collector, programs,
                                                                               tmp_path):
    script = ("ln -s program before; ln -s program after; cp $0/first program; ./before 50; "
              "./before 100; cp -p $0/second program; ./after 100")
    collector.profile("-e", "cpu-clock/call-graph=none/u", "--", "sh", "-c", script, programs,
                      cwd=tmp_path)
    stacks = collector.store.folded()
    assert stacks["after;spin_of_second"] > 0
    assert stacks["before;spin_of_second"] == stacks["after;spin_of_first"] == 0
