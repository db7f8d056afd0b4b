#!/bin/sh
# Runs in the guest of tests/slow/kernel. Each experiment is stored under a host name of its own.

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

farstack-collector --data data --listen 127.0.0.1:7420 --http 127.0.0.1:0 2>collector.log &
collector=$!
wait_for_log "$collector" collector.log listening

# File systems. The disk holds each in turn.
late_agent() {
    mkdir "$2"
    profile "$1" -F 199 -e cpu-clock:u --call-graph none -- sh /work/late_agent.sh /work "$2"
}
mkdir /disk /overlay /lower
mkfs.btrfs -q /dev/vdb
mount -t btrfs /dev/vdb /disk
btrfs subvolume create /disk/volume
late_agent btrfs /disk/volume/files
umount /disk
mke2fs -qF -I 128 /dev/vdb # Inodes of this size have times in whole seconds.
mount -t ext4 /dev/vdb /disk
late_agent coarse-ext4 /disk/files
umount /disk
mke2fs -qF -I 256 /dev/vdb
mount -t ext4 /dev/vdb /disk
late_agent ext4 /disk/files
mkdir /disk/upper /disk/work
mount -t tmpfs none /lower
mount -t overlay -o lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work,xino=on none /overlay
late_agent overlay /overlay/files

# Other users of perf events. perf only notices the wrong flag if the file's major device number is
# too large for the size of a build-id, as the disk's is.
cp /work/first /disk/first
mkfifo /tmp/start
perf_record() {
    perf record -q --no-bpf-event -N -F 199 -e cpu-clock:u "$@" /disk/first 200
}
for release in release-1-agent farstack-agent; do
    $release --host "$release" --call-graph none --no-upload 2>"$release.log" &
    agent=$!
    wait_for_log "$agent" "$release.log" 'sampling;'
    perf_record -o /tmp/checked.data 2>"perf-beside-$release.log" && status=0 || status=$?
    echo "$status" >"perf-beside-$release.status"
    perf_record -B -o "beside-$release.data"
    # The program is killed as soon as it has loaded its BPF program.
    perf record -q --no-bpf-event -B -N -e cpu-clock:u -o "bpf-beside-$release.data" \
        sh -c '/work/bpf <>/tmp/start 2>/tmp/loaded & until [ -s /tmp/loaded ]; do :; done; kill $!'
    rm /tmp/loaded
    kill "$agent"
    wait "$agent"
done
profile flagged-import --import beside-release-1-agent.data
perf_record --buildid-mmap -o /tmp/build-ids.data
cp /disk/first /disk/copy
mv /disk/copy /disk/first
profile build-id-import --import /tmp/build-ids.data
perf record -q --no-bpf-event -N -a --buildid-mmap -e dummy -o /tmp/other.data \
    farstack-agent --host beside-perf -F 199 -e cpu-clock:u -- /disk/first 200

# Some kernels give all samples of one page fault the time of the event that comes first.
profile other-clock -e page-faults/period=1,call-graph=none/u -- \
    perf record -q --no-bpf-event -B -N -k realtime -e page-faults:u -c 1 -o faults.data /disk/first 0

# Code on huge pages, moved while the agent runs and before it starts.
echo 4 >/proc/sys/vm/nr_hugepages
profile huge-program -F 199 -e cpu-clock:u -- /work/moved /work/moved.so program part hugetlb fork
/work/moved /work/moved.so library part hugetlb wait <>/tmp/start 2>moved.log &
program=$!
wait_for_log "$program" moved.log moved
profile huge-library -F 199 -e cpu-clock:u -p "$program" &
agent=$!
wait_for_log "$agent" huge-library.log sampling
echo >/tmp/start
wait "$agent"

# Throttling, at 2,000 samples a second where 500 are allowed. The kernel refuses a frequency above
# its limit, so the command lowers the limit, as the kernel itself may do at any time.
limit=/proc/sys/kernel/perf_event_max_sample_rate
throttle() {
    echo 100000 >$limit
    host=$1 bursts=$2
    shift 2
    profile "$host" --no-upload --call-graph none "$@" -- \
        sh -c "echo 500 >$limit; exec /work/bursts 2000 $bursts"
}
throttle throttled-frequency '10000 0' -F 2000 -e cpu-clock
throttle throttled-period '10000 0' -e task-clock/period=500000/
throttle throttled-sleeper '10000 10000' -F 2000 -e cpu-clock
throttle throttled-napper '2000 2000' -F 2000 -e cpu-clock
farstack-agent --host throttled-host --no-upload --call-graph none -e cpu-clock/period=500000/ \
    2>throttled-host.log &
agent=$!
wait_for_log "$agent" throttled-host.log 'sampling;'
/work/bursts 2000 10000 10000
kill "$agent"
wait "$agent"
perf record -q --no-bpf-event -B -N -e cpu-clock -c 500000 -o throttled.data \
    /work/bursts 2000 10000 10000
profile throttled-import --no-upload --import throttled.data

farstack status --data data --wait >status.log
kill "$collector"
wait "$collector"
