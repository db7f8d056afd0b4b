#!/bin/sh
# Runs in the guests of tests/slow/platforms, with the kernel's settings as Debian has them.

# wait_for_log PID FILE TEXT
wait_for_log() {
    until grep -q "$3" "$2"; do
        kill -0 "$1"
        sleep 0.2
    done
}

uname -r >release
cat /proc/sys/kernel/perf_event_paranoid >paranoid
farstack-collector --data data --listen 127.0.0.1:7420 --http 127.0.0.1:0 2>collector.log &
collector=$!
wait_for_log "$collector" collector.log listening
export FARSTACK_FREQUENCY=199
farstack-agent -e cpu-clock -e offcpu --check >check.log
# The agent searches the kernel's structs for its own ids, and what lies beside them varies.
for _ in $(seq 5); do
    farstack-agent --check -- true >>check.log
done

# When prctl fails with EINVAL, the kernel seems to predate CAP_PERFMON.
as_user="/work/setpriv --reuid=65534 --regid=65534 --clear-groups"
$as_user farstack-agent --check >user.log || true
$as_user /work/denying 22 prctl farstack-agent --check >old-user.log || true

# The emulated CPU is too slow to take the off-CPU stacks of the whole host as well.
farstack-agent --host whole -e cpu-clock 2>whole.log &
agent=$!
wait_for_log "$agent" whole.log 'sampling;'
/work/spin 1000
dd if=/dev/zero of=/dev/null bs=1M count=1000
kill "$agent"
wait "$agent"
farstack status --data data --wait >status.log 2>&1

farstack-agent --host waits -e cpu-clock -e offcpu -- /work/waits 3 >waits.times 2>waits.log
# Naming Python's native frames would take most of the time.
farstack-agent --host python --no-upload --call-graph fp -e cpu-clock -e offcpu -- \
    python3 -S /work/walked.py family 300 2>python.log

farstack status --data data --wait >status.log 2>&1
kill "$collector"
wait "$collector"
