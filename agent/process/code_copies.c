/* If a process moved its code before the agent started, nothing records which file the code came
 * from. But the file's other segments are still mapped next to the copy, and the file's program
 * headers tell where its code belongs relative to them. The main program is found even if all its
 * segments were moved, because the kernel remembers where its code starts. */
#include "agent/process/code_copies.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/process/procfs.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/wire/elf_headers.h"

#define PAGE_BYTES (4 * KIB) /* The unit of comparison, which is the smallest size of a page. */
/* A range is dismissed after this many pages, spread evenly, have differed from the file. Otherwise
 * at most MOST_PAGES are compared, and those between two equal pages are taken to be equal. */
#define FIRST_PAGES 16
#define MOST_PAGES 2048
/* How many mappings away from a copy the rest of its file may be, and the widest gap on the way. */
#define MAX_NEIGHBOR_STEPS 4
#define MAX_NEIGHBOR_GAP (2 * MIB)

/* A range of a process's memory, and the part of a file that it may be a copy of. */
struct comparison {
    int memory_fd;
    struct file_part file;
    uint64_t start, end, file_offset;
    bool was_readable; /* At least one page of the memory could be read. */
};

static bool is_same_page(struct comparison *comparison, uint64_t page_addr)
{
    uint64_t start = MAX(page_addr, comparison->start);
    size_t size = MIN(page_addr + PAGE_BYTES, comparison->end) - start;
    uint8_t in_memory[PAGE_BYTES], in_file[PAGE_BYTES];
    if (!file_read_at(comparison->memory_fd, in_memory, size, start))
        return false;
    comparison->was_readable = true;
    bool is_blank = in_memory[0] == 0 && memcmp(in_memory, in_memory + 1, size - 1) == 0;
    return !is_blank &&
           file_part_read(comparison->file, in_file, size,
                          comparison->file_offset + (start - comparison->start)) &&
           memcmp(in_memory, in_file, size) == 0;
}

/* Compares up to most_pages pages, including the first and the last, and appends the equal runs. */
static void compare_pages(struct comparison *comparison, uint64_t most_pages,
                          struct address_ranges *out)
{
    uint64_t first = comparison->start / PAGE_BYTES, last = (comparison->end - 1) / PAGE_BYTES;
    uint64_t count = MIN(last - first + 1, most_pages);
    bool is_in_run = false;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t page_addr = (first + (last - first) * i / MAX(count - 1, 1)) * PAGE_BYTES;
        bool is_same = is_same_page(comparison, page_addr);
        if (is_same && !is_in_run)
            ARRAY_PUSH(out->list, (struct address_range){.start = page_addr});
        if (is_same)
            out->list.items[out->list.count - 1].end = page_addr + PAGE_BYTES;
        is_in_run = is_same;
    }
}

static bool is_code(const Elf64_Phdr *segment)
{
    return segment->p_type == PT_LOAD && (segment->p_flags & PF_X);
}

/* Compares the part of a mapping that holds a segment, and appends the equal ranges. The bytes
 * around the segment need not have been copied. Returns false if the memory cannot be read. */
static bool compare_segment(uint32_t tid, const struct record_mapping *original,
                            struct file_part file, const Elf64_Phdr *segment,
                            struct address_ranges *out)
{
    uint64_t from = MAX(original->file_offset, segment->p_offset);
    uint64_t to = MIN(original->file_offset + (original->end - original->start),
                      segment->p_offset + segment->p_filesz);
    uint64_t start = original->start + (from - original->file_offset);
    if (!is_code(segment) || from >= to || start >= original->end)
        return true;
    /* Unlike process_vm_readv, this file never waits for a process that handles its own faults. */
    AUTO_FREE char *path = string_format("/proc/%u/mem", tid);
    AUTO_CLOSE memory_fd = open(path, O_RDONLY | O_CLOEXEC);
    struct comparison comparison = {memory_fd, file, start, start + (to - from), from};
    size_t known_count = out->list.count;
    compare_pages(&comparison, FIRST_PAGES, out);
    if (out->list.count > known_count) {
        out->list.count = known_count;
        compare_pages(&comparison, MOST_PAGES, out);
    }
    return comparison.was_readable;
}

/* Returns whether a line of /proc/PID/maps can be a copy. The kernel shows a memfd, shared memory
 * and anonymous huge pages as deleted files. */
static bool may_be_copy(const struct record_mapping *mapping)
{
    return (mapping->inode == 0 || mapping->is_deleted) && strcmp(mapping->path, "[vdso]") != 0;
}

/* Returns whether the ranges still lie in a copy. Equal bytes prove nothing if the process has
 * loaded the file at that address again. */
static bool are_still_copies(uint32_t tid, const struct address_ranges *ranges)
{
    SCOPED(proc_maps) maps = {0};
    proc_maps_read(&maps, tid, false);
    ARRAY_EACH (mapping, maps.list)
        ARRAY_EACH (range, ranges->list)
            if (mapping->start < range->end && range->start < mapping->end && !may_be_copy(mapping))
                return false;
    return true;
}

bool code_copies_compare(uint32_t tid, const struct record_mapping *original, struct file_part file,
                         struct address_ranges *out)
{
    AUTO_FREE char *path = string_format("/proc/%u/root%s", tid, original->path);
    AUTO_CLOSE by_path = file.fd < 0 ? file_open_regular(path) : -1;
    if (file.fd < 0)
        file = file_part_whole(by_path);
    SCOPED(elf_headers) headers = {0};
    if (!elf_headers_read(&headers, file))
        return false;
    ARRAY_EACH (segment, headers.segments)
        if (!compare_segment(tid, original, file, segment, out))
            return false;
    return out->list.count == 0 || are_still_copies(tid, out);
}

void code_copies_list_anonymous(uint32_t tid, struct address_ranges *out)
{
    SCOPED(proc_maps) maps = {0};
    proc_maps_read(&maps, tid, false);
    /* Other deleted files are left out, because most are libraries that have been upgraded. */
    ARRAY_EACH (mapping, maps.list)
        if (may_be_copy(mapping) &&
            (mapping->inode == 0 || text_starts_with(mapping->path, "/memfd:") ||
             strcmp(mapping->path, "/dev/zero") == 0 ||
             strcmp(mapping->path, "/anon_hugepage") == 0))
            ARRAY_PUSH(out->list, (struct address_range){mapping->start, mapping->end});
}

/* A search for the originals of one process's copies. */
struct search {
    struct file_finder *finder;
    uint32_t tid;
    const struct record_mapping *copy; /* The mapping that is being examined. */
    struct proc_maps *found;
};

/* Adds what the copy holds of a file's code, given the difference between the file's runtime and
 * ELF addresses. If is_certain is set, memory that cannot be read is taken to be equal. */
static void try_file(const struct search *search, struct record_mapping file, int fd,
                     const struct elf_headers *headers, uint64_t bias, bool is_certain)
{
    ARRAY_EACH (segment, headers->segments) {
        uint64_t start = bias + segment->p_vaddr;
        file.start = MAX(search->copy->start, start);
        file.end = MIN(search->copy->end, start + segment->p_filesz);
        file.file_offset = segment->p_offset + (file.start - start);
        if (!is_code(segment) || file.start >= file.end)
            continue;
        SCOPED(address_ranges) equal = {0};
        if (!compare_segment(search->tid, &file, file_part_whole(fd), segment, &equal) &&
            is_certain)
            ARRAY_PUSH(equal.list, (struct address_range){file.start, file.end});
        ARRAY_EACH (range, equal.list) {
            struct record_mapping original = file;
            original.start = range->start;
            original.end = range->end;
            original.file_offset += range->start - file.start;
            proc_maps_add(search->found, original);
        }
    }
}

static bool read_headers(void *context, int fd)
{
    return elf_headers_read(context, file_part_whole(fd));
}

static void try_neighbor(const struct search *search, const struct record_mapping *neighbor)
{
    SCOPED(elf_headers) headers = {0};
    AUTO_CLOSE fd = file_finder_open(search->finder, search->tid, neighbor, read_headers, &headers);
    /* Segments can share a page of the file, so the neighbor may belong to any of several. */
    uint64_t page_mask = (uint64_t)getpagesize() - 1;
    size_t known_count = search->found->list.count;
    ARRAY_EACH (segment, headers.segments) {
        if (segment->p_type != PT_LOAD ||
            neighbor->file_offset < (segment->p_offset & ~page_mask) ||
            neighbor->file_offset >= segment->p_offset + segment->p_filesz ||
            search->found->list.count > known_count)
            continue;
        uint64_t elf_addr = segment->p_vaddr - segment->p_offset + neighbor->file_offset;
        try_file(search, *neighbor, fd, &headers, neighbor->start - elf_addr, false);
    }
}

/* Tries the files that are mapped close to the copy. direction is 1 or -1. */
static void try_neighbors(const struct search *search, const struct proc_maps *all,
                          ptrdiff_t direction)
{
    const struct record_mapping *copy = search->copy, *near = copy;
    const struct record_mapping *last = all->list.items + (direction > 0 ? all->list.count - 1 : 0);
    for (int step = 0; step < MAX_NEIGHBOR_STEPS && near != last; step++, near += direction) {
        const struct record_mapping *far = near + direction;
        uint64_t gap = direction > 0 ? far->start - near->end : near->start - far->end;
        bool is_same_file = far->inode && far->inode == copy->inode && far->device == copy->device;
        if (gap > MAX_NEIGHBOR_GAP || is_same_file)
            return;
        if (far->inode)
            try_neighbor(search, far);
        if (!may_be_copy(far))
            return;
    }
}

static void try_program(const struct search *search, const char *exe, uint64_t code_start)
{
    AUTO_FREE char *path = string_format("/proc/%u/exe", search->tid);
    AUTO_CLOSE fd = file_open_regular(path);
    SCOPED(elf_headers) headers = {0};
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0 || !elf_headers_read(&headers, file_part_whole(fd)))
        return;
    struct record_mapping file = {
        .device = mapped_file_device(status.st_dev), .inode = status.st_ino, .path = exe};
    ARRAY_EACH (segment, headers.segments) {
        if (is_code(segment)) {
            try_file(search, file, fd, &headers, code_start - segment->p_vaddr, true);
            return;
        }
    }
}

/* A copy that starts with the ELF header would otherwise pass for the whole binary. */
static void make_anonymous(struct proc_maps *code, uint64_t start)
{
    ARRAY_EACH (mapping, code->list) {
        if (mapping->start == start && may_be_copy(mapping)) {
            free((char *)mapping->path);
            mapping->path = string_copy("");
            return;
        }
    }
}

void code_copies_add_originals(struct file_finder *finder, uint32_t tid, const char *exe,
                               struct proc_maps *code)
{
    bool has_candidates = false;
    ARRAY_EACH (mapping, code->list)
        has_candidates |= may_be_copy(mapping);
    if (!has_candidates)
        return;
    SCOPED(proc_maps) all = {0};
    proc_maps_read(&all, tid, true);
    struct address_range program = {0};
    if (exe)
        procfs_read_code_range(tid, &program.start, &program.end);
    ARRAY_EACH (copy, all.list) {
        if (!copy->is_executable || !may_be_copy(copy) || (exe && strcmp(copy->path, exe) == 0))
            continue;
        struct search search = {finder, tid, copy, code};
        size_t known_count = code->list.count;
        if (copy->start < program.end && program.start < copy->end)
            try_program(&search, exe, program.start);
        for (ptrdiff_t side = -1; side <= 1 && code->list.count == known_count; side += 2)
            try_neighbors(&search, &all, side);
        if (code->list.count > known_count)
            make_anonymous(code, copy->start);
    }
}
