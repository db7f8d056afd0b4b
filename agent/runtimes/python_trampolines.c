/* On x86-64, Python 3.12 and 3.13 run each Python function through its own copy of this code, from
 * Python/asm_trampoline.S. Some builds put an endbr64 before it.
 *
 *     sub $8, %rsp; call *%rcx; add $8, %rsp; ret
 *
 * The trampolines of other architectures and of later versions set the frame pointer. */
#include "agent/runtimes/python_trampolines.h"

#include <elf.h>
#include <fcntl.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

static const uint8_t instructions[] = {0x48, 0x83, 0xec, 0x08, 0xff, 0xd1,
                                       0x48, 0x83, 0xc4, 0x08, 0xc3};
enum {
    BYTES_AFTER_CALL = 5,
    ENDBR_BYTES = 4,
};

static const char eh_frame[] =
    /* The CIE has 20 more bytes, id 0, version 1, no augmentation, alignment factors 1 and -8, and
     * the return address in column 16. */
    "\x14\0\0\0\0\0\0\0\x01\0\x01\x78\x10"
    /* The CFA is rsp + 16, and the return address is at CFA - 8. Padding follows. */
    "\x0c\x07\x10\x90\x01\0\0\0\0\0\0"
    /* The FDE has 20 more bytes, and its CIE is 28 bytes back. */
    "\x14\0\0\0\x1c\0\0\0"
    /* It covers 2^60 bytes from the address 0x1000. */
    "\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\x10";

bool python_trampoline_is_named(const struct jit_code *code, uint64_t runtime_addr)
{
    uint64_t size = code->end - code->start;
    return code->end - runtime_addr == BYTES_AFTER_CALL &&
           (size == sizeof instructions || size == sizeof instructions + ENDBR_BYTES) &&
           text_starts_with(code->name, "py::");
}

bool python_trampoline_is_in_memory(uint32_t pid, uint64_t runtime_addr)
{
    uint8_t found[sizeof instructions];
    AUTO_FREE char *path = string_format("/proc/%u/mem", pid);
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd >= 0 &&
           file_read_at(fd, found, sizeof found, runtime_addr + BYTES_AFTER_CALL - sizeof found) &&
           memcmp(found, instructions, sizeof found) == 0;
}

void python_trampoline_set_table(struct jit_code *code)
{
    code->elf_machine = EM_X86_64;
    code->eh_frame = cursor_over(eh_frame, sizeof eh_frame - 1);
    code->hash = ~code->hash;
}
