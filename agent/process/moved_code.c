/* To get huge pages for their code, some programs copy it to anonymous memory, a memfd or a deleted
 * file, and map the copy at the code's own address. The kernel reports that as a new mapping, which
 * covers the binary's. But it does not report munmap, so JIT code that reuses the addresses of an
 * unloaded library looks just the same. Only the bytes can tell the two apart.
 *
 * So covered code loses its binary, and gets it back where the memory equals the file. A program
 * may map the memory first and fill it afterwards, so the comparison is repeated for some seconds.
 *
 * The kernel does not report mremap either, but it has reported the executable memory that is
 * moved. So for some seconds after such a report, a process that is sampled has its list of
 * mappings read.
 *
 * The memory cannot be read in a recording, after the process has exited, or without privilege. Two
 * cases are still clear then. A main program is never unloaded, so what covers its code is taken to
 * be a copy. The same holds for a hole in the middle of a binary's code, in the list of mappings
 * that perf makes for a process that is already running. */
#include "agent/process/moved_code.h"

#include "shared/base/clock.h"
#include "shared/base/files.h"

#define MAX_COVERED 256
/* The delay between comparisons doubles from the first of these to the second. */
#define FIRST_DELAY_NS ((uint64_t)(2 * NS_PER_MS))
#define LAST_DELAY_NS ((uint64_t)(5 * NS_PER_S))
#define FIRST_REMAP_DELAY_NS ((uint64_t)(40 * NS_PER_MS))

/* A part of a binary's mapping that has been covered by what may be a copy of it. */
struct covered_code {
    struct process *process;
    uint32_t tid;
    struct mapping original; /* Holds a reference to its binary. */
    uint64_t due_ns;
    uint64_t delay_ns; /* 0 until the first comparison. */
};

static void remove_covered(struct moved_code *moved, size_t index)
{
    binary_release(moved->covered.items[index].original.binary);
    moved->covered.items[index] = moved->covered.items[--moved->covered.count];
}

/* When the list is full, the entry that has been compared most often makes room. */
static void add_covered(struct moved_code *moved, struct covered_code code)
{
    binary_hold(code.original.binary);
    if (moved->covered.count == MAX_COVERED) {
        size_t oldest = 0;
        for (size_t i = 1; i < MAX_COVERED; i++)
            if (moved->covered.items[i].delay_ns > moved->covered.items[oldest].delay_ns)
                oldest = i;
        remove_covered(moved, oldest);
    }
    ARRAY_PUSH(moved->covered, code);
}

void moved_code_deinit(struct moved_code *moved)
{
    while (moved->covered.count > 0)
        remove_covered(moved, 0);
    ARRAY_FREE(moved->covered);
}

static struct mapping part_of(const struct mapping *whole, uint64_t start, uint64_t end)
{
    struct mapping part = *whole;
    part.start = MAX(start, whole->start);
    part.end = MIN(end, whole->end);
    part.file_offset += part.start - whole->start;
    return part;
}

/* Returns false if the memory cannot be compared with the file. */
static bool find_equal_ranges(struct moved_code *moved, const struct covered_code *code,
                              struct address_ranges *equal)
{
    const struct mapping *original = &code->original;
    struct record_mapping place = {original->start, original->end, original->file_offset,
                                   .path = original->binary->name};
    if (!moved->system->find_copied_code)
        return false;
    SCOPED(file_part) file = binaries_open(moved->binaries, original->binary, &(struct error){0});
    if (moved->system->find_copied_code(code->tid, &place, file, equal))
        return true;
    /* The thread that made the mapping may have exited. */
    equal->list.count = 0;
    return code->tid != code->process->pid &&
           moved->system->find_copied_code(code->process->pid, &place, file, equal);
}

/* Gives the binary back to the parts that are a copy of it. Returns whether that is final. */
static bool restore_copies(struct moved_code *moved, const struct covered_code *code)
{
    struct process *process = code->process;
    SCOPED(address_ranges) equal = {0};
    if (!find_equal_ranges(moved, code, &equal)) {
        if (code->delay_ns == 0 && code->original.binary == process->program)
            mappings_add(&process->mappings, &code->original);
        return true;
    }
    uint64_t equal_bytes = 0;
    ARRAY_EACH (range, equal.list) {
        struct mapping part = part_of(&code->original, range->start, range->end);
        mappings_add(&process->mappings, &part);
        equal_bytes += part.end - part.start;
    }
    return equal_bytes == code->original.end - code->original.start;
}

void moved_code_advance(struct moved_code *moved, uint64_t now_ns)
{
    for (size_t i = moved->covered.count; i-- > 0;) {
        struct covered_code *code = &moved->covered.items[i];
        if (code->due_ns > now_ns)
            continue;
        bool is_final = restore_copies(moved, code) || code->delay_ns >= LAST_DELAY_NS;
        code->delay_ns = MAX(2 * code->delay_ns, FIRST_DELAY_NS);
        code->due_ns = now_ns + code->delay_ns;
        if (is_final)
            remove_covered(moved, i);
    }
}

uint64_t moved_code_due_ns(const struct moved_code *moved)
{
    uint64_t due_ns = UINT64_MAX;
    ARRAY_EACH (code, moved->covered)
        due_ns = MIN(due_ns, code->due_ns);
    return due_ns;
}

/* Returns whether a new mapping can be a copy of the binary that it covers. If it is a deleted ELF
 * file, it is more likely another library. A copy is one only if it includes the file's header. */
static bool may_be_copy(const struct process *process, const struct record_mapping *record,
                        const struct mapping *added, const struct binary *covered)
{
    return covered != added->binary &&
           (!added->binary ||
            (record->is_deleted && (added->file_offset == 0 || covered == process->program)));
}

/* Gives a binary the anonymous memory between the mapping that was just added and its earlier part.
 */
static void fill_hole_before(struct process *process, const struct mapping *added)
{
    const struct mapping *hole = mappings_find(process->mappings, added->start - 1);
    const struct mapping *before = hole ? mappings_find(process->mappings, hole->start - 1) : NULL;
    if (!before || hole->binary || before->binary != added->binary ||
        before->start - before->file_offset != added->start - added->file_offset)
        return;
    struct mapping whole = *before;
    whole.end = added->end;
    mappings_add(&process->mappings, &whole);
}

static void add_mapping(struct moved_code *moved, struct process *process, uint32_t tid,
                        const struct record_mapping *record, const struct mapping *added)
{
    /* A program that has filled its copy usually protects it, which causes another record. */
    for (size_t i = moved->covered.count; i-- > 0;) {
        struct covered_code *code = &moved->covered.items[i];
        if (code->process != process || code->original.start >= added->end ||
            added->start >= code->original.end)
            continue;
        code->due_ns = MIN(code->due_ns, record->time_ns);
        if (!may_be_copy(process, record, added, code->original.binary))
            remove_covered(moved, i);
    }
    for (const struct mapping *old = mappings_from(process->mappings, added->start);
         old && old->start < added->end; old = mappings_from(process->mappings, old->end))
        if (old->binary && may_be_copy(process, record, added, old->binary))
            add_covered(
                moved, (struct covered_code){process, tid, part_of(old, added->start, added->end)});
    mappings_add(&process->mappings, added);
    if (record->time_ns == 0 && added->binary)
        fill_hole_before(process, added);
    moved_code_advance(moved, record->time_ns);
}

void moved_code_add_mapping(struct moved_code *moved, struct process *process, uint32_t tid,
                            const struct record_mapping *record, const struct mapping *added)
{
    add_mapping(moved, process, tid, record, added);
    struct remap_watch *watch = &process->remaps;
    if (added->binary || !moved->system->list_anonymous_code)
        return;
    watch->until_ns = record->time_ns + LAST_DELAY_NS;
    if (watch->due_ns == 0) {
        watch->due_ns = record->time_ns;
        watch->delay_ns = FIRST_REMAP_DELAY_NS;
    }
}

bool moved_code_covers_binary(const struct process *process, uint64_t start, uint64_t end)
{
    for (const struct mapping *old = mappings_from(process->mappings, start);
         old && old->start < end; old = mappings_from(process->mappings, old->end))
        if (old->binary)
            return true;
    return false;
}

void moved_code_find_remaps(struct moved_code *moved, struct process *process, uint32_t tid,
                            uint64_t now_ns)
{
    struct remap_watch *watch = &process->remaps;
    watch->due_ns = now_ns < watch->until_ns ? now_ns + watch->delay_ns : 0;
    watch->delay_ns = MIN(2 * watch->delay_ns, LAST_DELAY_NS);

    SCOPED(address_ranges) anonymous = {0};
    SCOPED(address_ranges) covering = {0};
    moved->system->list_anonymous_code(tid, &anonymous);
    ARRAY_EACH (range, anonymous.list)
        if (moved_code_covers_binary(process, range->start, range->end))
            ARRAY_PUSH(covering.list, *range);
    if (covering.list.count == 0)
        return;
    /* A true copy is found at every look, but is compared only once. */
    uint64_t hash =
        map_key_of_bytes(covering.list.items, covering.list.count * sizeof *covering.list.items)
            .low;
    if (hash == watch->seen_hash)
        return;
    watch->seen_hash = hash;
    ARRAY_EACH (range, covering.list)
        add_mapping(moved, process, tid, &(struct record_mapping){.time_ns = now_ns},
                    &(struct mapping){range->start, range->end});
}

void moved_code_fork(struct moved_code *moved, const struct process *parent, struct process *child)
{
    child->remaps = parent->remaps;
    for (size_t i = moved->covered.count; i-- > 0 && moved->covered.count < MAX_COVERED;) {
        struct covered_code code = moved->covered.items[i];
        if (code.process != parent)
            continue;
        code.process = child;
        code.tid = child->pid;
        add_covered(moved, code);
    }
}

void moved_code_forget(struct moved_code *moved, const struct process *process)
{
    for (size_t i = moved->covered.count; i-- > 0;)
        if (moved->covered.items[i].process == process)
            remove_covered(moved, i);
}
