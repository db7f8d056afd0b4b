#!/bin/sh
# Runs in the guest. Its only link to the host is a serial port, so nc joins that to loopback.
ifconfig lo up
until port=$(ls /dev/vport* 2>/dev/null); do sleep 0.1; done
nc -l -p 7420 <>"$port" >&0 &

LD_LIBRARY_PATH=/opt/work/lib /opt/work/farstack-agent -F 99 \
    -e cpu-clock/call-graph=dwarf/ -e task-clock/call-graph=fp/ 2>agent.log &
agent=$!
trap 'cat agent.log' EXIT
until grep -q 'sampling;' agent.log; do
    kill -0 "$agent"
    sleep 0.2
done
/opt/work/chain-pac
/opt/work/leaf
/opt/work/signals
kill "$agent"
wait "$agent"
