#!/bin/sh
# build.sh DIR: rebuilds the recorded programs there. Needs gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -eu
out=$(realpath "${1:?usage: build.sh DIR}")
cd "$(dirname "$0")"

build() {
    aarch64-linux-gnu-gcc -Wall -Wextra -g -static -Wl,--build-id \
        -Wl,--eh-frame-hdr -ffile-prefix-map="$PWD"=. \
        -ffile-prefix-map=/usr=sysroot "$@"
}

build -O0 -fno-omit-frame-pointer -fno-inline -o "$out/leaf" leaf.c
build -O2 -fomit-frame-pointer -o "$out/chain" chain.c
build -O2 -fomit-frame-pointer -mbranch-protection=pac-ret -o "$out/chain-pac" chain.c
