#include "agent/process/kernel.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/utsname.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

#define MODULES_FRESH_MS 250
#define LINE_BYTES 1024

struct kernel_symbol {
    uint64_t runtime_addr;
    char type;
    const char *name;
    const char *module; /* Empty for a symbol of the kernel itself. */
    char line[LINE_BYTES];
};

/* Reads a line of /proc/kallsyms: "ADDRESS TYPE NAME", and for a module also "\t[MODULE]". */
static bool next_symbol(FILE *kallsyms, struct kernel_symbol *symbol)
{
    while (kallsyms && fgets(symbol->line, sizeof symbol->line, kallsyms)) {
        char *rest;
        symbol->runtime_addr = strtoull(symbol->line, &rest, 16);
        if (strlen(rest) < 4)
            continue;
        symbol->type = rest[1];
        rest += 3;
        symbol->name = strsep(&rest, "\t\n");
        symbol->module = rest && *rest++ == '[' ? strsep(&rest, "]") : "";
        return true;
    }
    return false;
}

/* Returns the size of the kernel's code from the line "FIRST-LAST : Kernel code" of /proc/iomem.
 * Returns 0 without the privilege to see those addresses. */
static uint64_t read_code_size(void)
{
    AUTO_FCLOSE iomem = fopen("/proc/iomem", "re");
    uint64_t first, last;
    for (char line[LINE_BYTES]; iomem && fgets(line, sizeof line, iomem);)
        if (strstr(line, ": Kernel code") &&
            sscanf(line, "%" SCNx64 "-%" SCNx64, &first, &last) == 2)
            return last > first ? last - first + 1 : 0;
    return 0;
}

/* Finds the range of the kernel's own code. _stext is among the first symbols, but reading on to
 * _etext takes a tenth of a second, so the size comes from /proc/iomem when possible. */
static bool read_core_range(struct kernel_range *core)
{
    uint64_t size = read_code_size();
    AUTO_FCLOSE kallsyms = fopen("/proc/kallsyms", "re");
    for (struct kernel_symbol symbol; next_symbol(kallsyms, &symbol);) {
        if (strcmp(symbol.name, "_stext") == 0) {
            core->start = symbol.runtime_addr;
            core->end = core->start + size;
            if (core->start == 0 || size != 0)
                return core->start != 0;
        } else if (strcmp(symbol.name, "_etext") == 0) {
            core->end = symbol.runtime_addr;
            return core->start != 0;
        }
    }
    return false;
}

/* Returns the build-id in a notes file, or else an id made up from the kernel's version. */
static struct binary_id read_id(const char *notes_path, const char *name)
{
    SCOPED_BUFFER notes = {0};
    struct binary_id id;
    struct error ignored;
    if (file_read(notes_path, 64 * KIB, &notes, &ignored) &&
        binary_id_from_notes(&id, cursor_over(notes.data, notes.size), 4))
        return id;
    struct utsname system;
    uname(&system);
    AUTO_FREE char *build =
        string_format("%s %s %s %s", name, system.release, system.version, system.machine);
    return binary_id_from_key(map_key_of_string(build));
}

struct kernel_module {
    char name[64];
    uint64_t text_addr, size;
};

/* Reads a line of /proc/modules: "NAME SIZE USERS DEPENDENTS STATE ADDRESS". */
static bool next_module(FILE *modules, struct kernel_module *module)
{
    for (char line[8 * LINE_BYTES]; modules && fgets(line, sizeof line, modules);) {
        uint64_t first_addr;
        if (sscanf(line, "%63s %" SCNu64 " %*s %*s %*s %" SCNx64, module->name, &module->size,
                   &first_addr) == 3 &&
            first_addr != 0) {
            /* Only root may read where a module's .text is, but it normally starts the module. */
            AUTO_FREE char *text = file_read_line("/sys/module/%s/sections/.text", module->name);
            uint64_t text_addr = text ? strtoull(text, NULL, 16) : 0;
            module->text_addr = text_addr ? text_addr : first_addr;
            return true;
        }
    }
    return false;
}

static void clear_modules(struct kernel_map *map)
{
    ARRAY_EACH (module, map->modules)
        binary_release(module->binary);
    ARRAY_FREE(map->modules);
}

static struct binary_id read_module_id(const char *name)
{
    AUTO_FREE char *notes = string_format("/sys/module/%s/notes/.note.gnu.build-id", name);
    return read_id(notes, name);
}

/* perf events do not report modules, and a new module often gets the addresses of an unloaded one.
 * But loading or unloading one makes a uevent, and the count of those is cheap to read. */
static void update_modules(struct kernel_map *map)
{
    map->modules_checked_ms = clock_monotonic_ms();
    AUTO_FREE char *count_text = file_read_line("/sys/kernel/uevent_seqnum");
    uint64_t uevent_count = count_text ? strtoull(count_text, NULL, 10) : 0;
    if (uevent_count != 0 && uevent_count == map->uevent_count)
        return;
    map->uevent_count = uevent_count;
    clear_modules(map);
    AUTO_FCLOSE modules = fopen("/proc/modules", "re");
    for (struct kernel_module module; next_module(modules, &module);) {
        struct binary_id id = read_module_id(module.name);
        struct binary *binary = binaries_for_kernel(map->binaries, CODE_MODULE, &id, module.name);
        ARRAY_PUSH(map->modules,
                   (struct kernel_range){module.text_addr, module.text_addr + module.size, binary});
    }
    ARRAY_SORT(map->modules, sorted_compare);
}

bool kernel_map_init(struct kernel_map *map, struct binaries *binaries)
{
    *map = (struct kernel_map){0};
    struct kernel_range core = {0};
    if (!read_core_range(&core))
        return false;
    struct binary_id id = read_id("/sys/kernel/notes", "kernel");
    core.binary = binaries_for_kernel(binaries, CODE_KERNEL, &id, "[kernel]");
    *map = (struct kernel_map){.binaries = binaries, .core = core};
    update_modules(map);
    return true;
}

void kernel_map_deinit(struct kernel_map *map)
{
    binary_release(map->core.binary);
    clear_modules(map);
}

static const struct kernel_range *find_range(struct kernel_map *map, uint64_t runtime_addr)
{
    if (map->core.start <= runtime_addr && runtime_addr < map->core.end)
        return &map->core;
    if (map->binaries && clock_monotonic_ms() - map->modules_checked_ms > MODULES_FRESH_MS)
        update_modules(map);
    size_t count = ARRAY_COUNT_THROUGH(map->modules, runtime_addr);
    const struct kernel_range *module = count ? &map->modules.items[count - 1] : NULL;
    return module && runtime_addr < module->end ? module : NULL;
}

struct binary *kernel_map_find(struct kernel_map *map, uint64_t runtime_addr, uint64_t *offset)
{
    const struct kernel_range *range = find_range(map, runtime_addr);
    if (!range)
        return NULL;
    *offset = runtime_addr - range->start;
    return range->binary;
}

void kernel_list_functions(symbol_visitor *visit, void *context)
{
    AUTO_FCLOSE kallsyms = fopen("/proc/kallsyms", "re");
    for (struct kernel_symbol symbol; next_symbol(kallsyms, &symbol);)
        if (symbol.runtime_addr &&
            (strcmp(symbol.module, "bpf") == 0 || text_starts_with(symbol.module, "__builtin__")))
            visit(context, &(struct record_symbol){symbol.runtime_addr, .name = symbol.name});
}

/* Returns false if the module was unloaded, also if another build of it has been loaded since. */
static bool read_module_range(const struct binary *binary, struct kernel_range *text)
{
    struct binary_id loaded_id = read_module_id(binary->name);
    if (!binary_id_equal(&loaded_id, &binary->id))
        return false;
    AUTO_FCLOSE modules = fopen("/proc/modules", "re");
    for (struct kernel_module module; !text->start && next_module(modules, &module);)
        if (strcmp(module.name, binary->name) == 0)
            text->start = module.text_addr;
    return text->start != 0;
}

static bool list_symbols(const struct binary *binary, int fd, struct error *err)
{
    bool is_core = binary->kind == CODE_KERNEL;
    struct kernel_range text = {.end = UINT64_MAX};
    if (is_core ? !read_core_range(&text) : !read_module_range(binary, &text))
        return error_set(err, ERROR_SYSTEM, "%s is no longer in /proc/kallsyms", binary->name);

    SCOPED_BUFFER lines = {0};
    buffer_append_string(&lines, WIRE_SYMBOLS_MAGIC);
    AUTO_FCLOSE kallsyms = fopen("/proc/kallsyms", "re");
    bool is_written = kallsyms != NULL;
    for (struct kernel_symbol symbol; is_written && next_symbol(kallsyms, &symbol);) {
        if (strchr("tTwW", symbol.type) && symbol.runtime_addr >= text.start &&
            symbol.runtime_addr <= text.end &&
            strcmp(symbol.module, is_core ? "" : binary->name) == 0)
            buffer_printf(&lines, "%" PRIx64 " %c %s\n", symbol.runtime_addr - text.start,
                          symbol.type, symbol.name);
        if (lines.size >= 32 * KIB) {
            is_written = file_write_all(fd, lines.data, lines.size);
            lines.size = 0;
        }
    }
    return (is_written && file_write_all(fd, lines.data, lines.size)) ||
           error_errno(err, "listing the symbols of %s", binary->name);
}

int kernel_open_symbols(const struct binary *binary, struct error *err)
{
    AUTO_CLOSE fd = memfd_create("symbols", MFD_CLOEXEC);
    if (fd < 0)
        error_errno(err, "listing the symbols of %s", binary->name);
    return fd >= 0 && list_symbols(binary, fd, err) ? file_take(&fd) : -1;
}
