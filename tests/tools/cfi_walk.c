/* libdwfl walks one stretch of frames at a time. A stretch ends at the root, at a frame without
 * CFI, or where the CFI does not describe the way to the caller: at a signal frame, and where Go
 * switches stacks. In those last cases, the next stretch starts from the registers that were saved
 * there. */
#include "tests/tools/cfi_walk.h"

#include <fcntl.h>
#include <inttypes.h>
#include <ucontext.h>

#include "shared/base/files.h"

enum {
    REGISTER_COUNT = 17,
    MAX_FRAMES = 1 << 16,
    START_CONTEXT_BYTES = 25,
    STAT_FIELD_OF_INITIAL_SP = 28,
};

struct walk {
    struct walked_stack *stack;
    Dwarf_Word registers[REGISTER_COUNT]; /* Where the stretch starts, by DWARF number. */
    bool is_stretch_start, has_next_stretch;
    struct go_walk go;
    enum walk_ending ending;
};

static bool is_32_bit(const struct cfi_walker *walker)
{
    return tracee_word_bytes(walker->tracee) == 4;
}

static unsigned sp_number(const struct cfi_walker *walker)
{
    return is_32_bit(walker) ? 4 : 7;
}

static unsigned pc_number(const struct cfi_walker *walker)
{
    return is_32_bit(walker) ? 8 : 16;
}

static pid_t next_thread(Dwfl *dwfl, void *walker, void **thread)
{
    (void)dwfl;
    if (*thread)
        return 0;
    *thread = walker;
    return 1;
}

static bool read_memory(Dwfl *dwfl, Dwarf_Addr runtime_addr, Dwarf_Word *word, void *context)
{
    (void)dwfl;
    const struct cfi_walker *walker = context;
    *word = 0;
    return tracee_read(walker->tracee, runtime_addr, word, tracee_word_bytes(walker->tracee)) > 0;
}

static bool set_registers(Dwfl_Thread *thread, void *context)
{
    const struct cfi_walker *walker = context;
    return dwfl_thread_state_registers(thread, 0, pc_number(walker) + 1, walker->walk->registers);
}

static int find_no_debuginfo(Dwfl_Module *module, void **data, const char *name, Dwarf_Addr base,
                             const char *file, const char *link, GElf_Word crc, char **found)
{
    (void)module, (void)data, (void)name, (void)base, (void)file, (void)link, (void)crc;
    (void)found;
    return -1;
}

static void report_mapping(const struct cfi_walker *walker, const struct code_mapping *mapping)
{
    if (strcmp(mapping->path, "[vdso]") == 0) {
        /* dwfl_linux_proc_find_elf reads a module with such a name from the process's memory. */
        AUTO_FREE char *name = string_format("[vdso: %d]", walker->tracee->tid);
        dwfl_report_module(walker->dwfl, name, mapping->start, mapping->end);
        return;
    }
    AUTO_CLOSE fd = open(mapping->path, O_RDONLY | O_CLOEXEC);
    Elf *elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
    GElf_Phdr segment;
    for (int i = 0; elf && gelf_getphdr(elf, i, &segment); i++) {
        if (segment.p_type == PT_LOAD && segment.p_flags & PF_X &&
            mapping->file_offset < segment.p_offset + segment.p_filesz) {
            uint64_t elf_addr = segment.p_vaddr - segment.p_offset + mapping->file_offset;
            dwfl_report_elf(walker->dwfl, mapping->path, mapping->path, -1,
                            mapping->start - elf_addr, true);
            break;
        }
    }
    elf_end(elf);
}

static uint64_t read_initial_sp(pid_t tid)
{
    AUTO_FREE char *stat = file_read_line("/proc/%d/stat", tid);
    const char *space = stat ? strrchr(stat, ')') : NULL;
    for (int field = 2; space && field < STAT_FIELD_OF_INITIAL_SP; field++)
        space = strchr(space + 1, ' ');
    return space ? strtoull(space, NULL, 10) : 0;
}

static char *read_executable_maps(pid_t tid)
{
    AUTO_FREE char *path = string_format("/proc/%d/maps", tid);
    SCOPED_BUFFER all = {0};
    SCOPED_BUFFER executable = {0};
    file_read(path, 64 * MIB, &all, &(struct error){0});
    for (char *rest = buffer_string(&all); rest;) {
        const char *line = strsep(&rest, "\n"), *permissions = strchr(line, ' ');
        if (permissions && permissions[3] == 'x')
            buffer_printf(&executable, "%s\n", line);
    }
    return buffer_take_string(&executable);
}

/* A line reads "START-END PERMISSIONS OFFSET DEVICE INODE PATH". */
static struct code_mapping parse_mapping(char *line)
{
    struct code_mapping mapping;
    mapping.start = strtoull(strsep(&line, "-"), NULL, 16);
    mapping.end = strtoull(strsep(&line, " "), NULL, 16);
    strsep(&line, " ");
    mapping.file_offset = strtoull(strsep(&line, " "), NULL, 16);
    const char *path = strpbrk(line, "/[");
    mapping.path = string_copy(path ? path : "[anon]");
    return mapping;
}

void cfi_walker_deinit(struct cfi_walker *walker)
{
    ARRAY_EACH (mapping, walker->mappings)
        free(mapping->path);
    ARRAY_FREE(walker->mappings);
    go_runtime_deinit(&walker->go);
    dwfl_end(TAKE(walker->dwfl));
    free(TAKE(walker->maps));
}

void cfi_walker_refresh(struct cfi_walker *walker)
{
    static const Dwfl_Callbacks callbacks = {.find_elf = dwfl_linux_proc_find_elf,
                                             .find_debuginfo = find_no_debuginfo};
    static const Dwfl_Thread_Callbacks thread_callbacks = {.next_thread = next_thread,
                                                           .memory_read = read_memory,
                                                           .set_initial_registers = set_registers};
    AUTO_FREE char *maps = read_executable_maps(walker->tracee->tid);
    if (walker->maps && strcmp(maps, walker->maps) == 0)
        return;
    cfi_walker_deinit(walker);
    walker->maps = string_copy(maps);
    walker->dwfl = dwfl_begin(&callbacks);
    for (char *rest = maps; *rest;)
        ARRAY_PUSH(walker->mappings, parse_mapping(strsep(&rest, "\n")));
    ARRAY_EACH (mapping, walker->mappings)
        report_mapping(walker, mapping);
    dwfl_report_end(walker->dwfl, NULL, NULL);
    dwfl_attach_state(walker->dwfl, NULL, 1, &thread_callbacks, walker);
    walker->initial_sp = read_initial_sp(walker->tracee->tid);
    go_runtime_find(&walker->go, walker->dwfl);
}

const struct code_mapping *cfi_walker_find(const struct cfi_walker *walker, uint64_t runtime_addr)
{
    ARRAY_EACH (mapping, walker->mappings)
        if (mapping->start <= runtime_addr && runtime_addr < mapping->end)
            return mapping;
    return NULL;
}

/* Returns the row of CFI for an address, or NULL. The caller frees it. */
static Dwarf_Frame *find_cfi(Dwfl *dwfl, uint64_t runtime_addr)
{
    Dwfl_Module *module = dwfl_addrmodule(dwfl, runtime_addr);
    Dwarf_Addr bias = 0;
    Dwarf_Frame *row = NULL;
    Dwarf_CFI *cfi = dwfl_module_eh_cfi(module, &bias);
    if (cfi && dwarf_cfi_addrframe(cfi, runtime_addr - bias, &row) == 0)
        return row;
    cfi = dwfl_module_dwarf_cfi(module, &bias);
    return cfi && dwarf_cfi_addrframe(cfi, runtime_addr - bias, &row) == 0 ? row : NULL;
}

static bool is_outermost(Dwarf_Frame *row)
{
    Dwarf_Op room[3], *operations;
    size_t count;
    int return_column = dwarf_frame_info(row, NULL, NULL, NULL);
    return dwarf_frame_register(row, return_column, room, &operations, &count) == 0 && count == 0 &&
           operations == room;
}

static bool is_signal_frame(Dwarf_Frame *row)
{
    bool is_signal = false;
    return row && dwarf_frame_info(row, NULL, NULL, &is_signal) >= 0 && is_signal;
}

/* Returns whether the address is in "mov $15, %rax; syscall", to which a signal handler returns.
 * Only glibc has CFI for that code. */
static bool is_in_sigreturn(const struct cfi_walker *walker, uint64_t pc, bool is_exact)
{
    static const uint8_t code[] = {0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05};
    uint8_t found[2 * sizeof code] = {0};
    tracee_read(walker->tracee, pc - sizeof code, found, sizeof found);
    if (is_exact)
        return memmem(found, sizeof found, code, sizeof code) != NULL;
    return memcmp(found + sizeof code, code, sizeof code) == 0;
}

/* Returns whether the address is in glibc's __start_context, to which the function of makecontext
 * returns. Its CFI describes a caller that does not exist. */
static bool is_in_start_context(const struct cfi_walker *walker, uint64_t pc)
{
    static const uint8_t start[] = {0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24, 0x48, 0x85, 0xff};
    uint8_t found[START_CONTEXT_BYTES + sizeof start] = {0};
    tracee_read(walker->tracee, pc - START_CONTEXT_BYTES, found, sizeof found);
    return memmem(found, sizeof found, start, sizeof start) != NULL;
}

static void start_stretch_at(struct cfi_walker *walker, uint64_t pc, uint64_t sp)
{
    struct walk *walk = walker->walk;
    walk->registers[pc_number(walker)] = pc;
    walk->registers[sp_number(walker)] = sp;
    walk->has_next_stretch = true;
}

static void start_stretch_at_signal_context(struct cfi_walker *walker, uint64_t context_addr)
{
    static const int places[REGISTER_COUNT] = {REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI,
                                               REG_RBP, REG_RSP, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                               REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP};
    gregset_t saved = {0};
    tracee_read(walker->tracee, context_addr + offsetof(ucontext_t, uc_mcontext.gregs), saved,
                sizeof saved);
    for (size_t i = 0; i < REGISTER_COUNT; i++)
        walker->walk->registers[i] = (Dwarf_Word)saved[places[i]];
    ARRAY_PUSH(walker->walk->stack->frames,
               (struct walked_frame){(uint64_t)saved[REG_RIP], (uint64_t)saved[REG_RSP]});
    walker->walk->has_next_stretch = true;
}

static void note_root(struct walk *walk)
{
    if (!walk->stack->root_depth)
        walk->stack->root_depth = walk->stack->frames.count;
    walk->ending = WALK_FINISHED;
}

/* Returns whether libdwfl may unwind the frame, as far as Go's runtime is concerned. */
static bool follow_go(struct cfi_walker *walker, const struct go_step *step)
{
    struct walk *walk = walker->walk;
    if (step->is_root)
        note_root(walk);
    if (step->way == GO_WAY_NONE)
        walk->ending = WALK_FINISHED;
    if (step->way == GO_WAY_SAVED_CALLER)
        ARRAY_PUSH(walk->stack->frames, (struct walked_frame){step->pc, step->sp});
    if (step->way == GO_WAY_SAVED_CALLER || step->way == GO_WAY_SAVED_SELF)
        start_stretch_at(walker, step->pc, step->sp);
    return step->way == GO_WAY_CFI;
}

static int visit_frame(Dwfl_Frame *frame, void *context)
{
    struct cfi_walker *walker = context;
    struct walk *walk = walker->walk;
    struct walked_stack *stack = walk->stack;
    Dwarf_Addr pc, sp;
    bool is_exact, is_stretch_start = walk->is_stretch_start;
    walk->is_stretch_start = false;
    if (!dwfl_frame_pc(frame, &pc, &is_exact) || dwfl_frame_reg(frame, sp_number(walker), &sp) != 0)
        return DWARF_CB_ABORT;

    if (walk->go.is_caller_preempted) {
        walk->go.is_caller_preempted = false;
        follow_go(walker, &(struct go_step){GO_WAY_SAVED_CALLER, .pc = pc, .sp = sp});
        return DWARF_CB_ABORT;
    }
    bool is_sigreturn = is_in_sigreturn(walker, pc, is_exact);
    bool is_context_root = is_in_start_context(walker, pc);
    AUTO_FREE Dwarf_Frame *row = find_cfi(walker->dwfl, pc - !is_exact);
    if (!is_stretch_start) {
        /* CFI can be wrong too. If it gives no return address, the thread has to show the way. */
        bool is_plausible = is_exact || is_sigreturn || is_context_root || is_signal_frame(row) ||
                            go_is_goroutine_start(&walker->go, pc) ||
                            tracee_is_after_call(walker->tracee, pc);
        if (!is_plausible || !cfi_walker_find(walker, pc) || stack->frames.count == MAX_FRAMES)
            return DWARF_CB_ABORT;
        ARRAY_PUSH(stack->frames, (struct walked_frame){pc, sp});
    }
    if (is_sigreturn) {
        start_stretch_at_signal_context(walker, sp);
        return DWARF_CB_ABORT;
    }
    struct go_step step = go_step(&walker->go, &walk->go, walker->tracee, pc, sp, is_exact);
    if (!follow_go(walker, &step))
        return DWARF_CB_ABORT;
    /* A program's entry point may lack CFI, but there is no room for a caller above it. */
    if (is_context_root || (row ? is_outermost(row) : walker->initial_sp - sp <= 16)) {
        note_root(walk);
        return DWARF_CB_ABORT;
    }
    /* Without CFI, libdwfl would follow the frame pointer unchecked. */
    return row ? DWARF_CB_OK : DWARF_CB_ABORT;
}

enum walk_ending cfi_walk(struct cfi_walker *walker, struct walked_stack *stack)
{
    const struct user_regs_struct *r = &walker->tracee->registers;
    Dwarf_Word long_mode[REGISTER_COUNT] = {r->rax, r->rdx, r->rcx, r->rbx, r->rsi, r->rdi,
                                            r->rbp, r->rsp, r->r8,  r->r9,  r->r10, r->r11,
                                            r->r12, r->r13, r->r14, r->r15, r->rip};
    Dwarf_Word legacy_mode[REGISTER_COUNT] = {r->rax, r->rcx, r->rdx, r->rbx, r->rsp,
                                              r->rbp, r->rsi, r->rdi, r->rip};
    struct walk walk = {.stack = stack, .has_next_stretch = true, .ending = WALK_STUCK};
    memcpy(walk.registers, is_32_bit(walker) ? legacy_mode : long_mode, sizeof walk.registers);
    walker->walk = &walk;
    while (walk.has_next_stretch && stack->frames.count < MAX_FRAMES) {
        walk.has_next_stretch = false;
        walk.is_stretch_start = true;
        dwfl_getthread_frames(walker->dwfl, 1, visit_frame, walker);
    }
    walker->walk = NULL;
    return walk.ending;
}
