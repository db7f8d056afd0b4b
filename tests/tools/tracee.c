#include "tests/tools/tracee.h"

#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

enum {
    CODE_SEGMENT_32_BIT = 0x23,
    RESUME_FLAG = 1 << 16,
    DEBUG_CONTROL_REGISTER = 7,
    SHORTEST_CALL_BYTES = 2,
    LONGEST_CALL_BYTES = 8,
};

bool tracee_read_registers(struct tracee *tracee)
{
    return ptrace(PTRACE_GETREGS, tracee->tid, NULL, &tracee->registers) == 0;
}

size_t tracee_word_bytes(const struct tracee *tracee)
{
    return tracee->registers.cs == CODE_SEGMENT_32_BIT ? 4 : 8;
}

size_t tracee_read(const struct tracee *tracee, uint64_t runtime_addr, void *out, size_t size)
{
    struct cursor copied = cursor_from(tracee->stack_copy, runtime_addr - tracee->registers.rsp);
    if (copied.left >= size) {
        cursor_read(&copied, out, size);
        return size;
    }
    struct iovec local = {out, size}, remote = {(void *)runtime_addr, size};
    ssize_t count = process_vm_readv(tracee->tid, &local, 1, &remote, 1, 0);
    return count > 0 ? (size_t)count : 0;
}

uint64_t tracee_read_word(const struct tracee *tracee, uint64_t runtime_addr)
{
    uint64_t word = 0;
    tracee_read(tracee, runtime_addr, &word, tracee_word_bytes(tracee));
    return word;
}

static bool decode(const struct tracee *tracee, const uint8_t *bytes, size_t size,
                   ZydisDecodedInstruction *instruction)
{
    ZydisDecoder decoder;
    if (tracee_word_bytes(tracee) == 4)
        ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LEGACY_32, ZYDIS_STACK_WIDTH_32);
    else
        ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    return ZYAN_SUCCESS(ZydisDecoderDecodeInstruction(&decoder, NULL, bytes, size, instruction));
}

bool tracee_decode(const struct tracee *tracee, uint64_t runtime_addr,
                   ZydisDecodedInstruction *instruction)
{
    uint8_t bytes[ZYDIS_MAX_INSTRUCTION_LENGTH];
    return decode(tracee, bytes, tracee_read(tracee, runtime_addr, bytes, sizeof bytes),
                  instruction);
}

bool tracee_is_after_call(const struct tracee *tracee, uint64_t runtime_addr)
{
    uint8_t bytes[LONGEST_CALL_BYTES];
    if (tracee_read(tracee, runtime_addr - sizeof bytes, bytes, sizeof bytes) != sizeof bytes)
        return false;
    for (size_t size = SHORTEST_CALL_BYTES; size <= sizeof bytes; size++) {
        ZydisDecodedInstruction instruction;
        if (decode(tracee, bytes + sizeof bytes - size, size, &instruction) &&
            instruction.mnemonic == ZYDIS_MNEMONIC_CALL && instruction.length == size)
            return true;
    }
    return false;
}

static void set_debug_register(const struct tracee *tracee, size_t number, uint64_t value)
{
    ptrace(PTRACE_POKEUSER, tracee->tid, offsetof(struct user, u_debugreg) + number * sizeof value,
           value);
}

void tracee_set_breakpoints(struct tracee *tracee, const uint64_t *runtime_addrs, size_t count)
{
    uint64_t enabled = 0;
    for (size_t i = 0; i < count; i++) {
        set_debug_register(tracee, i, runtime_addrs[i]);
        enabled |= UINT64_C(1) << 2 * i;
    }
    if (count != tracee->breakpoint_count)
        set_debug_register(tracee, DEBUG_CONTROL_REGISTER, enabled);
    tracee->breakpoint_count = count;
}

void tracee_clear_resume_flag(struct tracee *tracee)
{
    tracee->registers.eflags &= ~(uint64_t)RESUME_FLAG;
    ptrace(PTRACE_POKEUSER, tracee->tid, offsetof(struct user, regs.eflags),
           tracee->registers.eflags);
}

void tracee_resume(const struct tracee *tracee, bool is_single_step, int signal_number)
{
    ptrace(is_single_step ? PTRACE_SINGLESTEP : PTRACE_CONT, tracee->tid, NULL,
           (long)signal_number);
}
