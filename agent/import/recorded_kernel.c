/* The kernel loads at a different address in each boot, so a symbol table must be shifted to match
 * a recording.
 *
 * perf records the kernel as a mapping named "[kernel.kallsyms]SYMBOL", whose file offset is the
 * address of SYMBOL. This file calls that symbol the anchor. Comparing its recorded address with
 * its address in a symbol table gives the shift. The mapping's own range is less reliable: it may
 * start at 0 and run to the end of the address space. Otherwise it ends at _etext or _edata. */
#include "agent/import/recorded_kernel.h"

#include <sys/mman.h>
#include <sys/utsname.h>

#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/wire/arch.h"

#define KERNEL_PATH "[kernel.kallsyms]"
#define MAX_KERNEL_BYTES (128 * MIB)
#define MAX_KALLSYMS_BYTES (256 * MIB)
#define WRITE_BYTES (64 * KIB)
#define PAGE_BYTES (4 * KIB)
#define ARM64_HEAD_BYTES (64 * KIB)
#define MAX_MODULES (1 << 14)

struct kallsyms_symbol {
    uint64_t runtime_addr;
    const char *name;
    const char *module; /* Empty for a symbol that is not in a module. */
    char type;
};

/* A parsed copy of /proc/kallsyms. */
struct kallsyms {
    ARRAY(struct kallsyms_symbol) symbols; /* Symbols whose address is hidden are left out. */
    struct buffer text;
};

static void kallsyms_deinit(struct kallsyms *kallsyms)
{
    ARRAY_FREE(kallsyms->symbols);
    buffer_deinit(&kallsyms->text);
}

/* A kernel has over 100,000 symbols. Writing their list takes 3 ms with this function and 20 ms
 * with printf, and a short import takes about 250 ms in all. */
static void append_hex(struct buffer *out, uint64_t value)
{
    for (int shift = (63 - __builtin_clzll(value | 1)) & ~3; shift >= 0; shift -= 4)
        buffer_append_byte(out, (uint8_t) "0123456789abcdef"[value >> shift & 0xf]);
}

/* Parses a line of the form "ADDRESS TYPE NAME". A module's symbols end with "\t[MODULE]". */
static void add_line(struct kallsyms *kallsyms, char *line)
{
    char *rest;
    struct kallsyms_symbol symbol = {.runtime_addr = strtoull(line, &rest, 16)};
    if (symbol.runtime_addr == 0 || rest[0] != ' ' || !rest[1] || rest[2] != ' ' || !rest[3])
        return;
    symbol.type = rest[1];
    rest += 3;
    symbol.name = strsep(&rest, " \t\r");
    strsep(&rest, "[");
    symbol.module = rest ? strsep(&rest, "]") : "";
    ARRAY_PUSH(kallsyms->symbols, symbol);
}

/* Returns the address of a symbol that is not in a module, or 0. */
static uint64_t kallsyms_find(const struct kallsyms *kallsyms, const char *name)
{
    ARRAY_EACH (symbol, kallsyms->symbols)
        if (!*symbol->module && strcmp(symbol->name, name) == 0)
            return symbol->runtime_addr;
    return 0;
}

static bool kallsyms_read(struct kallsyms *kallsyms, const char *path, struct error *err)
{
    if (!file_read(path, MAX_KALLSYMS_BYTES, &kallsyms->text, err))
        return false;
    for (char *rest = buffer_string(&kallsyms->text); rest;)
        add_line(kallsyms, strsep(&rest, "\n"));
    return kallsyms_find(kallsyms, "_stext") != 0 ||
           error_set(err, ERROR_INPUT,
                     "%s gives no address for _stext; copy /proc/kallsyms as root, since others "
                     "may read only zeroes",
                     path);
}

static bool is_function_of(const struct kallsyms_symbol *symbol, const char *module)
{
    return strchr("tTwW", symbol->type) && strcmp(symbol->module, module) == 0;
}

/* Finds the lowest and highest function of a module, if it has any. The kernel is the module "". */
static bool kallsyms_span(const struct kallsyms *kallsyms, const char *module, uint64_t *first_addr,
                          uint64_t *last_addr)
{
    *first_addr = UINT64_MAX;
    *last_addr = 0;
    ARRAY_EACH (symbol, kallsyms->symbols) {
        if (!is_function_of(symbol, module))
            continue;
        *first_addr = MIN(*first_addr, symbol->runtime_addr);
        *last_addr = MAX(*last_addr, symbol->runtime_addr);
    }
    return *last_addr != 0;
}

/* Writes a module's functions within a range to an unnamed file, as the symbol list that
 * schema/wire.md specifies. Returns the descriptor, or -1. */
static int kallsyms_open_list(const struct kallsyms *kallsyms, const char *module,
                              uint64_t base_addr, uint64_t size)
{
    SCOPED_BUFFER lines = {0};
    buffer_append_string(&lines, WIRE_SYMBOLS_MAGIC);
    AUTO_CLOSE fd = memfd_create("symbols", MFD_CLOEXEC);
    ARRAY_EACH (symbol, kallsyms->symbols) {
        if (symbol->runtime_addr - base_addr > size || !is_function_of(symbol, module))
            continue;
        if (lines.size >= WRITE_BYTES) {
            if (!file_write_all(fd, lines.data, lines.size))
                return -1;
            lines.size = 0;
        }
        append_hex(&lines, symbol->runtime_addr - base_addr);
        buffer_append(&lines, (char[]){' ', symbol->type, ' '}, 3);
        buffer_append_string(&lines, symbol->name);
        buffer_append_byte(&lines, '\n');
    }
    return fd >= 0 && file_write_all(fd, lines.data, lines.size) ? file_take(&fd) : -1;
}

struct code_range {
    uint64_t start, end;
    char *path;
    struct binary_id id;   /* The build-id from the mapping, which may be empty. */
    struct binary *binary; /* NULL until a sample needs it. */
};

struct recorded_kernel {
    const struct header *header;
    struct binaries *binaries;
    const char *kallsyms_path;
    struct kallsyms kallsyms; /* Empty if no symbol table is available for this kernel. */

    char *anchor_name; /* NULL if the recording does not say where the kernel was loaded. */
    uint64_t anchor_addr;
    uint64_t image_bytes;   /* The kernel's size from anchor_addr onwards, or 0 if unknown. */
    struct code_range core; /* The kernel itself, without its modules. */
    ARRAY(struct code_range) modules;
    bool are_modules_sorted;

    bool is_resolved; /* resolve_kernel has run, and has set runs_here and shift. */
    bool runs_here;
    uint64_t shift; /* Adding this to an address in kallsyms gives the recorded address. */
};

struct recorded_kernel *recorded_kernel_create(const struct header *header,
                                               struct binaries *binaries, const char *kallsyms_path,
                                               struct error *err)
{
    struct recorded_kernel *kernel = NEW(struct recorded_kernel);
    *kernel = (struct recorded_kernel){
        .header = header, .binaries = binaries, .kallsyms_path = kallsyms_path};
    if (!kallsyms_path || kallsyms_read(&kernel->kallsyms, kallsyms_path, err))
        return kernel;
    error_wrap(err, "--kallsyms");
    recorded_kernel_destroy(kernel);
    return NULL;
}

void recorded_kernel_destroy(struct recorded_kernel *kernel)
{
    if (!kernel)
        return;
    ARRAY_EACH (module, kernel->modules) {
        binary_release(module->binary);
        free(module->path);
    }
    ARRAY_FREE(kernel->modules);
    binary_release(kernel->core.binary);
    kallsyms_deinit(&kernel->kallsyms);
    free(kernel->anchor_name);
    free(kernel);
}

enum fit {
    FIT_WRONG,
    FIT_POSSIBLE,
    FIT_EXACT,
};

/* Judges whether the symbol table can be the recorded kernel's. Between boots, a kernel moves by
 * whole pages and keeps its size. */
static enum fit fit_of_kallsyms(const struct recorded_kernel *kernel)
{
    const struct kallsyms *kallsyms = &kernel->kallsyms;
    uint64_t anchor_addr = kallsyms_find(kallsyms, kernel->anchor_name);
    /* The names of system call wrappers reveal the architecture. */
    const struct arch *arch = arch_by_name(kernel->header->arch ?: "");
    if (!anchor_addr || (kernel->anchor_addr - anchor_addr) % PAGE_BYTES != 0 ||
        (arch == &arch_arm64 && kallsyms_find(kallsyms, "__x64_sys_read")) ||
        (arch == &arch_x86_64 && kallsyms_find(kallsyms, "__arm64_sys_read")))
        return FIT_WRONG;
    uint64_t end = anchor_addr + kernel->image_bytes;
    uint64_t text_end = kallsyms_find(kallsyms, "_etext");
    uint64_t data_end = kallsyms_find(kallsyms, "_edata");
    if (!kernel->image_bytes || !text_end)
        return FIT_POSSIBLE;
    if (end == text_end || end == data_end)
        return FIT_EXACT;
    /* If perf finds neither _etext nor _edata, it ends the kernel's mapping at the first module, on
     * a page boundary. */
    bool may_be_other_end = data_end ? end > data_end && end % PAGE_BYTES == 0 : end > text_end;
    return may_be_other_end ? FIT_POSSIBLE : FIT_WRONG;
}

static bool map_core(struct recorded_kernel *kernel, const struct record_mapping *mapping,
                     const char *anchor_name, struct error *err)
{
    kernel->core.id = mapping->build_id;
    if (!*anchor_name || mapping->file_offset == 0 || kernel->is_resolved)
        return true;
    string_replace(&kernel->anchor_name, anchor_name);
    kernel->anchor_addr = mapping->file_offset;
    uint64_t size = mapping->end - kernel->anchor_addr;
    kernel->image_bytes = size <= MAX_KERNEL_BYTES ? size : 0;
    const char *release = kernel->header->release;
    return !kernel->kallsyms_path || fit_of_kallsyms(kernel) != FIT_WRONG ||
           error_set(
               err, ERROR_INPUT,
               "--kallsyms %s is not from the recorded kernel%s%s: its %s, size or architecture "
               "differs; copy /proc/kallsyms from a machine that runs that kernel",
               kernel->kallsyms_path, release ? ", " : "", release ?: "", anchor_name);
}

bool recorded_kernel_map(struct recorded_kernel *kernel, const struct record_mapping *mapping,
                         struct error *err)
{
    const char *anchor_name = text_after(mapping->path, KERNEL_PATH);
    if (anchor_name)
        return map_core(kernel, mapping, anchor_name, err);
    bool is_module = mapping->path[0] == '[' || strstr(text_basename(mapping->path), ".ko");
    if (is_module && mapping->start != 0 && kernel->modules.count < MAX_MODULES) {
        struct code_range module = {mapping->start, mapping->end, .id = mapping->build_id};
        module.path = string_copy(mapping->path);
        ARRAY_PUSH(kernel->modules, module);
        kernel->are_modules_sorted = false;
    }
    return true;
}

/* Returns whether a recording without a kernel build-id was made during the current boot. The
 * kernel must be at the same address, and either its size or the host and release must match. */
static bool is_this_boot(const struct recorded_kernel *kernel, const struct utsname *system)
{
    const struct header *header = kernel->header;
    if (kallsyms_find(&kernel->kallsyms, kernel->anchor_name) != kernel->anchor_addr)
        return false;
    enum fit fit = fit_of_kallsyms(kernel);
    return fit == FIT_EXACT || (fit == FIT_POSSIBLE && header->release && header->host &&
                                strcmp(header->host, system->nodename) == 0);
}

/* Finds out whether this machine runs the recorded kernel, and sets runs_here. If it does and the
 * user gave no --kallsyms, this loads /proc/kallsyms. */
static void try_this_machine(struct recorded_kernel *kernel)
{
    SCOPED_BUFFER notes = {0};
    struct binary_id running_id = {0};
    struct error ignored;
    if (file_read("/sys/kernel/notes", 64 * KIB, &notes, &ignored))
        binary_id_from_notes(&running_id, cursor_over(notes.data, notes.size), 4);
    const char *release = kernel->header->release;
    struct utsname system;
    uname(&system);
    kernel->runs_here = kernel->core.id.size && binary_id_equal(&kernel->core.id, &running_id);
    bool may_run_here = !kernel->core.id.size && (!release || strcmp(release, system.release) == 0);
    if (kernel->kallsyms_path || !kernel->anchor_name || !(kernel->runs_here || may_run_here))
        return;

    bool is_read = kallsyms_read(&kernel->kallsyms, "/proc/kallsyms", &ignored);
    if (is_read && may_run_here && is_this_boot(kernel, &system)) {
        kernel->runs_here = true;
        kernel->core.id = running_id;
    }
    if (!is_read || !kernel->runs_here || !kallsyms_find(&kernel->kallsyms, kernel->anchor_name))
        kallsyms_deinit(&kernel->kallsyms);
}

/* Works out the address of _stext without a symbol table, and returns whether the result is
 * certain. The linker scripts of current kernels put _stext at a fixed distance from _text. */
static bool guess_text_start(const struct recorded_kernel *kernel, uint64_t *start)
{
    const struct header *header = kernel->header;
    const struct arch *arch = arch_by_name(header->arch ?: "");
    unsigned long major = strtoul(header->release ?: "", NULL, 10);
    *start = kernel->anchor_addr;
    if (strcmp(kernel->anchor_name, "_text") != 0)
        return strcmp(kernel->anchor_name, "_stext") == 0;
    if (arch == &arch_arm64 && major >= 6) {
        *start += ARM64_HEAD_BYTES;
        return true;
    }
    return arch == &arch_x86_64 && major >= 5;
}

static struct binary_id synthetic_id(const struct recorded_kernel *kernel, const char *name,
                                     uint64_t start)
{
    const struct header *header = kernel->header;
    AUTO_FREE char *facts =
        string_format("%s %s %s %llx %llx", name, header->host ?: "", header->release ?: "",
                      (unsigned long long)start, (unsigned long long)kernel->image_bytes);
    return binary_id_from_key(map_key_of_string(facts));
}

/* Decides the kernel's id, address range and symbols. Reading the symbols takes a tenth of a
 * second, so this is put off until something needs the kernel. */
static void resolve_kernel(struct recorded_kernel *kernel)
{
    if (kernel->is_resolved)
        return;
    kernel->is_resolved = true;
    struct code_range *core = &kernel->core;
    const struct kallsyms *kallsyms = &kernel->kallsyms;
    if (!core->id.size)
        core->id = header_build_id(kernel->header, KERNEL_PATH);
    try_this_machine(kernel);

    /* The collector shares symbols between all binaries with the same id. If our offsets might be
     * wrong, they must therefore not be stored under the kernel's real build-id. */
    bool is_certain = kernel->anchor_name != NULL;
    if (kallsyms->symbols.count > 0) {
        uint64_t first_addr, last_addr;
        kallsyms_span(kallsyms, "", &first_addr, &last_addr);
        if (kernel->anchor_name)
            kernel->shift = kernel->anchor_addr - kallsyms_find(kallsyms, kernel->anchor_name);
        core->start = kallsyms_find(kallsyms, "_stext") + kernel->shift;
        core->end = (kallsyms_find(kallsyms, "_etext") ?: last_addr + PAGE_BYTES) + kernel->shift;
    } else if (kernel->anchor_name) {
        is_certain = guess_text_start(kernel, &core->start);
        core->end = kernel->anchor_addr + (kernel->image_bytes ?: MAX_KERNEL_BYTES);
    }
    if (kernel->kallsyms_path && !kernel->anchor_name)
        log_warning("the recording does not say where its kernel lay, so kernel frames are right "
                    "only if %s is from the same boot",
                    kernel->kallsyms_path);
    if (!core->id.size || !is_certain)
        core->id = synthetic_id(kernel, KERNEL_PATH, core->start);
}

bool recorded_kernel_runs_here(struct recorded_kernel *kernel)
{
    resolve_kernel(kernel);
    return kernel->runs_here;
}

/* Returns "snd_hda" for either "[snd_hda]" or "/lib/modules/.../snd-hda.ko.xz". */
static char *module_name(const char *path)
{
    const char *start = path[0] == '[' ? path + 1 : text_basename(path);
    char *name = string_copy_n(start, strcspn(start, ".]"));
    for (char *dash = strchr(name, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    return name;
}

/* Returns a descriptor for a module's symbol list, or -1.
 *
 * If the module is at its recorded address in kallsyms, its symbols are used as they are. If it has
 * moved, this machine may have loaded another build of it, so only a table from --kallsyms is
 * trusted. The module's code is then assumed to start on a page boundary. */
static int open_module_symbols(const struct recorded_kernel *kernel,
                               const struct code_range *module, const char *name)
{
    uint64_t first_addr, last_addr, size = module->end - module->start;
    if (!*name || !kallsyms_span(&kernel->kallsyms, name, &first_addr, &last_addr))
        return -1;
    if (kernel->shift == 0 && first_addr - module->start < PAGE_BYTES)
        return kallsyms_open_list(&kernel->kallsyms, name, module->start, size);
    if (!kernel->kallsyms_path)
        return -1;
    return kallsyms_open_list(&kernel->kallsyms, name, first_addr - first_addr % PAGE_BYTES, size);
}

static struct binary *open_module(const struct recorded_kernel *kernel,
                                  const struct code_range *module)
{
    AUTO_FREE char *name = module_name(module->path);
    struct binary_id id =
        module->id.size ? module->id : header_build_id(kernel->header, module->path);
    if (!id.size)
        id = synthetic_id(kernel, name, module->start);
    return binaries_for_symbols(kernel->binaries, CODE_MODULE, &id, name,
                                open_module_symbols(kernel, module, name));
}

struct binary *recorded_kernel_find(struct recorded_kernel *kernel, uint64_t runtime_addr,
                                    uint64_t *offset)
{
    resolve_kernel(kernel);
    if (!kernel->are_modules_sorted)
        ARRAY_SORT(kernel->modules, sorted_compare);
    kernel->are_modules_sorted = true;
    size_t count = ARRAY_COUNT_THROUGH(kernel->modules, runtime_addr);
    struct code_range *range = count ? &kernel->modules.items[count - 1] : NULL;
    struct code_range *core = &kernel->core;

    /* Old versions of perf extend each mapping up to the next one, so ranges can overlap. The range
     * that starts closest to the address wins. */
    bool is_in_core = core->start <= runtime_addr && runtime_addr < core->end;
    if (!range || runtime_addr >= range->end || (is_in_core && core->start > range->start))
        range = is_in_core ? core : NULL;
    if (!range)
        return NULL;
    if (!range->binary && range == core) {
        int fd = -1;
        if (kernel->kallsyms.symbols.count > 0)
            fd = kallsyms_open_list(&kernel->kallsyms, "", core->start - kernel->shift,
                                    core->end - core->start);
        core->binary =
            binaries_for_symbols(kernel->binaries, CODE_KERNEL, &core->id, "[kernel]", fd);
    } else if (!range->binary) {
        range->binary = open_module(kernel, range);
    }
    *offset = runtime_addr - range->start;
    return range->binary;
}
