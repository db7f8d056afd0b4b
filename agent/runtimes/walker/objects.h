/* The BPF programs, which the build compiles and puts into the agent. */
#pragma once
#include <bpf/libbpf.h>

#include "shared/base/error.h"
#include "shared/base/memory.h"

#define NEEDS_NEWER_KERNEL \
    "this kernel cannot run the agent's BPF program, which needs Linux 5.10 or later"

enum bpf_source {
    BPF_SOURCE_PEEK,
    BPF_SOURCE_WALKER,
};

struct bpf_object *bpf_object_create(enum bpf_source source, struct error *err);
/* Loads the programs into the kernel. On failure, the error says what a user can do. */
bool bpf_object_load_all(struct bpf_object *object, struct error *err);

static inline void bpf_object_destroy(struct bpf_object *object)
{
    bpf_object__close(object);
}
DEFINE_OWNED(bpf_object)
