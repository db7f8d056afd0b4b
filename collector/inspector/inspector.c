/* The parent's side: writes requests, checks replies, and asks less of files that kill the child.
 */
#include "collector/inspector/inspector.h"

#include <stdio.h>

#include "collector/inspector/child.h"
#include "collector/inspector/protocol.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    MAX_REMEMBERED_FAILURES = 4096
};

/* How much of a binary is read. Each failure of the child moves it one step down. */
enum depth {
    DEPTH_EVERYTHING,
    DEPTH_NO_DWARF,
    DEPTH_NOTHING,
};

enum result {
    RESULT_DONE,
    RESULT_REFUSED,     /* The child answered with an error. */
    RESULT_BROKE_CHILD, /* It crashed, hung or talked nonsense. */
    RESULT_UNAVAILABLE,
};

struct inspector {
    char *files_dir;
    int64_t timeout_ms;
    struct child *child;
    companion_finder *find;
    void *find_context;
    struct map depths; /* By kind of request and files; absent for DEPTH_EVERYTHING. */

    struct buffer offsets, request, reply;
    const char *problem; /* In the last reply. */
    struct buffer strings;
    ARRAY(size_t) string_starts;
};

struct question {
    struct request_header header;
    const char *code_path, *names_path;
    const struct binary_record *binary; /* NULL when examining. */
    /* Fails the cursor if the answer is malformed. May be called again after that. */
    void (*read_answer)(struct inspector *inspector, struct cursor *in, void *out);
    void *out;
};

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
    map_deinit(&inspector->depths);
    buffer_deinit(&inspector->offsets);
    buffer_deinit(&inspector->request);
    buffer_deinit(&inspector->reply);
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

static void add_offset(struct inspector *inspector, uint64_t offset, bool is_return)
{
    buffer_append_varint(&inspector->offsets, offset);
    buffer_append_byte(&inspector->offsets, is_return);
}

static void write_request(struct inspector *inspector, const struct question *question)
{
    struct request_header header = question->header;
    header.timeout_s = (uint32_t)MIN(inspector->timeout_ms / 1000, INT32_MAX);
    struct buffer *request = &inspector->request;
    request->size = 0;
    buffer_append(request, &header, sizeof header);
    buffer_append(request, question->code_path, strlen(question->code_path) + 1);
    buffer_append(request, question->names_path, strlen(question->names_path) + 1);
    buffer_append(request, inspector->offsets.data, inspector->offsets.size);
}

static enum result read_reply(struct inspector *inspector, const struct question *question,
                              struct error *err)
{
    struct cursor in = cursor_over(inspector->reply.data, inspector->reply.size);
    uint8_t kind = cursor_u8(&in);
    inspector->problem = cursor_string(&in);
    if (kind != ERROR_NONE) {
        error_set(err, kind == ERROR_SYSTEM ? ERROR_SYSTEM : ERROR_INPUT, "%s", inspector->problem);
        return RESULT_REFUSED;
    }
    question->read_answer(inspector, &in, question->out);
    if (!in.failed && in.left == 0)
        return RESULT_DONE;
    child_stop(inspector->child);
    error_set(err, ERROR_INPUT, "the reader's answer was malformed");
    return RESULT_BROKE_CHILD;
}

/* Turns the child's question into the next message to it. False if the reply is something else. */
static bool answer_child(struct inspector *inspector, const struct binary_record *needer)
{
    struct cursor in = cursor_over(inspector->reply.data, inspector->reply.size);
    if (cursor_u8(&in) != PROTOCOL_QUESTION || !needer)
        return false;
    struct companion companion;
    protocol_read_companion(&in, &companion);
    char sha256[sizeof needer->files->sha256];
    inspector->request.size = 0;
    if (!in.failed && inspector->find &&
        inspector->find(inspector->find_context, needer, &companion, sha256))
        buffer_printf(&inspector->request, "%s/%s", inspector->files_dir, sha256);
    buffer_append_byte(&inspector->request, 0);
    return true;
}

/* The request and the child's questions about it share one timeout. */
static enum child_outcome converse(struct inspector *inspector, const struct question *question,
                                   struct error *err)
{
    write_request(inspector, question);
    int64_t left_ms = inspector->timeout_ms, deadline_ms = clock_monotonic_ms() + left_ms;
    enum child_outcome outcome;
    do {
        outcome = child_exchange(inspector->child, &inspector->request, MAX(left_ms, 0),
                                 &inspector->reply, err);
        left_ms = deadline_ms - clock_monotonic_ms();
    } while (outcome == CHILD_ANSWERED && answer_child(inspector, question->binary));
    return outcome;
}

static enum result ask(struct inspector *inspector, const struct question *question,
                       struct error *err)
{
    /* A used child may die of earlier files, or have been killed. Only a new one proves guilt. */
    bool was_used;
    enum child_outcome outcome;
    do {
        was_used = child_is_running(inspector->child);
        outcome = converse(inspector, question, err);
    } while (outcome == CHILD_DIED && was_used);

    if (outcome == CHILD_ANSWERED)
        return read_reply(inspector, question, err);
    return outcome == CHILD_UNAVAILABLE ? RESULT_UNAVAILABLE : RESULT_BROKE_CHILD;
}

static char *stored_path(const struct inspector *inspector, const struct binary_file *file)
{
    return file->sha256[0] ? string_format("%s/%s", inspector->files_dir, file->sha256)
                           : string_copy("");
}

/* Asks as deeply as the binary's files allow. Whatever the result, err has a text if something
 * could not be read, and an empty one otherwise. */
static enum result ask_about_binary(struct inspector *inspector, const struct binary_record *binary,
                                    struct question question, struct error *err)
{
    AUTO_FREE char *code_path = stored_path(inspector, &binary->files[FILE_ROLE_CODE]);
    AUTO_FREE char *names_path = stored_path(inspector, &binary->files[FILE_ROLE_NAMES]);
    question.binary = binary;
    question.code_path = code_path;
    question.names_path = names_path;
    question.header.binary_kind = (uint8_t)binary->kind;
    AUTO_FREE char *identity =
        string_format("%d\n%s\n%s", question.header.kind, code_path, names_path);
    struct map_key key = map_key_of_string(identity);

    for (uint64_t depth = map_get(&inspector->depths, key); depth < DEPTH_NOTHING; depth++) {
        question.header.use_dwarf = depth == DEPTH_EVERYTHING;
        enum result result = ask(inspector, &question, err);
        if (result == RESULT_DONE)
            error_set(err, ERROR_NONE, "%s",
                      question.header.use_dwarf
                          ? inspector->problem
                          : "its DWARF is damaged or too large; supply another debug file");
        if (result != RESULT_BROKE_CHILD)
            return result;
        log_warning("reading %s (%s): %s; going on without %s", binary->path,
                    BINARY_ID_HEX(&binary->id), err->text,
                    question.header.use_dwarf ? "its DWARF" : "its files");
        if (inspector->depths.count >= MAX_REMEMBERED_FAILURES)
            map_clear(&inspector->depths);
        map_put(&inspector->depths, key, depth + 1);
    }
    error_set(err, ERROR_INPUT, "its file is damaged or too large; supply another copy");
    return RESULT_BROKE_CHILD;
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
    inspector->offsets.size = 0;
    struct question question = {.header.kind = REQUEST_EXAMINE,
                                .code_path = path,
                                .names_path = "",
                                .read_answer = read_examination,
                                .out = found};
    enum result result = ask(inspector, &question, err);
    if (result == RESULT_BROKE_CHILD)
        error_wrap(err, "%s seems to be damaged", path);
    return result == RESULT_DONE;
}

static void read_sites(struct inspector *inspector, struct cursor *in, void *out)
{
    (void)inspector;
    struct site_query *query = out;
    query->rules.count = 0;
    ARRAY_EACH (site, query->sites) {
        struct code_site answer;
        cursor_read(in, &answer, sizeof answer);
        if (answer.offset != site->offset || answer.follows_call > SITE_YES || answer.rule < -1 ||
            answer.rule > (int64_t)query->rules.count)
            cursor_fail(in);
        if (in->failed)
            return;
        answer.is_return = site->is_return;
        *site = answer;
        if (answer.rule == (int64_t)query->rules.count) {
            ARRAY_RESERVE(query->rules, query->rules.count + 1);
            protocol_read_rule(in, &query->rules.items[query->rules.count++]);
        }
    }
}

bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    inspector->offsets.size = 0;
    ARRAY_EACH (site, query->sites)
        add_offset(inspector, site->offset, site->is_return);
    struct question question = {
        .header.kind = REQUEST_SITES, .read_answer = read_sites, .out = query};
    enum result result = ask_about_binary(inspector, binary, question, err);
    if (result == RESULT_DONE)
        return true;

    query->rules.count = 0;
    ARRAY_EACH (site, query->sites) {
        site->follows_call = SITE_UNKNOWN;
        site->rule = -1;
        site->function_start = site->call_target = SITE_NO_OFFSET;
    }
    return result == RESULT_BROKE_CHILD;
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
    inspector->offsets.size = 0;
    ARRAY_EACH (location, naming->locations)
        add_offset(inspector, location->offset, location->is_return);
    struct question question = {
        .header.kind = REQUEST_NAMES, .read_answer = read_names, .out = naming};
    enum result result = ask_about_binary(inspector, &naming->binary, question, err);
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
