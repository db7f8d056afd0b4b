/* unwind_oracle [AGENT OPTIONS] -- COMMAND...
 *
 * Samples a command, and unwinds each sample in two independent ways so that a test can compare
 * them. The agent's pipeline scrubs the samples into the files N.batch, for a collector to unwind.
 * libdwfl unwinds each sample's raw registers and stack, and writes one line to the file
 * "expected", with tabs between the fields:
 *
 *     NUMBER  whole|cut|start  PATH  OFFSET  PATH  OFFSET ...
 *
 * "cut" means that the stack continues beyond the copy. "start" means that libdwfl stopped for
 * another reason, so only the start of the stack is known. Each sample's thread is renamed to its
 * NUMBER, by which the test finds the sample in the database. The two ways share only the record
 * parser. This tool supports only x86-64. */
#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "agent/main/config.h"
#include "agent/perf/command.h"
#include "agent/perf/sampler.h"
#include "agent/process/live_system.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

struct saved_record {
    uint64_t time_ns; /* Must be first, because sorted_compare sorts by it. */
    struct record record;
    void *bytes; /* The record points into these bytes. */
};

struct recording {
    ARRAY(struct saved_record) records;
};

struct space {
    uint32_t pid;
    ARRAY(struct record_mapping) mappings;
    Dwfl *dwfl; /* NULL if the mappings have changed since it was created. */
};

struct oracle {
    ARRAY(struct space) spaces;
    FILE *out;

    /* These fields describe the sample that is being unwound. */
    const struct space *space;
    const struct record_sample *sample;
    uint64_t sp;
    bool read_below_copy, read_beyond_copy, is_at_outermost;
    struct buffer frames;
};

static void require(bool condition, const char *what)
{
    if (!condition) {
        log_error("%s", what);
        exit(1);
    }
}

static void write_file(const char *path, const void *bytes, size_t size)
{
    AUTO_CLOSE fd = creat(path, 0644);
    require(fd >= 0 && file_write_all(fd, bytes, size), "cannot write to the current directory");
}

/* Saves a copy of the record, without the unused part of its stack copy. */
static void save_record(struct recording *recording, const struct stream *stream,
                        struct cursor bytes)
{
    struct record record;
    uint8_t *copy = memory_copy(bytes.at, bytes.left);
    require(record_parse(&stream->attr, cursor_over(copy, bytes.left), &record), "a bad record");
    require(stream->event || record.type != PERF_RECORD_LOST, "mappings were lost");
    if (record.type == PERF_RECORD_SAMPLE && record.sample.stack.left > 0) {
        struct record_sample *sample = &record.sample;
        size_t registers_at = (size_t)(sample->registers.at - copy);
        size_t chain_at = (size_t)(sample->chain.at - copy);
        size_t stack_at = (size_t)(sample->stack.at - copy);
        uint8_t *trimmed = memory_copy(copy, stack_at + sample->stack.left);
        sample->registers.at = trimmed + registers_at;
        sample->chain.at = trimmed + chain_at;
        sample->stack.at = trimmed + stack_at;
        free(copy);
        copy = trimmed;
    }
    ARRAY_PUSH(recording->records, (struct saved_record){record.time_ns, record, copy});
}

static void record_command(struct config *config, struct recording *recording)
{
    struct error err;
    struct command command = {0};
    struct perf_features features;
    SCOPED(streams) streams = {0};
    require(perf_probe(&features, &err) && command_fork(&command, config->command, &err), err.text);
    ARRAY_PUSH(config->target.pids.list, (uint32_t)command.pid);
    config->plan.events.items[0].attr.exclude_kernel = !features.kernel_samples;
    require(streams_open(&streams, &config->plan, &config->target, &features, &err) &&
                command_release(&command, &err),
            err.text);

    SCOPED_BUFFER scratch = {0};
    for (bool has_ended = false; !has_ended; usleep(5000)) {
        has_ended = command_reap(&command);
        ARRAY_EACH (stream, streams.all) {
            ARRAY_EACH (ring, stream->rings) {
                for (ring_snapshot(ring); !ring_is_empty(ring);) {
                    struct cursor bytes = ring_front(ring, &scratch);
                    save_record(recording, stream, bytes);
                    ring_pop(ring, bytes);
                }
            }
        }
    }
    command_deinit(&command);
    ARRAY_SORT(recording->records, sorted_compare);
}

static struct space *space_of(struct oracle *oracle, uint32_t pid)
{
    ARRAY_EACH (space, oracle->spaces)
        if (space->pid == pid)
            return space;
    ARRAY_PUSH(oracle->spaces, (struct space){pid});
    return &oracle->spaces.items[oracle->spaces.count - 1];
}

static void follow_change(struct oracle *oracle, const struct record *record)
{
    bool is_fork = record->type == PERF_RECORD_FORK && record->pid != record->parent.pid;
    bool is_exec = record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC;
    if (!is_fork && !is_exec && record->type != PERF_RECORD_MMAP)
        return;
    struct space parent = is_fork ? *space_of(oracle, record->parent.pid) : (struct space){0};
    struct space *space = space_of(oracle, record->pid);
    dwfl_end(TAKE(space->dwfl));
    if (record->type != PERF_RECORD_MMAP)
        space->mappings.count = 0;
    else if (record->mapping.is_executable)
        ARRAY_PUSH(space->mappings, record->mapping);
    ARRAY_EACH (mapping, parent.mappings)
        ARRAY_PUSH(space->mappings, *mapping);
}

static void report_mapping(Dwfl *dwfl, const struct record_mapping *mapping)
{
    /* Every 64-bit process has the same vDSO, so this tool saves its own as the file. */
    if (strcmp(mapping->path, "[vdso]") == 0 && access(mapping->path, F_OK) != 0)
        write_file(mapping->path, (void *)getauxval(AT_SYSINFO_EHDR),
                   mapping->end - mapping->start);
    AUTO_CLOSE fd = open(mapping->path, O_RDONLY | O_CLOEXEC);
    Elf *elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
    GElf_Phdr segment;
    for (int i = 0; elf && gelf_getphdr(elf, i, &segment); i++) {
        if (segment.p_type == PT_LOAD && segment.p_flags & PF_X) {
            uint64_t elf_addr = segment.p_vaddr - segment.p_offset + mapping->file_offset;
            dwfl_report_elf(dwfl, mapping->path, mapping->path, -1, mapping->start - elf_addr,
                            true);
            break;
        }
    }
    elf_end(elf);
}

static pid_t next_thread(Dwfl *dwfl, void *oracle, void **thread)
{
    (void)dwfl;
    if (*thread)
        return 0;
    *thread = oracle;
    return 1;
}

static bool read_memory(Dwfl *dwfl, Dwarf_Addr runtime_addr, Dwarf_Word *word, void *context)
{
    (void)dwfl;
    struct oracle *oracle = context;
    /* In an epilogue, libdwfl reads already popped registers from below sp, outside the copy. */
    oracle->read_below_copy |= runtime_addr < oracle->sp;
    struct cursor bytes = cursor_from(oracle->sample->stack, runtime_addr - oracle->sp);
    *word = cursor_u64(&bytes);
    oracle->read_beyond_copy |= bytes.failed && runtime_addr >= oracle->sp;
    return !bytes.failed;
}

static bool set_registers(Dwfl_Thread *thread, void *context)
{
    /* Maps DWARF numbers to perf's order, which is ax bx cx dx si di bp sp ip r8 ... r15. */
    static const uint8_t places[] = {0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 8};
    struct oracle *oracle = context;
    Dwarf_Word values[COUNT_OF(places)];
    if (oracle->sample->registers.left != sizeof values)
        return false;
    for (size_t i = 0; i < COUNT_OF(places); i++)
        memcpy(&values[i], oracle->sample->registers.at + places[i] * sizeof *values,
               sizeof *values);
    oracle->sp = values[7];
    return dwfl_thread_state_registers(thread, 0, COUNT_OF(values), values);
}

static int find_no_debuginfo(Dwfl_Module *module, void **data, const char *name, Dwarf_Addr base,
                             const char *file, const char *link, GElf_Word crc, char **found)
{
    (void)module, (void)data, (void)name, (void)base, (void)file, (void)link, (void)crc;
    (void)found;
    return -1;
}

static Dwfl *attach(struct oracle *oracle, const struct space *space)
{
    static const Dwfl_Callbacks callbacks = {.find_debuginfo = find_no_debuginfo};
    static const Dwfl_Thread_Callbacks thread_callbacks = {.next_thread = next_thread,
                                                           .memory_read = read_memory,
                                                           .set_initial_registers = set_registers};
    Dwfl *dwfl = dwfl_begin(&callbacks);
    ARRAY_EACH (mapping, space->mappings)
        report_mapping(dwfl, mapping);
    dwfl_report_end(dwfl, NULL, NULL);
    dwfl_attach_state(dwfl, NULL, 1, &thread_callbacks, oracle); /* Fails if nothing is mapped. */
    return dwfl;
}

static bool has_cfi(Dwfl *dwfl, bool *is_outermost, uint64_t runtime_addr)
{
    Dwarf_Addr bias = 0;
    Dwarf_CFI *cfi = dwfl_module_eh_cfi(dwfl_addrmodule(dwfl, runtime_addr), &bias);
    AUTO_FREE Dwarf_Frame *frame = NULL;
    if (!cfi || dwarf_cfi_addrframe(cfi, runtime_addr - bias, &frame) != 0)
        return false;
    Dwarf_Op room[3], *operations;
    size_t count;
    int return_column = dwarf_frame_info(frame, NULL, NULL, NULL);
    *is_outermost = dwarf_frame_register(frame, return_column, room, &operations, &count) == 0 &&
                    count == 0 && operations == room;
    return true;
}

static int note_frame(Dwfl_Frame *frame, void *context)
{
    struct oracle *oracle = context;
    Dwarf_Addr pc;
    bool is_interrupted;
    if (!dwfl_frame_pc(frame, &pc, &is_interrupted))
        return DWARF_CB_ABORT;
    for (size_t i = oracle->space->mappings.count; i-- > 0;) {
        const struct record_mapping *mapping = &oracle->space->mappings.items[i];
        if (mapping->start <= pc && pc < mapping->end) {
            buffer_printf(&oracle->frames, "\t%s\t%" PRIu64, mapping->path,
                          pc - mapping->start + mapping->file_offset);
            /* Without CFI, libdwfl follows the frame pointer unchecked, so the oracle stops. */
            return has_cfi(oracle->space->dwfl, &oracle->is_at_outermost, pc - !is_interrupted)
                       ? DWARF_CB_OK
                       : DWARF_CB_ABORT;
        }
    }
    return DWARF_CB_ABORT;
}

static void unwind(struct oracle *oracle, const char *number, const struct record *record)
{
    struct space *space = space_of(oracle, record->pid);
    if (!space->dwfl)
        space->dwfl = attach(oracle, space);
    oracle->space = space;
    oracle->sample = &record->sample;
    oracle->read_below_copy = oracle->read_beyond_copy = false;
    oracle->frames.size = 0;
    int status = dwfl_getthread_frames(space->dwfl, 1, note_frame, oracle);
    /* Success does not prove that the stack is whole: libdwfl also reports success when it stops
     * because it has lost rbx, as happens in the dynamic linker. */
    bool is_reliable = status == 0 && !oracle->read_below_copy;
    const char *extent = "start";
    if (is_reliable && oracle->read_beyond_copy)
        extent = "cut";
    else if (is_reliable && oracle->is_at_outermost)
        extent = "whole";
    fprintf(oracle->out, "%s\t%s%s\n", number, extent, buffer_string(&oracle->frames));
}

static void oracle_deinit(struct oracle *oracle)
{
    ARRAY_EACH (space, oracle->spaces) {
        dwfl_end(space->dwfl);
        ARRAY_FREE(space->mappings);
    }
    ARRAY_FREE(oracle->spaces);
    buffer_deinit(&oracle->frames);
    file_close_stream(&oracle->out);
}

static void write_batch(void *context, struct batch *batch)
{
    size_t *count = context;
    AUTO_FREE char *path = string_format("%zu.batch", ++*count);
    write_file(path, batch->body.data, batch->body.size);
    batch_destroy(batch);
}

static void replay(const struct config *config, const struct recording *recording)
{
    size_t batch_count = 0, sample_count = 0;
    SCOPED(oracle) oracle = {.out = fopen("expected", "we")};
    require(oracle.out && recording->records.count > 0, "nothing was recorded");
    struct binaries *binaries = binaries_create(true);
    struct live_system *system = live_system_create(binaries, &config->environment_labels);
    live_system_interface(system)->is_running = NULL; /* The command has already exited. */
    struct pipeline *pipeline = pipeline_create(&(struct pipeline_setup){
        .plan = &config->plan,
        .system = live_system_interface(system),
        .binaries = binaries,
        .start_ns = recording->records.items[0].time_ns,
        .wall_offset_ns = sampler_wall_offset_ns(),
        .flush_interval_s = 1,
        .deliver = write_batch,
        .context = &batch_count,
    });
    ARRAY_EACH (saved, recording->records) {
        const struct record *record = &saved->record;
        if (record->type == PERF_RECORD_SAMPLE && record->pid != UINT32_MAX) {
            AUTO_FREE char *number = string_format("%zu", ++sample_count);
            pipeline_add_metadata(pipeline,
                                  &(struct record){PERF_RECORD_COMM, 0, record->pid, record->tid,
                                                   record->time_ns, .comm = number});
            pipeline_add_sample(pipeline, 0, record);
            unwind(&oracle, number, record);
        } else if (record->type != PERF_RECORD_LOST) {
            pipeline_add_metadata(pipeline, record);
            follow_change(&oracle, record);
        }
    }
    pipeline_flush(pipeline);
    pipeline_destroy(pipeline);
    live_system_destroy(system);
    binaries_destroy(binaries);
}

int main(int argc, char **argv)
{
    struct error err;
    SCOPED(options) options = {0};
    SCOPED(config) config = {0};
    log_init("unwind_oracle");
    if (!options_parse(&options, &config_syntax, argc, argv, &err) ||
        !config_read(&config, &options, &err))
        return log_failure(&err);
    require(config.command, "name a command after --");
    elf_version(EV_CURRENT);

    struct recording recording = {0};
    record_command(&config, &recording);
    replay(&config, &recording);
    ARRAY_EACH (saved, recording.records)
        free(saved->bytes);
    ARRAY_FREE(recording.records);
    return 0;
}
