#!/bin/sh
# late_agent.sh PROGRAMS DIR: the command of an agent, which it stops while it runs programs in DIR
# and then changes their files. PROGRAMS has three builds of spin.c: first, second and marker. Only
# copies of first use CPU time, each under the name of what happens to its file.
set -eu
programs=$1
cd "$2"

if [ $# -eq 3 ]; then
    # This part runs in a mount namespace, where DIR/inside leads to DIR/outside.
    mount --bind outside inside
    inside/contained 100
    kill -CONT "$3"
    # The agent reads records in order, so it has caught up when it has opened the marker.
    "$programs/marker" 0
    until find "/proc/$3/fd" -type l -exec readlink {} \; 2>/dev/null | grep -q marker; do :; done
    exit
fi

mkdir inside outside
for name in untouched overwritten recreated replaced deleted outside/contained; do
    cp "$programs/first" "$name"
done
cp "$programs/second" inside/contained
kill -STOP "$PPID"
trap 'kill -CONT "$PPID"' EXIT

./untouched 100
./overwritten 100
cp -p "$programs/second" overwritten
./recreated 100
rm recreated
cp -p "$programs/second" recreated
./replaced 100
cp -p "$programs/second" new
mv new replaced
./deleted 600000 &
running=$!
trap 'kill -KILL "$running"; kill -CONT "$PPID"' EXIT
until [ "$(cat "/proc/$running/comm")" = deleted ] &&
    [ "$(cut -d ' ' -f 14 "/proc/$running/stat")" -ge 10 ]; do :; done
kill -STOP "$running"
rm deleted
cp "$programs/second" deleted
unshare -m sh "$0" "$programs" "$2" "$PPID"
