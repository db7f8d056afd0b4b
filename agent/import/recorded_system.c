#include "agent/import/recorded_system.h"

#include <link.h>
#include <linux/fs.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define MAX_REMEMBERED_PATHS (1 << 16)
#define MAX_EXAMPLES 5

static bool is_vdso(const struct record_mapping *mapping)
{
    return strcmp(mapping->path, "[vdso]") == 0;
}

void recorded_system_identify(const struct recorded_system *system, struct record_mapping *mapping)
{
    const struct header *header = &system->recording->header;
    if (!mapping->build_id.size && is_vdso(mapping) && mapping->end <= UINT32_MAX)
        mapping->build_id = header_build_id(header, "[vdso32]");
    if (!mapping->build_id.size)
        mapping->build_id = header_build_id(header, mapping->path);
    /* With a build-id or --symfs, a copy of the file is acceptable, so its inode need not match. */
    if (mapping->build_id.size || system->symfs)
        mapping->inode = 0;
}

/* Copies the agent's own vDSO into an unnamed file. The image ends with its section headers. */
static int copy_own_vdso(void)
{
    const ElfW(Ehdr) *image = map_pointer(getauxval(AT_SYSINFO_EHDR));
    AUTO_CLOSE fd = image ? memfd_create("vdso", MFD_CLOEXEC) : -1;
    size_t size = image ? image->e_shoff + (size_t)image->e_shnum * image->e_shentsize : 0;
    return fd >= 0 && file_write_all(fd, image, size) ? file_take(&fd) : -1;
}

/* Opens a binary in the cache of `perf record` and `perf archive`, which has an entry for each path
 * and links to one for each build-id. An entry is a directory, except in old versions of perf,
 * where it is the file itself. */
static int open_cached(const char *root, const struct record_mapping *mapping, bool by_path)
{
    struct binary_id_text hex = binary_id_format(&mapping->build_id);
    AUTO_FREE char *entry =
        by_path ? string_format("%s/.debug/%s/%s", root, mapping->path, hex.text)
                : string_format("%s/.debug/.build-id/%.2s/%s", root, hex.text, hex.text + 2);
    AUTO_FREE char *path = string_format("%s/%s", entry, is_vdso(mapping) ? "vdso" : "elf");
    int fd = file_open_regular(path);
    return fd >= 0 ? fd : file_open_regular(entry);
}

static int find_cached(const struct recorded_system *system, const struct record_mapping *mapping,
                       bool by_path, file_check *check, void *context)
{
    const char *roots[] = {system->symfs, getenv("HOME")};
    for (size_t i = 0; mapping->build_id.size > 0 && i < COUNT_OF(roots); i++) {
        AUTO_CLOSE fd = roots[i] ? open_cached(roots[i], mapping, by_path) : -1;
        if (fd >= 0 && check(context, fd))
            return file_take(&fd);
    }
    return -1;
}

/* If two paths have one build-id, the cache's link for it may lead to the other program. */
static bool is_shared(const struct header *header, const struct binary_id *id)
{
    size_t count = 0;
    ARRAY_EACH (other, header->build_ids)
        count += binary_id_equal(other, id);
    return count > 1;
}

static bool is_newer_than_recording(const struct recorded_system *system, int fd)
{
    struct stat file;
    int64_t written_ns = system->recording->written_ns;
    return written_ns && fstat(fd, &file) == 0 &&
           file.st_mtim.tv_sec * NS_PER_S + file.st_mtim.tv_nsec > written_ns;
}

/* Returns whether fd can be used for a mapping that has no build-id in the recording. */
static bool matches_without_build_id(const struct recorded_system *system,
                                     const struct record_mapping *mapping, int fd)
{
    if (is_vdso(mapping))
        return mapping->end > UINT32_MAX && recorded_kernel_runs_here(system->kernel);
    if (system->symfs)
        return !binary_id_from_build_id(&(struct binary_id){0}, fd);

    /* The inode number is not proof, because numbers are reused and files can be overwritten. */
    struct stat file;
    if (fstat(fd, &file) != 0 || file.st_ino != mapping->inode)
        return false;
    int64_t written_ns = system->recording->written_ns;
    /* perf hard-links files into its cache, which changes their ctime but not their mtime. */
    struct timespec changed = file.st_nlink > 1 ? file.st_mtim : file.st_ctim;
    if (written_ns && changed.tv_sec * NS_PER_S + changed.tv_nsec > written_ns)
        return false;
    long generation = 0;
    return mapping->inode_generation == 0 || ioctl(fd, FS_IOC_GETVERSION, &generation) != 0 ||
           (uint32_t)generation == (uint32_t)mapping->inode_generation;
}

static int open_mapped(struct system *interface, uint32_t tid, const struct record_mapping *mapping,
                       file_check *check, void *context)
{
    (void)tid;
    struct recorded_system *system = CONTAINER_OF(interface, struct recorded_system, interface);
    bool has_id = mapping->build_id.size > 0;
    AUTO_FREE char *path = string_format("%s%s", system->symfs ?: "", mapping->path);
    AUTO_CLOSE fd = is_vdso(mapping) ? copy_own_vdso() : file_open_regular(path);
    /* A program that has been rebuilt since may still have its old build-id. */
    int cached = -1;
    if (!is_vdso(mapping) && is_newer_than_recording(system, fd) &&
        (cached = find_cached(system, mapping, true, check, context)) >= 0)
        return cached;
    if (fd >= 0 && (has_id || matches_without_build_id(system, mapping, fd)) && check(context, fd))
        return file_take(&fd);
    cached = find_cached(system, mapping, true, check, context);
    if (cached < 0 && has_id && !is_shared(&system->recording->header, &mapping->build_id))
        cached = find_cached(system, mapping, false, check, context);
    if (cached >= 0)
        return cached;
    if (fd >= 0 && system->reason_by_path.count < MAX_REMEMBERED_PATHS)
        map_put_pointer(&system->reason_by_path, map_key_of_string(mapping->path),
                        has_id ? "its build-id differs" : "no build-id was recorded to match");
    return -1;
}

static struct binary *find_kernel_code(struct system *interface, uint64_t runtime_addr,
                                       uint64_t *offset)
{
    struct recorded_system *system = CONTAINER_OF(interface, struct recorded_system, interface);
    return recorded_kernel_find(system->kernel, runtime_addr, offset);
}

bool recorded_system_init(struct recorded_system *system, const struct recording *recording,
                          const struct importer_setup *setup, struct error *err)
{
    system->interface.open_mapped = open_mapped;
    system->interface.find_kernel_code = find_kernel_code;
    system->recording = recording;
    system->symfs = setup->source.symfs;
    system->kernel =
        recorded_kernel_create(&recording->header, setup->binaries, setup->source.kallsyms, err);
    if (!system->kernel)
        return false;
    struct stat dir;
    return !system->symfs || (stat(system->symfs, &dir) == 0 && S_ISDIR(dir.st_mode)) ||
           error_set(err, ERROR_INPUT,
                     "--symfs %s is not a directory; give the root that the recorded paths lie in",
                     system->symfs);
}

void recorded_system_deinit(struct recorded_system *system)
{
    recorded_kernel_destroy(system->kernel);
    map_deinit(&system->reason_by_path);
    map_deinit(&system->reported);
    buffer_deinit(&system->examples);
}

void recorded_system_note_missing(struct recorded_system *system, const struct batch *batch)
{
    ARRAY_EACH (held, batch->binaries) {
        const struct binary *binary = *held;
        if (binary_was_announced(binary))
            continue;
        system->misses_kernel_symbols |= binary->kind == CODE_KERNEL;
        /* Only real paths are reported. Stacks often contain pointers into the vDSO without running
         * in it, and --symfs could not supply it anyway. */
        if (binary->kind != CODE_ELF || binary->name[0] != '/' ||
            map_get(&system->reported, binary_id_key(&binary->id)) ||
            system->reported.count == MAX_REMEMBERED_PATHS)
            continue;
        map_put(&system->reported, binary_id_key(&binary->id), true);
        struct map_key path = map_key_of_string(binary->name);
        const char *reason = map_get_pointer(&system->reason_by_path, path) ?: "not found";
        log_debug("not using %s (%s)", binary->name, reason);
        if (system->reported.count <= MAX_EXAMPLES)
            buffer_printf(&system->examples, "%s%s (%s)", system->examples.size ? ", " : "",
                          binary->name, reason);
    }
}

void recorded_system_report(struct recorded_system *system)
{
    size_t count = system->reported.count;
    if (count > 0)
        log_warning("%zu of the recording's binaries could not be used: %s%s; unless the collector "
                    "has them, their frames read module+0xOFFSET; --symfs DIR says where they are",
                    count, buffer_string(&system->examples), count > MAX_EXAMPLES ? ", ..." : "");
    if (system->misses_kernel_symbols)
        log_warning("the recorded kernel's symbols are not at hand; --kallsyms FILE supplies them");
}
