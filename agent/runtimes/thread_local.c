#include "agent/runtimes/thread_local.h"

#include "agent/runtimes/image.h"
#include "shared/base/cursor.h"

enum {
    MAX_CODE_BYTES = 64,
    JUMP_OPCODE = 0xe9,
    JUMP_BYTES = 5,
};

/* Code with a 32-bit operand in its middle. */
struct access_form {
    struct cursor before, after;
    enum thread_local_model model;
};

#define CODE(bytes)                                        \
    {                                                      \
        (const uint8_t *)(bytes), sizeof(bytes) - 1, false \
    }

static const struct access_form access_forms[] = {
    /* data16 lea x(%rip),%rdi; and a call of __tls_get_addr */
    {CODE("\x66\x48\x8d\x3d"), CODE("\x66"), THREAD_LOCAL_MODULE},
    /* lea x(%rip),%rax; call *(%rax) */
    {CODE("\x48\x8d\x05"), CODE("\xff\x10"), THREAD_LOCAL_DESCRIPTOR},
    /* mov x(%rip),%rax; mov %fs:(%rax),%rax */
    {CODE("\x48\x8b\x05"), CODE("\x64\x48\x8b\x00"), THREAD_LOCAL_OFFSET},
    /* mov %fs:x,%rax */
    {CODE("\x64\x48\x8b\x04\x25"), CODE(""), THREAD_LOCAL_FIXED},
    /* In a program, the linker turns the first three forms into these. */
    {CODE("\x64\x48\x8b\x04\x25\0\0\0\0\x48\x8d\x80"), CODE(""), THREAD_LOCAL_FIXED},
    {CODE("\x48\xc7\xc0"), CODE("\x66\x90"), THREAD_LOCAL_FIXED},
    {CODE("\x48\xc7\xc0"), CODE("\x64\x48\x8b\x00"), THREAD_LOCAL_FIXED},
    /* If the program exports the variable, it may turn the first two into these. */
    {CODE("\x64\x48\x8b\x04\x25\0\0\0\0\x48\x03\x05"), CODE(""), THREAD_LOCAL_OFFSET},
    {CODE("\x48\x8b\x05"), CODE("\x66\x90"), THREAD_LOCAL_OFFSET},
};

static bool skip_code(struct cursor *code, struct cursor wanted)
{
    struct cursor found = cursor_split(code, wanted.left);
    return !code->failed && memcmp(found.at, wanted.at, wanted.left) == 0;
}

static bool match_access(struct cursor code, uint64_t elf_addr, const struct access_form *form,
                         struct thread_local_variable *out)
{
    if (!skip_code(&code, form->before))
        return false;
    int64_t operand = (int32_t)cursor_u32(&code);
    /* What lies above the thread pointer is the C library's, such as the stack's canary. */
    if (!skip_code(&code, form->after) || (form->model == THREAD_LOCAL_FIXED && operand >= 0))
        return false;
    out->model = form->model;
    out->place = (uint64_t)operand;
    if (form->model != THREAD_LOCAL_FIXED)
        out->place += elf_addr + form->before.left + sizeof(int32_t);
    return true;
}

/* Alpine names the library libc.musl-x86_64.so.1, and musl itself libc.so. */
static bool needs_musl(const struct image *image)
{
    uint64_t names_addr = image_dynamic_value(image, DT_STRTAB);
    ARRAY_EACH (entry, image->dynamic) {
        char name[8];
        if (entry->d_tag == DT_NEEDED &&
            image_read(image, names_addr + entry->d_un.d_val, name, sizeof name) &&
            (memcmp(name, "libc.mus", sizeof name) == 0 ||
             memcmp(name, "libc.so", sizeof name) == 0))
            return true;
    }
    return false;
}

bool thread_local_find(const struct image *image, const char *function,
                       struct thread_local_variable *out)
{
    Elf64_Sym symbol;
    uint8_t code[MAX_CODE_BYTES];
    if (image->headers.file.e_machine != EM_X86_64 || !image_symbol(image, function, &symbol))
        return false;
    size_t size = MIN(symbol.st_size, sizeof code);
    if (!image_read(image, symbol.st_value, code, size))
        return false;
    /* The function may only pass on to a hidden one. */
    if (size >= JUMP_BYTES && code[0] == JUMP_OPCODE) {
        struct cursor distance = cursor_over(code + 1, size - 1);
        symbol.st_value += JUMP_BYTES + (uint64_t)(int32_t)cursor_u32(&distance);
        size = sizeof code;
        if (!image_read(image, symbol.st_value, code, size))
            return false;
    }
    out->is_musl = needs_musl(image);
    for (size_t at = 0; at < size; at++)
        for (size_t i = 0; i < sizeof access_forms / sizeof *access_forms; i++)
            if (match_access(cursor_over(code + at, size - at), symbol.st_value + at,
                             &access_forms[i], out))
                return true;
    return false;
}
