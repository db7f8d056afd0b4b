/* The parent's side of an inspector. It opens the files, writes the requests, and validates every
 * response, because a hostile file may have taken control of the child.
 *
 * When a binary crashes the child or makes it time out, the request is repeated without DWARF, and
 * if that fails too, the binary is not read at all. Later requests start at the level that was
 * reached, so that one bad file cannot keep the child busy. The cause may have been a stalled disk
 * or a shortage of memory, so the restriction expires, after twice as long each time. */
#include "collector/inspector/inspector.h"

#include <errno.h>
#include <inttypes.h>

#include "collector/inspector/child_process.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    MAX_RESTRICTIONS = 4096,
    MAX_PACKAGE_UNITS = 1 << 18,
    /* A failing binary is first restricted for this many timeouts. */
    FIRST_RESTRICTION_TIMEOUTS = 5,
    MAX_RESTRICTION_MS = 24 * 60 * 60 * 1000,
};

enum read_level {
    READ_EVERYTHING,
    READ_WITHOUT_DWARF,
    READ_NOTHING,
};

/* Limits what is read from a binary whose files have made the child fail. */
struct restriction {
    struct map_key key; /* Identifies a kind of request and its files. */
    enum read_level level;
    enum error_kind cause; /* ERROR_INPUT or ERROR_TIMEOUT. */
    int64_t duration_ms, expires_ms;
};

enum result {
    RESULT_DONE,
    RESULT_REJECTED,     /* The child responded with an error. */
    RESULT_CHILD_FAILED, /* The child crashed, timed out or sent a malformed response. */
    RESULT_UNAVAILABLE,  /* The call was cancelled or the system failed. No file is to blame. */
};

struct inspector {
    char *files_dir;
    int64_t timeout_ms;
    struct child child;
    companion_finder *find;
    void *find_context;
    ARRAY(struct restriction) restrictions;
    struct buffer response;
    struct buffer strings;            /* The function and file names from the last REQUEST_NAMES. */
    ARRAY(struct binary_id) unit_ids; /* The dwo ids from the last REQUEST_EXAMINE. */
};

struct request {
    struct request_header header;
    const char *paths[FILE_ROLE_COUNT];
    struct descriptors files;
    struct buffer locations;
    const struct binary_record *binary; /* NULL for REQUEST_EXAMINE and REQUEST_COMPARE. */
    /* header.kind selects which of these receives the result. */
    enum file_fit *fit;
    struct code_profile *code_profile;
    struct examination *examination;
    struct site_query *query;
    struct naming *naming;
    struct disassembly *disassembly;
    struct buffer *source_paths;
};

static void request_deinit(struct request *request)
{
    descriptors_deinit(&request->files);
    buffer_deinit(&request->locations);
}

struct inspector *inspector_create(const char *files_dir, int64_t timeout_ms)
{
    struct inspector *inspector = NEW(struct inspector);
    inspector->files_dir = string_copy(files_dir);
    inspector->timeout_ms = timeout_ms;
    inspector->child = CHILD_INITIALIZER;
    return inspector;
}

void inspector_destroy(struct inspector *inspector)
{
    if (!inspector)
        return;
    child_stop(&inspector->child);
    free(inspector->files_dir);
    ARRAY_FREE(inspector->restrictions);
    buffer_deinit(&inspector->response);
    buffer_deinit(&inspector->strings);
    ARRAY_FREE(inspector->unit_ids);
    free(inspector);
}

void inspector_cancel(struct inspector *inspector)
{
    child_cancel(&inspector->child);
}

void inspector_set_finder(struct inspector *inspector, companion_finder *find, void *context)
{
    inspector->find = find;
    inspector->find_context = context;
}

static void add_location(struct request *request, uint64_t offset, bool is_return)
{
    buffer_append_varint(&request->locations, offset);
    buffer_append_byte(&request->locations, is_return);
}

static char *stored_path(const struct inspector *inspector, const char *sha256)
{
    return sha256[0] ? string_format("%s/%s", inspector->files_dir, sha256) : string_copy("");
}

/* Opens a file to pass to the child. Returns false with errno set. */
static bool attach_file(struct descriptors *files, const char *path)
{
    int fd = file_open_regular(path);
    if (fd >= 0)
        files->fds[files->count++] = fd;
    return fd >= 0;
}

/* Returns whether the child's last message asks for a dwz or dwo file, and opens that file if it is
 * stored. The child never chooses a path: inspector->find picks the file by its id. */
static bool open_requested_companion(struct inspector *inspector,
                                     const struct binary_record *binary, struct descriptors *files)
{
    struct cursor in = cursor_over(inspector->response.data, inspector->response.size);
    if (cursor_u8(&in) != PROTOCOL_COMPANION_REQUEST || !binary)
        return false;
    struct companion companion;
    protocol_read_companion(&in, &companion);
    companion.rejects_stored_file = cursor_u8(&in);
    char sha256[sizeof binary->files->sha256];
    if (!in.failed && inspector->find &&
        inspector->find(inspector->find_context, binary, &companion, sha256)) {
        AUTO_FREE char *path = stored_path(inspector, sha256);
        attach_file(files, path);
    }
    return true;
}

/* Sends a request, and supplies the dwz and dwo files that the child asks for, until the response
 * arrives. One timeout covers all of that. */
static enum child_outcome exchange(struct inspector *inspector, const struct request *request,
                                   struct error *err)
{
    struct child *child = &inspector->child;
    if (!child_start(child, inspector->timeout_ms, err))
        return CHILD_UNAVAILABLE;
    struct request_header header = request->header;
    header.timeout_s = (uint32_t)MIN(inspector->timeout_ms / 1000, INT32_MAX);
    SCOPED_BUFFER message = {0};
    buffer_append(&message, &header, sizeof header);
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        protocol_write_text(&message, request->paths[role]);
    buffer_append(&message, request->locations.data, request->locations.size);

    enum child_outcome outcome =
        child_exchange(child, &message, &request->files, &inspector->response, err);
    message.size = 0;
    while (outcome == CHILD_OK) {
        SCOPED(descriptors) companion = {0};
        if (!open_requested_companion(inspector, request->binary, &companion))
            break;
        outcome = child_exchange(child, &message, &companion, &inspector->response, err);
    }
    return outcome;
}

static bool read_sites(struct cursor *in, struct site_query *query)
{
    query->rules.count = 0;
    ARRAY_EACH (site, query->sites) {
        struct code_site received;
        cursor_read(in, &received, sizeof received);
        if (in->failed || received.offset != site->offset || received.follows_call > TRISTATE_YES ||
            received.rule < -1 || received.rule > (int64_t)query->rules.count)
            return false;
        received.is_return = site->is_return;
        *site = received;
        if (received.rule == (int64_t)query->rules.count) {
            ARRAY_RESERVE(query->rules, query->rules.count + 1);
            protocol_read_rule(in, &query->rules.items[query->rules.count++]);
        }
    }
    return true;
}

static bool read_names(struct cursor *in, struct naming *naming, struct buffer *strings)
{
    AUTO_FREE ARRAY(size_t) starts = {0};
    strings->size = naming->frames.count = 0;
    for (uint32_t count = cursor_index(in, in->left); count > 0 && !in->failed; count--) {
        const char *text = cursor_string(in);
        ARRAY_PUSH(starts, strings->size);
        text_append_utf8(strings, text, strlen(text));
        buffer_append_byte(strings, 0);
    }
    /* `strings` has stopped growing, so pointers into it stay valid. String number 0 is NULL. */
    AUTO_FREE const char **by_number = NEW_ARRAY(const char *, starts.count + 1);
    for (size_t i = 0; i < starts.count; i++)
        by_number[i + 1] = (const char *)strings->data + starts.items[i];

    ARRAY_EACH (location, naming->locations) {
        location->first_frame = (uint32_t)naming->frames.count;
        location->frame_count = cursor_index(in, PROTOCOL_MAX_FRAMES + 1);
        if (location->frame_count == 0)
            return false;
        for (uint32_t i = 0; i < location->frame_count; i++) {
            struct frame frame = {.function = by_number[cursor_index(in, starts.count + 1)]};
            frame.symbol = by_number[cursor_index(in, starts.count + 1)];
            frame.file = by_number[cursor_index(in, starts.count + 1)];
            frame.line = (uint32_t)cursor_varint(in);
            frame.start = cursor_varint(in);
            frame.start_line = (uint32_t)cursor_varint(in);
            ARRAY_PUSH(naming->frames, frame);
        }
    }
    return true;
}

static bool read_examination(struct inspector *inspector, struct cursor *in,
                             struct examination *found)
{
    found->features = cursor_index(in, 2 * FILE_HAS_CFI);
    protocol_read_companion(in, &found->debuglink);
    protocol_read_id(in, &found->companion_id);
    inspector->unit_ids.count = 0;
    while (in->left > 0 && inspector->unit_ids.count < MAX_PACKAGE_UNITS) {
        struct binary_id id;
        protocol_read_id(in, &id);
        /* A longer id could replace the debug file of a binary with that build-id. */
        if (id.size != sizeof(uint64_t))
            return false;
        ARRAY_PUSH(inspector->unit_ids, id);
    }
    found->unit_ids = inspector->unit_ids.items;
    found->unit_count = inspector->unit_ids.count;
    return true;
}

static bool read_instructions(struct cursor *in, struct disassembly *disassembly)
{
    disassembly->instructions.count = disassembly->texts.size = 0;
    while (in->left > 0) {
        struct instruction instruction = {.text = disassembly->texts.size};
        instruction.offset = cursor_varint(in);
        instruction.elf_addr = cursor_varint(in);
        instruction.size = cursor_varint(in);
        instruction.target_offset = cursor_varint(in);
        protocol_write_text(&disassembly->texts, cursor_string(in));
        ARRAY_PUSH(disassembly->instructions, instruction);
    }
    return true;
}

static bool read_source_paths(struct cursor *in, struct buffer *paths)
{
    while (in->left > 0)
        protocol_write_text(paths, cursor_string(in));
    return true;
}

static bool read_result(struct inspector *inspector, const struct request *request,
                        struct cursor *in)
{
    if (request->header.kind == REQUEST_FUNCTION) {
        cursor_read(in, request->query->function, sizeof(struct function_code));
        return request->query->function->part_count <= FUNCTION_MAX_PARTS;
    }
    if (request->header.kind == REQUEST_INSTRUCTIONS)
        return read_instructions(in, request->disassembly);
    if (request->header.kind == REQUEST_SOURCE_PATHS)
        return read_source_paths(in, request->source_paths);
    if (request->query)
        return read_sites(in, request->query);
    if (request->header.kind == REQUEST_NAMES)
        return read_names(in, request->naming, &inspector->strings);
    if (request->code_profile) {
        request->code_profile->function_count = cursor_varint(in);
        request->code_profile->used_count = cursor_varint(in);
        struct cursor text = cursor_split(in, in->left);
        buffer_append(&request->code_profile->text, text.at, text.left);
        return true;
    }
    if (request->header.kind == REQUEST_COMPARE) {
        *request->fit = cursor_index(in, FIT_COUNT);
        return true;
    }
    return read_examination(inspector, in, request->examination);
}

/* Runs a request in the child. For RESULT_DONE, err->text says what could not be read, or is "". */
static enum result run_request(struct inspector *inspector, const struct request *request,
                               struct error *err)
{
    bool was_running = inspector->child.pid != 0;
    enum child_outcome outcome = exchange(inspector, request, err);
    /* A new child gets a second try before the file is blamed, in two cases. A child that was
     * already running may have died because of earlier files, or have been killed. And a timeout
     * may be the machine's fault, while giving up on DWARF would store poorer names for good. */
    if ((outcome == CHILD_DIED && was_running) ||
        (outcome == CHILD_TIMED_OUT && request->header.use_dwarf))
        outcome = exchange(inspector, request, err);
    if (outcome != CHILD_OK)
        return outcome == CHILD_UNAVAILABLE ? RESULT_UNAVAILABLE : RESULT_CHILD_FAILED;

    struct cursor in = cursor_over(inspector->response.data, inspector->response.size);
    bool is_rejected = cursor_u8(&in) != ERROR_NONE;
    error_set(err, is_rejected ? ERROR_INPUT : ERROR_NONE, "%s", cursor_string(&in));
    if (is_rejected)
        return RESULT_REJECTED;
    if (read_result(inspector, request, &in) && !in.failed && in.left == 0)
        return RESULT_DONE;
    child_stop(&inspector->child);
    error_set(err, ERROR_INPUT, "the reader's answer was malformed");
    return RESULT_CHILD_FAILED;
}

static struct restriction *find_restriction(const struct inspector *inspector, struct map_key key)
{
    ARRAY_EACH (restriction, inspector->restrictions)
        if (memcmp(&restriction->key, &key, sizeof key) == 0)
            return restriction;
    return NULL;
}

/* Starts or extends the time for which a failing binary is read only in part, or not at all. If an
 * earlier restriction has expired, the new one lasts twice as long. */
static struct restriction *renew_restriction(struct inspector *inspector, struct map_key key)
{
    struct restriction *restriction = find_restriction(inspector, key);
    if (!restriction) {
        if (inspector->restrictions.count >= MAX_RESTRICTIONS)
            inspector->restrictions.count = 0;
        ARRAY_PUSH(inspector->restrictions, (struct restriction){.key = key});
        restriction = find_restriction(inspector, key);
        restriction->duration_ms = FIRST_RESTRICTION_TIMEOUTS * inspector->timeout_ms;
    } else if (restriction->expires_ms <= clock_monotonic_ms()) {
        restriction->duration_ms = MIN(2 * restriction->duration_ms, MAX_RESTRICTION_MS);
    }
    restriction->expires_ms = clock_monotonic_ms() + restriction->duration_ms;
    return restriction;
}

/* Runs a request with DWARF, and if the child fails, again without. It skips the attempts that have
 * failed recently for the same files. */
static enum result run_binary_request(struct inspector *inspector, struct request *request,
                                      struct error *err)
{
    const struct binary_record *binary = request->binary;
    AUTO_FREE char *code_path = stored_path(inspector, binary->files[FILE_ROLE_CODE].sha256);
    AUTO_FREE char *names_path = stored_path(inspector, binary->files[FILE_ROLE_NAMES].sha256);
    request->paths[FILE_ROLE_CODE] = code_path;
    request->paths[FILE_ROLE_NAMES] = strcmp(names_path, code_path) == 0 ? "" : names_path;
    request->header.binary_kind = (uint8_t)binary->kind;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        request->header.files_stamp += (uint64_t)binary->files[role].checked_ctime_ns;
        if (!request->paths[role][0] || attach_file(&request->files, request->paths[role]))
            continue;
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) {
            error_errno(err, "opening %s", request->paths[role]);
            child_note_shortage();
            return RESULT_UNAVAILABLE;
        }
        /* The child can still use the binary's other file. */
        request->header.open_errno[role] = errno;
    }

    AUTO_FREE char *identity = string_format("%d %" PRIu64 "\n%s\n%s", request->header.kind,
                                             request->header.files_stamp, code_path, names_path);
    struct map_key key = map_key_of_string(identity);
    struct restriction *restriction = find_restriction(inspector, key);
    enum read_level level = READ_EVERYTHING;
    if (restriction && clock_monotonic_ms() < restriction->expires_ms)
        level = restriction->level;
    for (; level < READ_NOTHING; level++) {
        bool use_dwarf = level == READ_EVERYTHING;
        request->header.use_dwarf = use_dwarf;
        enum result result = run_request(inspector, request, err);
        if (result == RESULT_DONE && !use_dwarf)
            error_set(err, ERROR_NONE,
                      "its DWARF is damaged or too large; supply another debug file");
        if (result != RESULT_CHILD_FAILED)
            return result;
        log_warning("reading %s (%s): %s; going on without %s", binary->path,
                    BINARY_ID_HEX(&binary->id), err->text, use_dwarf ? "its DWARF" : "its files");
        restriction = renew_restriction(inspector, key);
        restriction->level = level + 1;
        restriction->cause = err->kind;
    }
    error_set(err, restriction->cause, "its file is damaged or too large; supply another copy");
    return RESULT_CHILD_FAILED;
}

bool inspector_examine(struct inspector *inspector, const char *path, struct examination *found,
                       struct error *err)
{
    SCOPED(request) request = {.header.kind = REQUEST_EXAMINE, .paths = {path, ""}};
    request.examination = found;
    if (!attach_file(&request.files, path))
        return error_errno(err, "opening %s", path);
    enum result result = run_request(inspector, &request, err);
    if (result == RESULT_CHILD_FAILED)
        error_wrap(err, "%s seems to be damaged", path);
    return result == RESULT_DONE;
}

bool inspector_compare(struct inspector *inspector, const char *path, const char *other_path,
                       uint32_t other_crc, enum file_fit *fit, struct error *err)
{
    SCOPED(request) request = {.header.kind = REQUEST_COMPARE, .paths = {path, other_path}};
    request.fit = fit;
    buffer_append_varint(&request.locations, other_crc);
    for (size_t i = 0; i < COUNT_OF(request.paths); i++)
        if (!attach_file(&request.files, request.paths[i]))
            return error_errno(err, "opening %s", request.paths[i]);
    return run_request(inspector, &request, err) == RESULT_DONE;
}

bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    enum request_kind kind = query->function ? REQUEST_FUNCTION : REQUEST_SITES;
    SCOPED(request) request = {.header.kind = kind, .binary = binary, .query = query};
    ARRAY_EACH (site, query->sites)
        add_location(&request, site->offset, site->is_return);
    return run_binary_request(inspector, &request, err) == RESULT_DONE;
}

bool inspector_describe_jit_sites(struct inspector *inspector, struct jit_unwind_table table,
                                  struct site_query *query, struct error *err)
{
    SCOPED(request) request = {.header.kind = REQUEST_JIT_SITES, .paths = {"", ""}, .query = query};
    buffer_append_varint(&request.locations, table.elf_machine);
    buffer_append_varint(&request.locations, table.eh_frame.left);
    buffer_append(&request.locations, table.eh_frame.at, table.eh_frame.left);
    ARRAY_EACH (site, query->sites)
        add_location(&request, site->offset, site->is_return);
    return run_request(inspector, &request, err) == RESULT_DONE;
}

#define APPEND_ARRAY(out, array)               \
    (buffer_append_varint(out, (array).count), \
     buffer_append(out, (array).items, (array).count * sizeof *(array).items))

bool inspector_profile_code(struct inspector *inspector, const struct binary_record *binary,
                            struct code_profile *profile, struct error *err)
{
    SCOPED(request) request = {.header.kind = REQUEST_CODE_PROFILE, .binary = binary};
    request.code_profile = profile;
    buffer_append_byte(&request.locations, (uint8_t)profile->format);
    protocol_write_text(&request.locations, profile->event);
    APPEND_ARRAY(&request.locations, profile->branches);
    APPEND_ARRAY(&request.locations, profile->leaves);
    APPEND_ARRAY(&request.locations, profile->calls);
    return run_binary_request(inspector, &request, err) == RESULT_DONE;
}

bool inspector_name(struct inspector *inspector, struct naming *naming, struct error *err)
{
    SCOPED(request) request = {.header.kind = REQUEST_NAMES, .binary = &naming->binary};
    request.naming = naming;
    ARRAY_EACH (location, naming->locations)
        add_location(&request, location->offset, location->is_return);
    enum result result = run_binary_request(inspector, &request, err);
    if (result == RESULT_UNAVAILABLE)
        return false;
    snprintf(naming->error, sizeof naming->error, "%.*s", (int)sizeof naming->error - 1, err->text);
    if (result == RESULT_DONE)
        return true;
    naming->frames.count = 0;
    ARRAY_EACH (location, naming->locations) {
        location->first_frame = (uint32_t)naming->frames.count;
        location->frame_count = 1;
        ARRAY_PUSH(naming->frames, (struct frame){.start = location->offset});
    }
    return true;
}

struct buffer inspector_take_strings(struct inspector *inspector)
{
    struct buffer strings = inspector->strings;
    inspector->strings = (struct buffer){0};
    return strings;
}

void disassembly_deinit(struct disassembly *disassembly)
{
    ARRAY_FREE(disassembly->locations);
    ARRAY_FREE(disassembly->instructions);
    buffer_deinit(&disassembly->texts);
}

bool inspector_disassemble(struct inspector *inspector, const struct binary_record *binary,
                           struct disassembly *disassembly, struct error *err)
{
    SCOPED(request) request = {.header.kind = REQUEST_INSTRUCTIONS, .binary = binary};
    request.disassembly = disassembly;
    ARRAY_EACH (location, disassembly->locations)
        add_location(&request, location->offset, location->is_return);
    return run_binary_request(inspector, &request, err) == RESULT_DONE;
}

bool inspector_list_sources(struct inspector *inspector, const char *path, struct buffer *paths,
                            struct error *err)
{
    /* The empty record lets the child ask for a dwz file, and be told that there is none. */
    static const struct binary_record no_binary;
    SCOPED(request)
    request = {.header = {.kind = REQUEST_SOURCE_PATHS, .use_dwarf = true},
               .paths = {path, ""},
               .binary = &no_binary,
               .source_paths = paths};
    if (!attach_file(&request.files, path))
        return error_errno(err, "opening %s", path);
    return run_request(inspector, &request, err) == RESULT_DONE;
}
