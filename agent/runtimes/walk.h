/* What a walk of an interpreter's frames works with. docs/runtimes.md explains the design.
 *
 * Each interpreter has a header `steps.h` with two functions, which are compiled twice: into the
 * BPF program that runs at a sample, and into the agent, for blocked threads and absent pages.
 *
 *   NAME_step(walk)           finds the next frame of the thread, from the leaf outwards.
 *   NAME_locate(walk, frame)  says where the name, file and line table of a frame's function lie.
 *
 * Because of the kernel's verifier, both must be WALK_INLINE, call no library, and have no long
 * loop. A step that searches returns WALK_AGAIN instead, and so every walk is bounded. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum {
    WALK_MAX_FRAMES = 1024, /* Boundaries count too. */
    WALK_MAX_UNITS = 4096,  /* The room for all that a walk finds, in the size of a frame. */
    WALK_MAX_STRETCH_BYTES = 32768,
    WALK_MAX_STEPS = 8192,
    WALK_LAYOUT_WORDS = 64,
    WALK_STATE_WORDS = 40,
    WALK_OBJECT_BYTES = 512,
    WALK_TEXTS = 5,
    WALK_NUMBERS = 4,
    WALK_MAX_TEXT_BYTES = 32767, /* For all texts of a function together. */
    WALK_TARGETS_IN_PROCESS = 3, /* A server may embed several interpreters. */
};

/* One interpreter in one process. */
struct walk_target {
    uint64_t id;        /* Differs for any two binaries, and for any two places of one. */
    uint64_t load_bias; /* Added to an ELF address of its binary, this gives the runtime address. */
    uint64_t language;  /* An enum language. */
    uint64_t layout[WALK_LAYOUT_WORDS]; /* The interpreter's own struct of addresses and offsets. */
};

enum walk_step {
    WALK_AGAIN,    /* The step has found nothing yet. */
    WALK_FRAME,    /* It has set the function, the owner and the position of walk->frame. */
    WALK_BOUNDARY, /* The frames since the last boundary run in one call of the interpreter's loop.
                    */
    WALK_ROOT,     /* The thread has no more frames, or none at all. */
    WALK_FAILED,   /* The memory is not what it should be. */

    /* A runtime that generates code has its frames on the native stack, and sets no boundaries. It
     * puts each run of its frames between these two steps. At WALK_ROOT it may set sp to the
     * stack's end. */
    WALK_ENTER, /* pc is that of the innermost generated frame, or 0, and sp is in that frame. */
    WALK_LEAVE, /* pc, sp and fp are those of the native frame that called the outermost one. */
    /* A place in generated code, which the runtime's name_site turns into frames in the agent. The
     * step sets the key, with walk_site_key, and whatever name_site needs. */
    WALK_SITE,
    WALK_NATIVE, /* A frame within a run whose code is in a file. pc is a return address. */
};

enum walk_frame_flag {
    WALK_IS_BOUNDARY = 1,
    WALK_IS_UNREAD = 2, /* The function could not be read, and `key` is the address that failed. */
    WALK_IS_ENTER = 4,
    WALK_IS_LEAVE = 8, /* `position` bytes of the stack from sp on follow, in whole units. */
    WALK_IS_SITE = 16,
    WALK_IS_NATIVE = 32,
};

struct walk_frame {
    union {
        /* A hash of the function's texts and numbers, with the top bit set, or 0. The driver sets
         * it. */
        uint64_t key;
        uint64_t fp;
    };
    union {
        /* A frame. These two words and the variant must be all that NAME_locate needs. */
        struct {
            uint64_t function_addr, owner_addr;
        };
        /* A boundary. Either may be 0, but without both its frames cannot be placed. */
        struct {
            uint64_t stack_addr; /* An address in the native frame that runs the frames. */
            uint64_t loop_addr;  /* The start of that frame's native function. */
        };
        struct {
            uint64_t sp, pc;
        };
    };
    uint32_t position; /* Where the frame is in its function, in the unit of the line table. */
    uint16_t variant;  /* For the interpreter's own use. */
    uint16_t flags;
};

static inline bool walk_same_function(const struct walk_frame *a, const struct walk_frame *b)
{
    return !((a->flags | b->flags) & ~WALK_IS_UNREAD) && a->function_addr == b->function_addr &&
           a->owner_addr == b->owner_addr && a->variant == b->variant;
}

/* Returns the distance to the next frame. */
static inline uint32_t walk_frame_units(const struct walk_frame *frame)
{
    return 1 + (frame->flags & WALK_IS_LEAVE ? (frame->position + sizeof *frame - 1) / sizeof *frame
                                             : 0);
}

/* What makes one function differ from another. Equal parts are taken for the same function, in any
 * process. So they must hold no address, and nothing that changes while the function runs. */
struct function_parts {
    uint64_t numbers[WALK_NUMBERS];
    /* The sizes of the texts in bytes. If they do not all fit, the later ones are cut. */
    uint32_t sizes[WALK_TEXTS];
    uint32_t language;
};

/* A thread's registers in user code, as the kernel saves them on x86-64. They are zeroes on other
 * architectures. For a blocked thread only pc and sp are known. */
struct walk_registers {
    uint64_t r15, r14, r13, r12, fp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi;
    uint64_t system_call, pc, cs, flags, sp, ss;
};

struct walk {
    struct walk_target target;
    uint64_t thread_pointer; /* FS on x86-64, or TPIDR_EL0; 0 if it is unknown. */
    struct walk_registers registers;
    uint32_t pid; /* It tells apart processes that were forked from one another. */
    /* What a step left here in the thread's last walk, or 0. It may be stale or another thread's.
     */
    uint64_t remembered;
    uint64_t state[WALK_STATE_WORDS]; /* The interpreter's own struct. It starts as zeroes. */
    struct walk_frame frame;          /* Zeroed before each step. */
    struct function_parts parts;      /* Zeroed before NAME_locate, which fills both of these. */
    uint64_t text_addrs[WALK_TEXTS];
    uint8_t object[WALK_OBJECT_BYTES + sizeof(uint64_t)]; /* See walk_read_object. */

    /* A failed read yields zeroes, and the walker then discards the result of the step or of
     * NAME_locate. To try a read that may well fail, clear has_failed afterwards. */
    bool has_failed;
    uint64_t failed_addr;
};
