#!/bin/sh
# Runs in the guest. Its only link to the host is a serial port, so nc joins that to loopback.
ifconfig lo up
until port=$(ls /dev/vport* 2>/dev/null); do sleep 0.1; done
nc -l -p 7420 <>"$port" >&0 &

export LD_LIBRARY_PATH=/opt/work/lib PYTHONHOME=/opt/work
mkfifo /tmp/start
/opt/work/python3 -S /opt/work/walked.py told 1000 <>/tmp/start 2>python.log &
python=$!
until grep -q ready python.log; do
    kill -0 "$python"
    sleep 0.2
done

/opt/work/farstack-agent -F 99 -e cpu-clock/call-graph=dwarf/ -e task-clock/call-graph=fp/ \
    -e offcpu 2>agent.log &
agent=$!
trap 'cat agent.log' EXIT
until grep -q 'sampling;' agent.log; do
    kill -0 "$agent"
    sleep 0.2
done
/opt/work/chain-pac
/opt/work/leaf
/opt/work/signals
echo >/tmp/start
wait "$python"
kill "$agent"
wait "$agent"
