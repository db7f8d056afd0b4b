#include "tests/tools/go_stacks.h"

#include <dwarf.h>

static const char *const function_names[GO_FUNCTION_COUNT] = {
    [GO_GOEXIT] = "runtime.goexit.abi0",
    [GO_MSTART] = "runtime.mstart.abi0",
    [GO_RT0] = "runtime.rt0_go.abi0",
    [GO_MCALL] = "runtime.mcall",
    [GO_MORESTACK] = "runtime.morestack.abi0",
    [GO_SYSTEMSTACK] = "runtime.systemstack.abi0",
    [GO_GOGO] = "gogo",
    [GO_ASYNC_PREEMPT] = "runtime.asyncPreempt.abi0",
    [GO_SCHEDULE] = "runtime.schedule",
    [GO_CLONE] = "runtime.clone.abi0",
    [GO_ASMCGOCALL] = "runtime.asmcgocall.abi0",
    [GO_CGOCALLBACK] = "runtime.cgocallback.abi0",
    [GO_NANOTIME] = "runtime.nanotime1.abi0",
    [GO_WALLTIME] = "runtime.walltime.abi0",
    [GO_SIGFWD] = "runtime.sigfwd.abi0",
    [GO_TIME_NOW] = "time.now",
    [GO_SIGACTION] = "runtime.callCgoSigaction.abi0",
    [GO_MMAP] = "runtime.callCgoMmap.abi0",
    [GO_MUNMAP] = "runtime.callCgoMunmap.abi0",
    [GO_CROSSCALL] = "crosscall2",
};

static bool find_child(Dwarf_Die *parent, int tag, const char *name, Dwarf_Die *child)
{
    for (int end = dwarf_child(parent, child); end == 0; end = dwarf_siblingof(child, child))
        if (dwarf_tag(child) == tag && dwarf_diename(child) &&
            strcmp(dwarf_diename(child), name) == 0)
            return true;
    return false;
}

static uint64_t member_offset(Dwfl_Module *module, const char *type_name, const char *member_name)
{
    Dwarf_Addr bias;
    Dwarf_Word offset = 0;
    for (Dwarf_Die *unit = NULL; (unit = dwfl_module_nextcu(module, unit, &bias));) {
        Dwarf_Die type, member;
        Dwarf_Attribute location;
        if (find_child(unit, DW_TAG_structure_type, type_name, &type) &&
            find_child(&type, DW_TAG_member, member_name, &member) &&
            dwarf_formudata(dwarf_attr(&member, DW_AT_data_member_location, &location), &offset) ==
                0)
            break;
    }
    return offset;
}

/* Returns the size of the program's thread-local storage, which ends at the thread pointer. */
static uint64_t tls_bytes(Elf *elf)
{
    GElf_Phdr segment;
    for (int i = 0; gelf_getphdr(elf, i, &segment); i++)
        if (segment.p_type == PT_TLS && segment.p_align)
            return (segment.p_memsz + segment.p_align - 1) / segment.p_align * segment.p_align;
    return 0;
}

static bool has_section(Elf *elf, const char *wanted)
{
    size_t names;
    GElf_Shdr header;
    if (!elf || elf_getshdrstrndx(elf, &names) != 0)
        return false;
    for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section));) {
        const char *name = elf_strptr(elf, names, gelf_getshdr(section, &header)->sh_name);
        if (name && strcmp(name, wanted) == 0)
            return true;
    }
    return false;
}

static int search_module(Dwfl_Module *module, void **data, const char *module_name,
                         Dwarf_Addr start, void *context)
{
    (void)data, (void)module_name, (void)start;
    struct go_runtime *go = context;
    Dwarf_Addr bias;
    Elf *elf = dwfl_module_getelf(module, &bias);
    if (!has_section(elf, ".go.buildinfo"))
        return DWARF_CB_OK;
    go->g_below_tls = sizeof(uint64_t);
    for (int i = 0, count = dwfl_module_getsymtab(module); i < count; i++) {
        GElf_Sym symbol;
        GElf_Addr runtime_addr;
        const char *name =
            dwfl_module_getsym_info(module, i, &symbol, &runtime_addr, NULL, NULL, NULL);
        if (name && strcmp(name, "runtime.tlsg") == 0 && tls_bytes(elf))
            go->g_below_tls = tls_bytes(elf) - symbol.st_value;
        if (!name || GELF_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_size == 0)
            continue;
        struct go_range range = {runtime_addr, symbol.st_size};
        ARRAY_PUSH(go->all_functions, range);
        for (size_t function = 0; function < GO_FUNCTION_COUNT; function++)
            if (strcmp(name, function_names[function]) == 0)
                go->functions[function] = range;
    }
    ARRAY_SORT(go->all_functions, sorted_compare);
    go->g_m = member_offset(module, "runtime.g", "m");
    go->g_sched = member_offset(module, "runtime.g", "sched");
    go->m_g0 = member_offset(module, "runtime.m", "g0");
    go->m_curg = member_offset(module, "runtime.m", "curg");
    return DWARF_CB_ABORT;
}

void go_runtime_find(struct go_runtime *go, Dwfl *dwfl)
{
    *go = (struct go_runtime){0};
    dwfl_getmodules(dwfl, search_module, go, 0);
}

void go_runtime_deinit(struct go_runtime *go)
{
    ARRAY_FREE(go->all_functions);
}

uint64_t go_offset_in_function(const struct go_runtime *go, uint64_t runtime_addr)
{
    size_t count = ARRAY_COUNT_THROUGH(go->all_functions, runtime_addr);
    if (count == 0)
        return 0;
    const struct go_range *function = &go->all_functions.items[count - 1];
    return runtime_addr - function->start < function->size ? runtime_addr - function->start : 0;
}

bool go_is_goroutine_start(const struct go_runtime *go, uint64_t pc)
{
    return pc == go->functions[GO_GOEXIT].start + 1;
}

static enum go_function function_at(const struct go_runtime *go, uint64_t runtime_addr)
{
    enum go_function function = 0;
    while (function < GO_FUNCTION_COUNT &&
           runtime_addr - go->functions[function].start >= go->functions[function].size)
        function++;
    return function;
}

/* A g starts with the bounds of its stack. */
static bool is_on_stack_of(const struct tracee *tracee, uint64_t g, uint64_t sp)
{
    return tracee_read_word(tracee, g) <= sp && sp <= tracee_read_word(tracee, g + 8);
}

struct go_step go_step(const struct go_runtime *go, struct go_walk *walk,
                       const struct tracee *tracee, uint64_t pc, uint64_t sp, bool is_exact)
{
    enum go_function function = function_at(go, pc - !is_exact);
    if (function == GO_FUNCTION_COUNT)
        return (struct go_step){GO_WAY_CFI};
    uint64_t g = tracee_read_word(tracee, tracee->registers.fs_base - go->g_below_tls);
    uint64_t m = tracee_read_word(tracee, g + go->g_m);
    uint64_t goroutine = tracee_read_word(tracee, m + go->m_curg);
    bool is_on_g0 = is_on_stack_of(tracee, tracee_read_word(tracee, m + go->m_g0), sp);
    struct go_step saved = {.sp = tracee_read_word(tracee, goroutine + go->g_sched),
                            .pc = tracee_read_word(tracee, goroutine + go->g_sched + 8)};

    switch (function) {
    case GO_GOEXIT:
    case GO_RT0:
        return (struct go_step){GO_WAY_NONE, .is_root = true};
    case GO_MSTART:
        return (struct go_step){GO_WAY_CFI, .is_root = true};
    case GO_SCHEDULE:
        /* From here on, the thread's goroutine is the next one to run, and not the caller. */
        walk->has_left_goroutine = true;
        return (struct go_step){GO_WAY_CFI};
    case GO_MCALL:
    case GO_MORESTACK:
        if (!is_on_g0)
            return (struct go_step){GO_WAY_CFI};
        /* Neither returns, and newer versions of Go end the frame pointers here. The goroutine
         * that called them is a true continuation as long as the thread still has it. */
        saved.is_root = true;
        saved.way = goroutine && !walk->has_left_goroutine ? GO_WAY_SAVED_CALLER : GO_WAY_NONE;
        return saved;
    case GO_SYSTEMSTACK:
        /* If it is called on g0, it jumps to its argument. So as a caller it has switched. */
        saved.way = is_exact ? GO_WAY_RUN : GO_WAY_SAVED_SELF;
        return saved;
    case GO_GOGO:
        return (struct go_step){is_on_g0 ? GO_WAY_CFI : GO_WAY_NONE};
    case GO_CLONE:
        return (struct go_step){is_exact ? GO_WAY_RUN : GO_WAY_NONE, .is_root = !is_exact};
    case GO_ASYNC_PREEMPT:
        walk->is_caller_preempted = true;
        return (struct go_step){GO_WAY_CFI};
    default:
        return (struct go_step){GO_WAY_RUN};
    }
}
