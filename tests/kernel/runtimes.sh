#!/bin/sh
# Runs in the guests of tests/slow/kernel that test the BPF program.

# Native frames do not depend on the BPF program, and naming them would take most of the time.
export FARSTACK_NO_UPLOAD=true FARSTACK_CALL_GRAPH=fp FARSTACK_FREQUENCY=199

# wait_for_log PID FILE TEXT
wait_for_log() {
    until grep -q "$3" "$2"; do
        kill -0 "$1"
        sleep 0.2
    done
}

# profile HOST ARGUMENT...
profile() {
    farstack-agent --host "$@" 2>"$1.log"
}

# as_service LOCKED_BYTES COMMAND...
as_service() {
    limit=$1
    shift
    exec /work/prlimit --memlock="$limit" /work/setpriv --reuid=65534 --regid=65534 --clear-groups \
        --no-new-privs --inh-caps="$capabilities" --ambient-caps="$capabilities" \
        --bounding-set="$capabilities" "$@"
}
capabilities=$(cat /work/capabilities)

mount -t tracefs tracefs /sys/kernel/tracing
echo 2 >/proc/sys/kernel/perf_event_paranoid
farstack-collector --data data --listen 127.0.0.1:7420 --http 127.0.0.1:0 2>collector.log &
collector=$!
wait_for_log "$collector" collector.log listening

# The service profiles the whole guest, in which root's Python is already waiting.
mkfifo /tmp/start
python3 -S /work/walked.py told 300 <>/tmp/start 2>python.log &
python=$!
wait_for_log "$python" python.log ready
(as_service 65536 farstack-agent --check) >limited.check
as_service unlimited farstack-agent --host service -e cpu-clock -e offcpu 2>service.log &
agent=$!
wait_for_log "$agent" service.log 'sampling;'
sleep 1
echo >/tmp/start
wait "$python"
kill "$agent"
wait "$agent"

# The agent is in a PID namespace, and Python is in another one within that.
unshare -pf --mount-proc farstack-agent --host nested -e cpu-clock:u -- \
    unshare -pf python3 -S /work/walked.py family 300 2>nested.log

mkswap /dev/vdb
swapon /dev/vdb
profile several -e cpu-clock:u -- sh -ec 'python3 -S /work/walked.py swapped 500
    ruby --disable-gems /work/secret.rb word
    php -n /work/secret.php word'
profile node -e cpu-clock:u -- node -e '
    function spin() { while (process.cpuUsage(start).user < 1e6) for (let i = 0; i < 1e5; i++); }
    function outer() { spin(); }
    const start = process.cpuUsage();
    outer();'
grep pswpout /proc/vmstat >swapped.pages

# shellcheck disable=SC3045 # busybox has it. Linux 5.10 counts the table as locked memory.
ulimit -l unlimited
for runtimes in auto none; do
    profile "table-$runtimes" --runtimes $runtimes -- /work/bpf_table
done

farstack status --data data --wait >status.log
mount -t securityfs none /sys/kernel/security
echo confidentiality >/sys/kernel/security/lockdown
farstack-agent -e cpu-clock:u --check -- true >lockdown.check
kill "$collector"
wait "$collector"
