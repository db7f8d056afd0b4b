/* The main loop of the child process. It confines itself, and then serves requests from the socket
 * on its standard input until the parent closes it. protocol.h describes the messages. */
#include <errno.h>
#include <inttypes.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "collector/inspector/child/code_profiles.h"
#include "collector/inspector/child/disassembly.h"
#include "collector/inspector/child/fit.h"
#include "collector/inspector/child/function_code.h"
#include "collector/inspector/child/jit_sites.h"
#include "collector/inspector/child/names.h"
#include "collector/inspector/child/sites.h"
#include "collector/inspector/child/source_paths.h"
#include "collector/inspector/dwarf/split_file.h"
#include "collector/inspector/inspector.h"
#include "collector/inspector/protocol.h"
#include "collector/inspector/sandbox.h"
#include "shared/base/files.h"
#include "shared/base/resources.h"

#define MEMORY_LIMIT_BYTES (4 * GIB)
#define CACHE_HEAP_BYTES GIB
/* Mapped files are page cache, which the kernel can reclaim, so they have a larger budget. */
#define CACHE_MAPPED_BYTES (4 * GIB)

enum {
    MAX_CACHED_IMAGES = 1024,
    SPARE_DESCRIPTORS = 16,
    ORPHAN_GRACE_S = 5,
};

struct cached_image {
    struct map_key key;
    struct image *image;
    struct image_size size;
};

struct server {
    ARRAY(struct cached_image) cache; /* The least recently used image comes first. */
    size_t max_images;
    struct companion_source companions;

    /* These fields belong to the current request. */
    struct request_header header;
    const char *paths[FILE_ROLE_COUNT];
    struct descriptors files;
    struct map missing_companions; /* The ids of the dwz and dwo files that the parent lacks. */
    struct buffer received, result;
};

/* Receives one message from the parent, with its descriptors. Exits if the parent has gone. */
static void receive_message(struct buffer *message, struct descriptors *attached)
{
    uint32_t size;
    message->size = 0;
    sandbox_allow_descriptors(true);
    if (!protocol_receive(STDIN_FILENO, &size, sizeof size, attached) ||
        size > PROTOCOL_MAX_MESSAGE_BYTES ||
        !protocol_receive(STDIN_FILENO, buffer_reserve(message, size), size, attached))
        _exit(EXIT_SUCCESS);
    sandbox_allow_descriptors(false);
    message->size = size;
}

/* Sends one message, in a single write so that the parent wakes only once. The text may be NULL.
 * Exits if the parent has gone. */
static void send_message(uint8_t first_byte, const char *text, const struct buffer *body)
{
    SCOPED_BUFFER message = {0};
    uint32_t size = (uint32_t)(1 + (text ? strlen(text) + 1 : 0) + body->size);
    buffer_append(&message, &size, sizeof size);
    buffer_append_byte(&message, first_byte);
    if (text)
        protocol_write_text(&message, text);
    buffer_append(&message, body->data, body->size);
    if (!file_write_all(STDIN_FILENO, message.data, message.size))
        _exit(EXIT_SUCCESS);
}

static int request_companion(void *context, const struct companion *companion)
{
    struct server *server = context;
    struct map_key key = binary_id_key(&companion->id);
    if (map_get(&server->missing_companions, key))
        return -1;
    SCOPED_BUFFER message = {0};
    protocol_write_companion(&message, companion);
    buffer_append_byte(&message, companion->rejects_stored_file);
    send_message(PROTOCOL_COMPANION_REQUEST, NULL, &message);
    struct descriptors attached = {0};
    receive_message(&message, &attached);
    if (attached.count > 0)
        return attached.fds[0];
    map_put(&server->missing_companions, key, true);
    return -1;
}

static struct image *remove_from_cache(struct server *server, size_t i)
{
    struct cached_image *items = server->cache.items, removed = items[i];
    server->cache.count--;
    memmove(&items[i], &items[i + 1], (server->cache.count - i) * sizeof *items);
    return removed.image;
}

/* Maps the request's files. An unreadable one is left out, and image_problem then says why. */
static struct image *create_image(struct server *server, struct error *err)
{
    struct image_parts parts = {.kind = server->header.binary_kind,
                                .use_dwarf = server->header.use_dwarf,
                                .companions = &server->companions};
    int *next_fd = server->files.fds;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        const char *path = server->paths[role];
        errno = server->header.open_errno[role];
        if (errno != 0)
            error_errno(&parts.problem, "opening %s", path);
        else if (path[0])
            parts.files[role] = elf_file_map(file_take(next_fd++), path, &parts.problem);
    }
    return image_create(&parts, err);
}

/* Keeps the most recently used images that fit into the budgets, and also the most recently used
 * one that does not fit. Without that exception, a binary with very large debuginfo would be closed
 * whenever another binary is used, and would take seconds to load again for every request. */
static void trim_cache(struct server *server)
{
    struct image_size total = {0};
    bool made_exception = false;
    for (size_t i = server->cache.count; i > 0; i--) {
        struct image_size sum = server->cache.items[i - 1].size;
        sum.heap_bytes += total.heap_bytes;
        sum.mapped_bytes += total.mapped_bytes;
        if (sum.heap_bytes <= CACHE_HEAP_BYTES && sum.mapped_bytes <= CACHE_MAPPED_BYTES)
            total = sum;
        else if (!made_exception)
            made_exception = true;
        else
            image_destroy(remove_from_cache(server, i - 1));
    }
    if (server->cache.count > server->max_images)
        image_destroy(remove_from_cache(server, 0));
}

static void examine(struct server *server, struct error *status)
{
    int fd = file_take(&server->files.fds[0]);
    OWNED(elf_file) file = elf_file_map(fd, server->paths[FILE_ROLE_CODE], status);
    AUTO_FREE dwo_id_list units = {0};
    if (!file || !split_file_list_units(file, &units, status))
        return;
    struct examination found = image_examine_file(file);
    buffer_append_varint(&server->result, found.features);
    protocol_write_companion(&server->result, &found.debuglink);
    protocol_write_id(&server->result, units.count ? &units.items[0] : &found.companion_id);
    ARRAY_EACH (id, units)
        protocol_write_id(&server->result, id);
}

static void compare(struct server *server, struct cursor in, struct error *status)
{
    int *fds = server->files.fds;
    OWNED(elf_file) file = elf_file_map(file_take(&fds[0]), server->paths[0], status);
    OWNED(elf_file) other = elf_file_map(file_take(&fds[1]), server->paths[1], status);
    if (file && other)
        buffer_append_varint(&server->result,
                             fit_compare(file, other, (uint32_t)cursor_varint(&in)));
}

static void look_up_locations(struct server *server, struct cursor in, struct error *status)
{
    AUTO_FREE char *identity = string_format(
        "%d %d %" PRIu64 "\n%s\n%s", server->header.use_dwarf, server->header.binary_kind,
        server->header.files_stamp, server->paths[FILE_ROLE_CODE], server->paths[FILE_ROLE_NAMES]);
    struct map_key key = map_key_of_string(identity);
    struct image *image = NULL;
    for (size_t i = server->cache.count; i > 0 && !image; i--)
        if (memcmp(&server->cache.items[i - 1].key, &key, sizeof key) == 0)
            image = remove_from_cache(server, i - 1);
    if (!image)
        image = create_image(server, status);
    if (!image)
        return;

    AUTO_FREE ARRAY(struct location) locations = {0};
    while (in.left > 0 && server->header.kind != REQUEST_CODE_PROFILE) {
        uint64_t offset = cursor_varint(&in);
        ARRAY_PUSH(locations, (struct location){.offset = offset, .is_return = cursor_u8(&in)});
    }
    if (server->header.kind == REQUEST_SITES) {
        sites_write(&server->result, image, locations.items, locations.count);
    } else if (server->header.kind == REQUEST_CODE_PROFILE) {
        code_profiles_write(&server->result, image, in, status);
    } else if (server->header.kind == REQUEST_FUNCTION && locations.count == 1) {
        struct function_code code = function_code_find(image, locations.items[0].offset);
        buffer_append(&server->result, &code, sizeof code);
    } else if (server->header.kind == REQUEST_INSTRUCTIONS) {
        disassembly_write(&server->result, image, locations.items, locations.count);
    } else if (server->header.kind == REQUEST_SOURCE_PATHS) {
        source_paths_write(&server->result, image);
    } else {
        names_write(&server->result, image, locations.items, locations.count);
    }
    if (status->kind == ERROR_NONE)
        error_set(status, ERROR_NONE, "%s", image_problem(image));
    ARRAY_PUSH(server->cache, (struct cached_image){key, image, image_size(image)});
    trim_cache(server);
}

static void serve_request(struct server *server)
{
    receive_message(&server->received, &server->files);
    struct cursor in = cursor_over(server->received.data, server->received.size);
    cursor_read(&in, &server->header, sizeof server->header);
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        server->paths[role] = cursor_string(&in);
    map_clear(&server->missing_companions);
    server->result.size = 0;

    /* The parent enforces the timeout. The alarm ends an endless loop if the parent has died. */
    alarm(server->header.timeout_s + ORPHAN_GRACE_S);
    struct error status = {0};
    if (server->header.kind == REQUEST_EXAMINE)
        examine(server, &status);
    else if (server->header.kind == REQUEST_JIT_SITES)
        jit_sites_write(&server->result, in);
    else if (server->header.kind == REQUEST_COMPARE)
        compare(server, in, &status);
    else
        look_up_locations(server, in, &status);
    alarm(0);

    descriptors_deinit(&server->files);
    send_message(status.kind, status.text, &server->result);
}

static void lower_limit(int resource, rlim_t most)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur > most)
        setrlimit(resource, &(struct rlimit){.rlim_cur = most, .rlim_max = most});
}

void inspector_main(int argc, char **argv)
{
    if (argc != 2 || strcmp(argv[1], PROTOCOL_CHILD_ARGUMENT) != 0)
        return;
    prctl(PR_SET_NAME, "farstack-elf");
    lower_limit(RLIMIT_CORE, 0);
    uint64_t half_of_memory = resources_memory_bytes("") / 2;
    if (!IS_SANITIZED)
        /* Read-only mappings of files do not count toward this limit. */
        lower_limit(RLIMIT_DATA, MIN(MEMORY_LIMIT_BYTES, half_of_memory));
    file_raise_limit(); /* Each cached image keeps a descriptor for each of its files. */
    long room = (sysconf(_SC_OPEN_MAX) - SPARE_DESCRIPTORS) / FILE_ROLE_COUNT;
    struct server server = {.max_images = (size_t)MAX(1, MIN(room, MAX_CACHED_IMAGES)),
                            .companions = {.open = request_companion, .context = &server}};

    struct error status = {0};
    sandbox_enter(&status);
    send_message(status.kind, status.text, &server.result);
    for (;;)
        serve_request(&server);
}
