/* The only code that decides which of a sample's values may leave the host. It has no state.
 *
 * A raw sample holds registers and a copy of the stack, and so may hold any data of the program. An
 * unwinder needs only the addresses of code and the addresses on the stack, so the scrubber keeps
 * those and drops the rest. The batch writer sees only scrubbed samples, and sends all of each. */
#pragma once
#include "agent/model/plan.h"
#include "agent/process/tracker.h"

/* A register or stack word whose value may be sent to the collector. */
struct scrubbed_word {
    uint64_t value;                /* A code address has no pointer-authentication bits. */
    const struct mapping *mapping; /* The mapping that holds a code address; otherwise NULL. */
    /* For a register, its DWARF number. For a stack word, its index from the first aligned word. */
    uint32_t position;
    enum wire_word_kind kind;
};

struct scrubbed_words {
    ARRAY(struct scrubbed_word) list; /* In order of position. */
};

/* One call from the processor's last branch record (LBR), or one end of a taken branch. */
struct scrubbed_branch {
    uint64_t from;
    uint32_t check; /* A hash of the target and the flags, if LBR stitching is on. */
    bool is_in_kernel;
};

/* An item of a runtime's stack. The other members are 0 if its kind has no use for them. */
struct scrubbed_item {
    uint64_t value; /* The key of a function, or a stack address. */
    uint64_t code_addr;
    uint32_t line;
    uint16_t kind;     /* An enum wire_item_kind. */
    uint16_t language; /* An enum language. */
};

/* The native frames after an item of WIRE_ITEM_LEAVE, which has their pc and sp. */
struct scrubbed_stretch {
    struct stretch_header {
        uint64_t fp; /* 0 unless it is a stack address. */
        uint64_t stack_bytes;
    } header;
    struct scrubbed_words stack;
};

enum address_space {
    SPACE_USER,
    SPACE_KERNEL,
    SPACE_FOREIGN, /* A hypervisor or a guest, whose mappings the agent does not know. */
};

/* All zeroes is a valid empty sample. Reusing one for many samples saves allocations. The sample
 * borrows the process's mappings and, for raw_stack, the record's bytes. */
struct scrubbed_sample {
    struct scrubbed_header {
        uint64_t time_ns, weight;
        uint64_t ip;
        enum address_space ip_space;
        unsigned parts;  /* Bits of enum wire_sample_flag, which say what else is present. */
        uint64_t pc, sp; /* The registers in user code. */
        uint64_t branch_hw_index; /* UINT64_MAX if unknown. */
        uint32_t stack_bytes;     /* The length of the stack copy, which starts at sp. */
        uint32_t word_bytes;
        uint32_t stretch_count;
    } header;
    ARRAY(uint64_t) kernel_chain, user_chain; /* Runtime addresses, leaf first. */
    struct scrubbed_words registers, stack;
    ARRAY(struct scrubbed_branch) branches;
    ARRAY(struct scrubbed_item) runtime_stack; /* Leaf first. */
    ARRAY(struct scrubbed_stretch) stretches;  /* Only the first stretch_count are in use. */
    struct cursor raw_stack; /* The unscrubbed stack copy, only with --stack-data raw. */
};

void scrubbed_sample_deinit(struct scrubbed_sample *sample);
/* Returns the stretch with this index, and makes room for it if necessary. */
struct scrubbed_stretch *scrubbed_sample_stretch(struct scrubbed_sample *sample, size_t index);

struct scrubber {
    const struct plan *plan;
    const struct arch *host_arch; /* NULL if farstack does not know the host's registers. */
};

/* Replaces the contents of out with the parts of a sample record that may leave the host. Clears
 * process->is_starting once a sample shows that the process's exec has finished. */
void scrub_sample(const struct scrubber *scrubber, const struct plan_event *event,
                  const struct record *record, struct process *process,
                  struct scrubbed_sample *out);

/* The rest of this header is the scrubber's fast filter, which is exposed only for its test. */

#define SCRUB_BLOCK_WORDS 64

struct scrub_range {
    uint64_t start, size;
};

/* The address ranges of a process's code and stack. A stack word outside all three ranges, as most
 * are, can be dropped without looking up its mapping. */
struct scrub_filter {
    uint64_t code_mask;
    struct scrub_range code[2]; /* Together they cover all mappings but skip the widest gap. */
    struct scrub_range stack;
};

/* Returns a mask with a bit for each word that lies in one of the filter's ranges. count is at most
 * SCRUB_BLOCK_WORDS. Uses vector instructions if the CPU has them. */
uint64_t scrub_filter_block(const struct scrub_filter *filter, const uint8_t *words, size_t count,
                            size_t word_bytes);
/* Returns the same mask as scrub_filter_block, without using vector instructions. */
uint64_t scrub_filter_block_plain(const struct scrub_filter *filter, const uint8_t *words,
                                  size_t count, size_t word_bytes);
