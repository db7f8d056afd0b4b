/* perf records the kernel as a mapping named "[kernel.kallsyms]SYMBOL", whose file offset is that
 * symbol's address. This ties the recording to a symbol table from any boot. The mapping's start
 * may be 0, and its end that of the address space; otherwise it ends at _etext or _edata. */
#include "agent/import/recorded_kernel.h"

#include <sys/utsname.h>

#include "agent/import/kallsyms.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/wire/arch.h"

#define KERNEL_PATH "[kernel.kallsyms]"
#define MAX_KERNEL_BYTES (128 * MIB)
#define PAGE_BYTES (4 * KIB)
#define ARM64_HEAD_BYTES (64 * KIB)

enum {
    MAX_MODULES = 1 << 14
};

struct code_range {
    uint64_t start, end;
    char *path;
    struct binary_id id;   /* From the mapping; may be empty. */
    struct binary *binary; /* NULL until a sample needs it. */
};

struct recorded_kernel {
    const struct header *header;
    struct binaries *binaries;
    const char *kallsyms_path;
    struct kallsyms kallsyms; /* Empty if there is none for this kernel. */

    char *anchor_name; /* NULL if the recording does not say where the kernel lay. */
    uint64_t anchor_addr;
    uint64_t image_bytes; /* From the anchor on; 0 if unknown. */
    struct code_range core;
    ARRAY(struct code_range) modules;
    bool are_modules_sorted;

    bool is_settled, runs_here;
    uint64_t shift; /* Added to an address in kallsyms, it gives the recorded one. */
};

struct recorded_kernel *recorded_kernel_create(const struct header *header,
                                               struct binaries *binaries, const char *kallsyms_path,
                                               struct error *err)
{
    struct recorded_kernel *kernel = NEW(struct recorded_kernel);
    *kernel = (struct recorded_kernel){header, binaries, kallsyms_path};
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

/* The wrappers of system calls carry their architecture's name. */
static bool is_of_other_arch(const struct recorded_kernel *kernel)
{
    const struct arch *arch = arch_by_name(kernel->header->arch ?: "");
    return (arch == &arch_arm64 && kallsyms_find(&kernel->kallsyms, "__x64_sys_read")) ||
           (arch == &arch_x86_64 && kallsyms_find(&kernel->kallsyms, "__arm64_sys_read"));
}

/* Another boot moves the kernel by whole pages, and leaves its size alone. */
static enum fit fit_of_kallsyms(const struct recorded_kernel *kernel)
{
    const struct kallsyms *kallsyms = &kernel->kallsyms;
    uint64_t anchor_addr = kallsyms_find(kallsyms, kernel->anchor_name);
    if (!anchor_addr || (kernel->anchor_addr - anchor_addr) % PAGE_BYTES != 0 ||
        is_of_other_arch(kernel))
        return FIT_WRONG;
    uint64_t end = anchor_addr + kernel->image_bytes;
    uint64_t text_end = kallsyms_find(kallsyms, "_etext");
    uint64_t data_end = kallsyms_find(kallsyms, "_edata");
    if (!kernel->image_bytes || !text_end)
        return FIT_POSSIBLE;
    if (end == text_end || end == data_end)
        return FIT_EXACT;
    /* perf ends the mapping at the first module, on a page boundary, if it finds neither. */
    bool may_be_other_end = data_end ? end > data_end && end % PAGE_BYTES == 0 : end > text_end;
    return may_be_other_end ? FIT_POSSIBLE : FIT_WRONG;
}

static bool map_core(struct recorded_kernel *kernel, const struct record_mapping *mapping,
                     const char *anchor_name, struct error *err)
{
    kernel->core.id = mapping->build_id;
    if (!*anchor_name || mapping->file_offset == 0 || kernel->is_settled)
        return true;
    string_replace(&kernel->anchor_name, anchor_name);
    kernel->anchor_addr = mapping->file_offset;
    uint64_t size = mapping->end - kernel->anchor_addr;
    kernel->image_bytes = size <= MAX_KERNEL_BYTES ? size : 0;
    return !kernel->kallsyms_path || fit_of_kallsyms(kernel) != FIT_WRONG ||
           error_set(
               err, ERROR_INPUT,
               "--kallsyms %s is not from the recorded kernel%s%s: its %s, size or architecture "
               "differs; copy /proc/kallsyms from a machine that runs that kernel",
               kernel->kallsyms_path, kernel->header->release ? ", " : "",
               kernel->header->release ?: "", anchor_name);
}

bool recorded_kernel_map(struct recorded_kernel *kernel, const struct record_mapping *mapping,
                         struct error *err)
{
    const char *anchor_name = text_after(mapping->path, KERNEL_PATH);
    if (anchor_name)
        return map_core(kernel, mapping, anchor_name, err);
    bool is_module = mapping->path[0] == '[' || strstr(text_basename(mapping->path), ".ko");
    if (is_module && mapping->start != 0 && kernel->modules.count < MAX_MODULES) {
        ARRAY_PUSH(kernel->modules,
                   (struct code_range){mapping->start, mapping->end, string_copy(mapping->path),
                                       mapping->build_id});
        kernel->are_modules_sorted = false;
    }
    return true;
}

static struct binary_id running_kernel_id(void)
{
    SCOPED_BUFFER notes = {0};
    struct binary_id id = {0};
    struct error ignored;
    if (file_read("/sys/kernel/notes", 64 * KIB, &notes, &ignored))
        binary_id_from_notes(&id, cursor_over(notes.data, notes.size), 4);
    return id;
}

/* Without a build-id it takes the same address, and the same size or else the same names. */
static bool is_this_boot(const struct recorded_kernel *kernel, const struct utsname *system)
{
    const struct header *header = kernel->header;
    if (kallsyms_find(&kernel->kallsyms, kernel->anchor_name) != kernel->anchor_addr)
        return false;
    enum fit fit = fit_of_kallsyms(kernel);
    return fit == FIT_EXACT || (fit == FIT_POSSIBLE && header->release && header->host &&
                                strcmp(header->host, system->nodename) == 0);
}

static void try_this_machine(struct recorded_kernel *kernel)
{
    struct binary_id running_id = running_kernel_id();
    const char *release = kernel->header->release;
    struct utsname system;
    uname(&system);
    kernel->runs_here = kernel->core.id.size && binary_id_equal(&kernel->core.id, &running_id);
    bool may_run_here = !kernel->core.id.size && (!release || strcmp(release, system.release) == 0);
    if (kernel->kallsyms_path || !kernel->anchor_name || !(kernel->runs_here || may_run_here))
        return;

    struct error ignored;
    bool is_read = kallsyms_read(&kernel->kallsyms, "/proc/kallsyms", &ignored);
    if (is_read && may_run_here && is_this_boot(kernel, &system)) {
        kernel->runs_here = true;
        kernel->core.id = running_id;
    }
    if (!is_read || !kernel->runs_here || !kallsyms_find(&kernel->kallsyms, kernel->anchor_name))
        kallsyms_deinit(&kernel->kallsyms);
}

/* The linker scripts of current kernels fix the distance from _text to _stext. */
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

static void place_core_by_symbols(struct recorded_kernel *kernel)
{
    const struct kallsyms *kallsyms = &kernel->kallsyms;
    uint64_t first_addr, last_addr;
    kallsyms_span(kallsyms, "", &first_addr, &last_addr);
    if (kernel->anchor_name)
        kernel->shift = kernel->anchor_addr - kallsyms_find(kallsyms, kernel->anchor_name);
    kernel->core.start = kallsyms_find(kallsyms, "_stext") + kernel->shift;
    kernel->core.end =
        (kallsyms_find(kallsyms, "_etext") ?: last_addr + PAGE_BYTES) + kernel->shift;
}

static struct binary_id make_up_id(const struct recorded_kernel *kernel, const char *name,
                                   uint64_t start)
{
    const struct header *header = kernel->header;
    AUTO_FREE char *facts =
        string_format("%s %s %s %llx %llx", name, header->host ?: "", header->release ?: "",
                      (unsigned long long)start, (unsigned long long)kernel->image_bytes);
    return binary_id_from_key(map_key_of_string(facts));
}

/* Symbols cost a tenth of a second to read, so this waits until something needs them. */
static void settle(struct recorded_kernel *kernel)
{
    struct code_range *core = &kernel->core;
    kernel->is_settled = true;
    if (!core->id.size)
        core->id = header_build_id(kernel->header, KERNEL_PATH);
    try_this_machine(kernel);

    /* Symbols are shared by id, so a doubtful offset or table must not go under the true one. */
    bool is_certain = kernel->anchor_name != NULL;
    if (kernel->kallsyms.symbols.count > 0) {
        place_core_by_symbols(kernel);
    } else if (kernel->anchor_name) {
        is_certain = guess_text_start(kernel, &core->start);
        core->end = kernel->anchor_addr + (kernel->image_bytes ?: MAX_KERNEL_BYTES);
    }
    if (kernel->kallsyms_path && !kernel->anchor_name)
        log_warning("the recording does not say where its kernel lay, so kernel frames are right "
                    "only if %s is from the same boot",
                    kernel->kallsyms_path);
    if (!core->id.size || !is_certain)
        core->id = make_up_id(kernel, KERNEL_PATH, core->start);
}

bool recorded_kernel_runs_here(struct recorded_kernel *kernel)
{
    if (!kernel->is_settled)
        settle(kernel);
    return kernel->runs_here;
}

static struct binary *open_core(const struct recorded_kernel *kernel)
{
    const struct code_range *core = &kernel->core;
    int fd = kernel->kallsyms.symbols.count == 0
                 ? -1
                 : kallsyms_open_list(&kernel->kallsyms, "", core->start - kernel->shift,
                                      core->end - core->start);
    return binaries_for_symbols(kernel->binaries, CODE_KERNEL, &core->id, "[kernel]", fd);
}

/* From "[snd_hda]" or "/lib/modules/.../snd-hda.ko.xz". */
static char *module_name(const char *path)
{
    const char *start = path[0] == '[' ? path + 1 : text_basename(path);
    char *name = string_copy_n(start, strcspn(start, ".]"));
    for (char *dash; (dash = strchr(name, '-'));)
        *dash = '_';
    return name;
}

/* In another boot a module lay elsewhere, but its code starts a page. This machine may have loaded
 * another build of it since, so its symbols count only where they lay then. */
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
        id = make_up_id(kernel, name, module->start);
    return binaries_for_symbols(kernel->binaries, CODE_MODULE, &id, name,
                                open_module_symbols(kernel, module, name));
}

static struct code_range *find_range(struct recorded_kernel *kernel, uint64_t runtime_addr)
{
    if (!kernel->are_modules_sorted)
        ARRAY_SORT(kernel->modules, sorted_compare);
    kernel->are_modules_sorted = true;
    size_t count = ARRAY_COUNT_THROUGH(kernel->modules, runtime_addr);
    struct code_range *module = count ? &kernel->modules.items[count - 1] : NULL;
    struct code_range *core = &kernel->core;

    /* Old versions of perf let each mapping run on to the next, so the nearer start decides. */
    bool is_in_core = core->start <= runtime_addr && runtime_addr < core->end;
    if (module && runtime_addr < module->end && !(is_in_core && core->start > module->start))
        return module;
    return is_in_core ? core : NULL;
}

struct binary *recorded_kernel_find(struct recorded_kernel *kernel, uint64_t runtime_addr,
                                    uint64_t *offset)
{
    if (!kernel->is_settled)
        settle(kernel);
    struct code_range *range = find_range(kernel, runtime_addr);
    if (!range)
        return NULL;
    if (!range->binary)
        range->binary = range == &kernel->core ? open_core(kernel) : open_module(kernel, range);
    *offset = runtime_addr - range->start;
    return range->binary;
}
