/* Serves the stored binaries, debug files and source files to debuginfod clients and to peers. */
#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>

#include "collector/binaries/offers.h"
#include "collector/binaries/relatives.h"
#include "collector/binaries/source_pack.h"
#include "collector/http/exchange.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

/* A file is sent in pieces, because libevent passes a piece's length to OpenSSL as an int. */
#define PIECE_BYTES (16 * MIB)

/* Returns the binary's file of the requested type, or NULL. Debuginfod clients cache a response for
 * ever, so "debuginfo" never returns a file without DWARF. Other collectors request "names", which
 * may have only a symbol table. An agent's symbol list is never served. */
static const struct binary_file *choose_file(const struct binary_record *record, const char *type)
{
    const struct binary_file *code = &record->files[FILE_ROLE_CODE];
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    if (strcmp(type, "executable") == 0 && (code->features & FILE_HAS_CODE))
        return code;
    if (strcmp(type, "debuginfo") == 0 && (names->features & FILE_HAS_DWARF))
        return names;
    if (strcmp(type, "names") == 0 && peer_offer_of(record).names_features)
        return names;
    return NULL;
}

static bool are_different_programs(const struct relative *a, const struct relative *b)
{
    uint64_t first = a->record.id.fingerprint, second = b->record.id.fingerprint;
    /* The fingerprint of a file without code cannot be compared with that of a file with code. */
    bool are_alike =
        binary_record_has_required_file(&a->record) == binary_record_has_required_file(&b->record);
    return !fingerprints_may_be_related(first, second) ||
           (are_alike && fingerprints_conflict(first, second));
}

/* Returns the binary whose file to serve, or NULL. A peer sends the fingerprint of what it wants,
 * and checks what it gets. Other clients cannot, so they get nothing if there is a choice between
 * different programs. */
static const struct binary_record *choose_binary(const relative_list *relatives,
                                                 const struct binary_id *id, const char *type,
                                                 bool *is_ambiguous)
{
    enum file_role role = strcmp(type, "executable") == 0 ? FILE_ROLE_CODE : FILE_ROLE_NAMES;
    const struct binary_record *best = NULL;
    ARRAY_EACH (relative, *relatives) {
        const struct binary_record *record = &relative->record;
        const struct binary_file *file = choose_file(record, type);
        if (id->fingerprint && relative->is_sampled && binary_id_equal(&record->id, id))
            return record;
        if (!file)
            continue;
        for (const struct relative *other = relatives->items; other < relative; other++) {
            const struct binary_file *other_file = choose_file(&other->record, type);
            *is_ambiguous |= other_file && strcmp(other_file->sha256, file->sha256) != 0 &&
                             are_different_programs(relative, other);
        }
        if (!best || binary_record_is_outranked(best, role, file))
            best = record;
    }
    return *is_ambiguous && !id->fingerprint ? NULL : best;
}

/* Makes the file the response's body, without reading it into memory. */
static bool attach(struct evhttp_request *request, const char *path, uint64_t size)
{
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC);
    struct evbuffer_file_segment *segment =
        fd < 0 ? NULL : evbuffer_file_segment_new(fd, 0, (ev_off_t)size, EVBUF_FS_CLOSE_ON_FREE);
    if (!segment)
        return false;
    file_take(&fd);
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    if (!tls_is_on(exchange_socket(request))) /* The flag selects sendfile instead of mmap. */
        evbuffer_set_flags(body, EVBUFFER_FLAG_DRAINS_TO_FD);
    for (uint64_t offset = 0; offset < size; offset += PIECE_BYTES)
        if (evbuffer_add_file_segment(body, segment, (ev_off_t)offset,
                                      (ev_off_t)MIN(size - offset, PIECE_BYTES)) != 0)
            return false; /* libevent has already freed the segment. */
    evbuffer_file_segment_free(segment);
    return true;
}

/* The path is only a key in the binary's pack of source files, and is never opened. */
static void serve_source(struct exchange *exchange, const struct binary_id *id, const char *encoded)
{
    struct evhttp_request *request = exchange->request;
    AUTO_FREE char *path = evhttp_uridecode(encoded, false, NULL);
    SCOPED(source_pack) pack = {0};
    SCOPED_BUFFER text = {0};
    struct error err;
    if (!source_pack_open_stored(&pack, exchange->settings->files_dir, id, &err) ||
        !source_pack_read(&pack, path, &text, &err)) {
        if (err.errno_value == ENOENT)
            exchange_reply_text(request, HTTP_NOTFOUND, "not found");
        else
            exchange_reply_error(request, HTTP_INTERNAL, "%s", err.text);
        return;
    }
    evbuffer_add(evhttp_request_get_output_buffer(request), buffer_string(&text), text.size);
    exchange_add_number(request, "X-DEBUGINFOD-SIZE", text.size);
    exchange_reply(request, HTTP_OK, "application/octet-stream");
}

void buildid_serve(struct exchange *exchange)
{
    struct evhttp_request *request = exchange->request;
    AUTO_FREE char *hex = string_copy(exchange->path_suffix);
    char *type = hex;
    strsep(&type, "/");
    struct binary_id id;
    struct error err;
    if (!type || !binary_id_parse(&id, hex)) {
        exchange_reply_text(request, HTTP_NOTFOUND, "not found");
        return;
    }
    if (text_starts_with(type, "source/")) {
        serve_source(exchange, &id, text_after(type, "source"));
        return;
    }
    if (!exchange_count(request, "fingerprint", UINT64_MAX, &id.fingerprint, &err)) {
        exchange_reply_error(request, HTTP_BADREQUEST, "%s", err.text);
        return;
    }
    struct catalog *catalog = exchange->settings->catalog;
    AUTO_FREE relative_list relatives = catalog_list_relatives(catalog, &id);
    bool is_ambiguous = false;
    const struct binary_record *chosen = choose_binary(&relatives, &id, type, &is_ambiguous);
    if (chosen)
        catalog_check_files(catalog, &chosen->id, CATALOG_QUICK_HASH_BYTES);
    struct binary_record record;
    bool known = chosen && catalog_describe(catalog, &chosen->id, &record);
    const struct binary_file *file = known ? choose_file(&record, type) : NULL;
    if (!file) {
        exchange_reply_text(request, HTTP_NOTFOUND,
                            is_ambiguous ? "several programs have this build-id" : "not found");
        return;
    }
    AUTO_FREE char *path = string_format("%s/%s", exchange->settings->files_dir, file->sha256);
    if (!attach(request, path, file->size)) {
        exchange_reply_error(request, HTTP_INTERNAL, "opening the file: %s", strerror(errno));
        return;
    }
    exchange_add_number(request, "X-DEBUGINFOD-SIZE", file->size);
    exchange_add_number(request, OFFER_SOURCE_HEADER, file->source);
    exchange_add_number(request, OFFER_FEATURES_HEADER, file->features);
    exchange_reply(request, HTTP_OK, "application/octet-stream");
}

void buildid_serve_offers(struct exchange *exchange)
{
    struct evhttp_request *request = exchange->request;
    struct catalog_cursor cursor = {0};
    struct error err;
    if (!exchange_count(request, "run", INT64_MAX, &cursor.run, &err) ||
        !exchange_count(request, "version", INT64_MAX, &cursor.version, &err)) {
        exchange_reply_error(request, HTTP_BADREQUEST, "%s", err.text);
        return;
    }
    SCOPED(peer_offers) offers = {0};
    catalog_list_offers(exchange->settings->catalog, &cursor, &offers);
    SCOPED_BUFFER text = {0};
    ARRAY_EACH (offer, offers.list)
        peer_offer_format(offer, &text);
    evbuffer_add(evhttp_request_get_output_buffer(request), buffer_string(&text), text.size);
    exchange_add_number(request, OFFERS_RUN_HEADER, cursor.run);
    exchange_add_number(request, OFFERS_VERSION_HEADER, cursor.version);
    exchange_reply(request, HTTP_OK, "text/plain");
}
