/* The parent's side of an inspector. It opens the files, writes the requests, and validates every
 * response, because a hostile file may have taken control of the child.
 *
 * When a binary crashes the child or makes it time out, the request is repeated without DWARF, and
 * if that fails too, the binary is not read at all. Later requests start at the level that was
 * reached, so that one bad file cannot keep the child busy. The cause may have been a stalled disk
 * or a shortage of memory, so the restriction expires, after twice as long each time. */
#include "collector/inspector/inspector.h"

#include <errno.h>
#include <stdio.h>

#include "collector/inspector/child_process.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    MAX_RESTRICTIONS = 4096,
    FIRST_RESTRICTION_TIMEOUTS = 5, /* The first restriction lasts this many times the timeout. */
    MAX_RESTRICTION_MS = 24 * 60 * 60 * 1000,
};

enum read_level {
    READ_EVERYTHING,
    READ_WITHOUT_DWARF,
    READ_NOTHING,
};

/* Limits what is read from a binary whose files have made the child fail. */
struct restriction {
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
    struct child *child;
    companion_finder *find;
    void *find_context;
    ARRAY(struct restriction) restrictions;
    struct map restriction_numbers; /* Maps a kind of request and its files to an index + 1. */

    struct buffer locations; /* The encoded locations of the current request. */
    struct buffer response;
    const char *problem; /* What the last response says could not be read, or "". */
    struct buffer strings;
    ARRAY(size_t) string_starts;
};

struct request {
    struct request_header header;
    const char *paths[FILE_ROLE_COUNT];
    struct descriptors files;
    const struct binary_record *binary; /* NULL for REQUEST_EXAMINE. */
    /* Decodes the result into out, and fails the cursor if it is malformed. It runs again if the
     * request is repeated. */
    void (*read_result)(struct inspector *inspector, struct cursor *in, void *out);
    void *out;
};

static void request_deinit(struct request *request)
{
    descriptors_deinit(&request->files);
}

struct inspector *inspector_create(const char *files_dir, int64_t timeout_ms)
{
    struct inspector *inspector = NEW(struct inspector);
    inspector->files_dir = string_copy(files_dir);
    inspector->timeout_ms = timeout_ms;
    inspector->child = child_create();
    return inspector;
}

void inspector_destroy(struct inspector *inspector)
{
    if (!inspector)
        return;
    child_destroy(inspector->child);
    free(inspector->files_dir);
    ARRAY_FREE(inspector->restrictions);
    map_deinit(&inspector->restriction_numbers);
    buffer_deinit(&inspector->locations);
    buffer_deinit(&inspector->response);
    buffer_deinit(&inspector->strings);
    ARRAY_FREE(inspector->string_starts);
    free(inspector);
}

void inspector_cancel(struct inspector *inspector)
{
    child_cancel(inspector->child);
}

void inspector_set_finder(struct inspector *inspector, companion_finder *find, void *context)
{
    inspector->find = find;
    inspector->find_context = context;
}

static void add_location(struct inspector *inspector, uint64_t offset, bool is_return)
{
    buffer_append_varint(&inspector->locations, offset);
    buffer_append_byte(&inspector->locations, is_return);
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

/* Returns whether the child's last message requests a companion. If so, and the companion is
 * stored, opens it. The child only states which companion it wants, and the finder picks the file.
 */
static bool open_requested_companion(struct inspector *inspector,
                                     const struct binary_record *binary, struct descriptors *files)
{
    struct cursor in = cursor_over(inspector->response.data, inspector->response.size);
    if (cursor_u8(&in) != PROTOCOL_COMPANION_REQUEST || !binary)
        return false;
    struct companion companion;
    protocol_read_companion(&in, &companion);
    char sha256[sizeof binary->files->sha256];
    if (!in.failed && inspector->find &&
        inspector->find(inspector->find_context, binary, &companion, sha256)) {
        AUTO_FREE char *path = stored_path(inspector, sha256);
        attach_file(files, path);
    }
    return true;
}

/* Sends a request and serves the child's requests for companions until the response arrives. One
 * timeout covers all of that. */
static enum child_outcome exchange(struct inspector *inspector, const struct request *request,
                                   struct error *err)
{
    if (!child_start(inspector->child, err))
        return CHILD_UNAVAILABLE;
    struct request_header header = request->header;
    header.timeout_s = (uint32_t)MIN(inspector->timeout_ms / 1000, INT32_MAX);
    SCOPED_BUFFER message = {0};
    buffer_append(&message, &header, sizeof header);
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        protocol_write_text(&message, request->paths[role]);
    buffer_append(&message, inspector->locations.data, inspector->locations.size);

    child_set_timeout(inspector->child, inspector->timeout_ms);
    enum child_outcome outcome =
        child_exchange(inspector->child, &message, &request->files, &inspector->response, err);
    message.size = 0;
    while (outcome == CHILD_OK) {
        SCOPED(descriptors) companion = {0};
        if (!open_requested_companion(inspector, request->binary, &companion))
            break;
        outcome = child_exchange(inspector->child, &message, &companion, &inspector->response, err);
    }
    return outcome;
}

static enum result read_response(struct inspector *inspector, const struct request *request,
                                 struct error *err)
{
    struct cursor in = cursor_over(inspector->response.data, inspector->response.size);
    uint8_t error_kind = cursor_u8(&in);
    inspector->problem = cursor_string(&in);
    if (error_kind != ERROR_NONE) {
        error_set(err, ERROR_INPUT, "%s", inspector->problem);
        return RESULT_REJECTED;
    }
    request->read_result(inspector, &in, request->out);
    if (!in.failed && in.left == 0)
        return RESULT_DONE;
    child_stop(inspector->child);
    error_set(err, ERROR_INPUT, "the reader's answer was malformed");
    return RESULT_CHILD_FAILED;
}

static enum result run_request(struct inspector *inspector, const struct request *request,
                               struct error *err)
{
    bool was_running = child_is_running(inspector->child);
    enum child_outcome outcome = exchange(inspector, request, err);
    /* A child that was already running may have died because of earlier files, or have been killed.
     * A single timeout may be the machine's fault, and names that are stored without DWARF stay so.
     * In both cases a new child gets a second try before the file is blamed. */
    if ((outcome == CHILD_DIED && was_running) ||
        (outcome == CHILD_TIMED_OUT && request->header.use_dwarf))
        outcome = exchange(inspector, request, err);

    if (outcome == CHILD_OK)
        return read_response(inspector, request, err);
    return outcome == CHILD_UNAVAILABLE ? RESULT_UNAVAILABLE : RESULT_CHILD_FAILED;
}

/* Opens the stored files of a request. A file that is missing or unreadable is reported to the
 * child, which uses the other one. Fails only if the system is short of descriptors or memory. */
static bool open_stored_files(struct request *request, struct error *err)
{
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        const char *path = request->paths[role];
        if (!path[0] || attach_file(&request->files, path))
            continue;
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
            return error_errno(err, "opening %s", path);
        request->header.open_errno[role] = errno;
    }
    return true;
}

/* Returns the restriction under a key. It is all zeroes if the child has never failed there. */
static struct restriction find_restriction(const struct inspector *inspector, struct map_key key)
{
    uint64_t number = map_get(&inspector->restriction_numbers, key);
    return number ? inspector->restrictions.items[number - 1] : (struct restriction){0};
}

static void add_restriction(struct inspector *inspector, struct map_key key, enum read_level level,
                            enum error_kind cause)
{
    int64_t now_ms = clock_monotonic_ms();
    struct restriction previous = find_restriction(inspector, key);
    struct restriction next = {.level = level, .cause = cause, .duration_ms = previous.duration_ms};
    if (previous.duration_ms == 0)
        next.duration_ms = FIRST_RESTRICTION_TIMEOUTS * inspector->timeout_ms;
    else if (previous.expires_ms <= now_ms)
        next.duration_ms = MIN(2 * previous.duration_ms, MAX_RESTRICTION_MS);
    next.expires_ms = now_ms + next.duration_ms;

    if (inspector->restrictions.count >= MAX_RESTRICTIONS) {
        inspector->restrictions.count = 0;
        map_clear(&inspector->restriction_numbers);
    }
    ARRAY_PUSH(inspector->restrictions, next);
    map_put(&inspector->restriction_numbers, key, inspector->restrictions.count);
}

/* Runs a request at the highest level that the binary's files allow. Even for RESULT_DONE it sets
 * err, whose text then says what could not be read, or is empty. */
static enum result run_binary_request(struct inspector *inspector, struct request *request,
                                      struct error *err)
{
    const struct binary_record *binary = request->binary;
    AUTO_FREE char *code_path = stored_path(inspector, binary->files[FILE_ROLE_CODE].sha256);
    AUTO_FREE char *names_path = stored_path(inspector, binary->files[FILE_ROLE_NAMES].sha256);
    request->paths[FILE_ROLE_CODE] = code_path;
    request->paths[FILE_ROLE_NAMES] = strcmp(names_path, code_path) == 0 ? "" : names_path;
    request->header.binary_kind = (uint8_t)binary->kind;
    if (!open_stored_files(request, err))
        return RESULT_UNAVAILABLE;

    AUTO_FREE char *identity =
        string_format("%d\n%s\n%s", request->header.kind, code_path, names_path);
    struct map_key key = map_key_of_string(identity);
    struct restriction restriction = find_restriction(inspector, key);
    enum read_level level =
        clock_monotonic_ms() < restriction.expires_ms ? restriction.level : READ_EVERYTHING;
    for (; level < READ_NOTHING; level++) {
        bool use_dwarf = level == READ_EVERYTHING;
        request->header.use_dwarf = use_dwarf;
        enum result result = run_request(inspector, request, err);
        if (result == RESULT_DONE)
            error_set(err, ERROR_NONE, "%s",
                      use_dwarf ? inspector->problem
                                : "its DWARF is damaged or too large; supply another debug file");
        if (result != RESULT_CHILD_FAILED)
            return result;
        log_warning("reading %s (%s): %s; going on without %s", binary->path,
                    BINARY_ID_HEX(&binary->id), err->text, use_dwarf ? "its DWARF" : "its files");
        add_restriction(inspector, key, level + 1, err->kind);
    }
    error_set(err, find_restriction(inspector, key).cause,
              "its file is damaged or too large; supply another copy");
    return RESULT_CHILD_FAILED;
}

static void read_examination(struct inspector *inspector, struct cursor *in, void *out)
{
    (void)inspector;
    struct examination *found = out;
    found->features = cursor_index(in, 2 * FILE_HAS_CFI);
    protocol_read_companion(in, &found->debuglink);
    protocol_read_id(in, &found->companion_id);
}

bool inspector_examine(struct inspector *inspector, const char *path, struct examination *found,
                       struct error *err)
{
    inspector->locations.size = 0;
    SCOPED(request)
    request = {.header.kind = REQUEST_EXAMINE,
               .paths = {[FILE_ROLE_CODE] = path, [FILE_ROLE_NAMES] = ""},
               .read_result = read_examination,
               .out = found};
    if (!attach_file(&request.files, path))
        return error_errno(err, "opening %s", path);
    enum result result = run_request(inspector, &request, err);
    if (result == RESULT_CHILD_FAILED)
        error_wrap(err, "%s seems to be damaged", path);
    return result == RESULT_DONE;
}

static void read_sites(struct inspector *inspector, struct cursor *in, void *out)
{
    (void)inspector;
    struct site_query *query = out;
    query->rules.count = 0;
    ARRAY_EACH (site, query->sites) {
        struct code_site received;
        cursor_read(in, &received, sizeof received);
        if (received.offset != site->offset || received.follows_call > TRISTATE_YES ||
            received.rule < -1 || received.rule > (int64_t)query->rules.count)
            cursor_fail(in);
        if (in->failed)
            return;
        received.is_return = site->is_return;
        *site = received;
        if (received.rule == (int64_t)query->rules.count) {
            ARRAY_RESERVE(query->rules, query->rules.count + 1);
            protocol_read_rule(in, &query->rules.items[query->rules.count++]);
        }
    }
}

bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    inspector->locations.size = 0;
    ARRAY_EACH (site, query->sites)
        add_location(inspector, site->offset, site->is_return);
    SCOPED(request)
    request = {
        .header.kind = REQUEST_SITES, .binary = binary, .read_result = read_sites, .out = query};
    return run_binary_request(inspector, &request, err) == RESULT_DONE;
}

static void read_strings(struct inspector *inspector, struct cursor *in)
{
    inspector->strings.size = inspector->string_starts.count = 0;
    for (uint32_t count = cursor_index(in, in->left); count > 0 && !in->failed; count--) {
        const char *text = cursor_string(in);
        ARRAY_PUSH(inspector->string_starts, inspector->strings.size);
        text_append_utf8(&inspector->strings, text, strlen(text));
        buffer_append_byte(&inspector->strings, 0);
    }
}

static const char *read_string_number(const struct inspector *inspector, struct cursor *in)
{
    uint32_t number = cursor_index(in, inspector->string_starts.count + 1);
    if (number == 0)
        return NULL;
    return (const char *)inspector->strings.data + inspector->string_starts.items[number - 1];
}

static void read_names(struct inspector *inspector, struct cursor *in, void *out)
{
    struct naming *naming = out;
    read_strings(inspector, in);
    naming->frames.count = 0;
    ARRAY_EACH (location, naming->locations) {
        location->first_frame = (uint32_t)naming->frames.count;
        location->frame_count = cursor_index(in, PROTOCOL_MAX_FRAMES + 1);
        if (location->frame_count == 0)
            cursor_fail(in);
        for (uint32_t i = 0; i < location->frame_count; i++) {
            struct frame frame;
            frame.function = read_string_number(inspector, in);
            frame.symbol = read_string_number(inspector, in);
            frame.file = read_string_number(inspector, in);
            frame.line = (uint32_t)cursor_varint(in);
            frame.start = cursor_varint(in);
            ARRAY_PUSH(naming->frames, frame);
        }
    }
}

static void leave_nameless(struct naming *naming)
{
    naming->frames.count = 0;
    ARRAY_EACH (location, naming->locations) {
        location->first_frame = (uint32_t)naming->frames.count;
        location->frame_count = 1;
        ARRAY_PUSH(naming->frames, (struct frame){.start = location->offset});
    }
}

bool inspector_name(struct inspector *inspector, struct naming *naming, struct error *err)
{
    inspector->locations.size = 0;
    ARRAY_EACH (location, naming->locations)
        add_location(inspector, location->offset, location->is_return);
    SCOPED(request)
    request = {.header.kind = REQUEST_NAMES,
               .binary = &naming->binary,
               .read_result = read_names,
               .out = naming};
    enum result result = run_binary_request(inspector, &request, err);
    if (result == RESULT_UNAVAILABLE)
        return false;
    if (result != RESULT_DONE)
        leave_nameless(naming);
    snprintf(naming->error, sizeof naming->error, "%.*s", (int)sizeof naming->error - 1, err->text);
    return true;
}

struct buffer inspector_take_strings(struct inspector *inspector)
{
    struct buffer strings = inspector->strings;
    inspector->strings = (struct buffer){0};
    return strings;
}
