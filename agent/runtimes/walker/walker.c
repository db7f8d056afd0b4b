/* Loads the walker's BPF program, and serves its tables and its ring. */
#include "agent/runtimes/walker.h"

#include <bpf/bpf.h>
#include <ctype.h>

#include "agent/runtimes/walker/objects.h"
#include "agent/runtimes/walker/task_layout.h"
#include "shared/base/files.h"

#define SPARE_CPUS 16

struct walker {
    struct bpf_object *object;
    struct ring_buffer *ring;
    struct walker_settings settings;
    int targets_fd;
    walk_visitor *visit;
    void *context;
};
DEFINE_OWNED(walker)

static struct bpf_map *table(const struct walker *walker, const char *name)
{
    return bpf_object__find_map_by_name(walker->object, name);
}

static void write_settings(const struct walker *walker)
{
    bpf_map_update_elem(bpf_map__fd(table(walker, "settings")), &(uint32_t){0}, &walker->settings,
                        BPF_ANY);
}

static int take_record(void *context, void *bytes, size_t size)
{
    struct walker *walker = context;
    walker->visit(walker->context, cursor_over(bytes, size));
    return 0;
}

/* Returns how many CPUs get scratch space, or 0. A small virtual machine can have hundreds of
 * possible CPUs, so there is room only for some more than are present. */
static uint32_t count_cpus(void)
{
    int possible = libbpf_num_possible_cpus();
    AUTO_FREE char *present = file_read_line("/sys/devices/system/cpu/present");
    if (possible <= 0 || !present)
        return (uint32_t)MAX(possible, 0);
    const char *last = present + strlen(present);
    while (last > present && isdigit((unsigned char)last[-1]))
        last--;
    return (uint32_t)MIN(strtol(last, NULL, 10) + 1 + SPARE_CPUS, possible);
}

struct walker *walker_create(size_t ring_bytes, uint64_t seed, walk_visitor *visit, void *context,
                             struct error *err)
{
    OWNED(walker) walker = NEW(struct walker);
    *walker = (struct walker){
        .settings = {.seed = seed, .wake_bytes = ring_bytes / 4, .full_bytes = ring_bytes / 8 * 7},
        .visit = visit,
        .context = context};
    if (!task_layout_find(&walker->settings.task, err))
        return NULL;
    walker->object = bpf_object_create(BPF_SOURCE_WALKER, err);
    if (!walker->object)
        return NULL;
    uint32_t cpu_count = count_cpus();
    if (cpu_count == 0) {
        error_errno(err, "reading /sys/devices/system/cpu/possible");
        return NULL;
    }
    bpf_map__set_max_entries(table(walker, "scratches"), cpu_count);
    bpf_map__set_max_entries(table(walker, "records"), (uint32_t)ring_bytes);
    if (!bpf_object_load_all(walker->object, err))
        return NULL;
    walker->ring =
        ring_buffer__new(bpf_map__fd(table(walker, "records")), take_record, walker, NULL);
    if (!walker->ring) {
        error_errno(err, "mapping the buffer of the BPF program");
        return NULL;
    }
    walker->targets_fd = bpf_map__fd(table(walker, "targets"));
    write_settings(walker);
    return TAKE(walker);
}

void walker_destroy(struct walker *walker)
{
    if (!walker)
        return;
    ring_buffer__free(walker->ring);
    bpf_object_destroy(walker->object);
    free(walker);
}

int walker_program_fd(const struct walker *walker)
{
    return bpf_program__fd(bpf_object__next_program(walker->object, NULL));
}

int walker_poll_fd(const struct walker *walker)
{
    return ring_buffer__epoll_fd(walker->ring);
}

void walker_read(struct walker *walker)
{
    ring_buffer__consume(walker->ring);
}

bool walker_set_target(struct walker *walker, uint32_t pid, unsigned slot,
                       const struct walk_target *target)
{
    uint64_t key = target_key(pid, slot);
    if (target)
        return bpf_map_update_elem(walker->targets_fd, &key, target, BPF_ANY) == 0;
    bpf_map_delete_elem(walker->targets_fd, &key);
    return true;
}

void walker_forget_functions(struct walker *walker)
{
    walker->settings.generation++;
    write_settings(walker);
}
