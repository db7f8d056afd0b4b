/* The main loop of the child process. It confines itself, and then serves requests from the socket
 * on its standard input until the parent closes it. protocol.h describes the messages. */
#include <errno.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "collector/inspector/child/names.h"
#include "collector/inspector/child/sites.h"
#include "collector/inspector/inspector.h"
#include "collector/inspector/protocol.h"
#include "collector/inspector/sandbox.h"
#include "shared/base/files.h"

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
    struct map missing_companions; /* The ids that the parent did not find during this request. */
    ARRAY(struct location) locations;
    struct buffer received, result;
};

struct request {
    struct request_header header;
    const char *paths[FILE_ROLE_COUNT];
    struct descriptors files;
};

static bool receive_all(void *out, size_t size, struct descriptors *attached)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = protocol_receive(STDIN_FILENO, (char *)out + done, size - done, attached);
        if (count <= 0)
            return false;
        done += (size_t)count;
    }
    return true;
}

/* Exits if the parent has gone. */
static void receive_message(struct buffer *message, struct descriptors *attached)
{
    uint32_t size;
    message->size = 0;
    if (!receive_all(&size, sizeof size, attached) || size > PROTOCOL_MAX_MESSAGE_BYTES ||
        !receive_all(buffer_reserve(message, size), size, attached))
        _exit(EXIT_SUCCESS);
    message->size = size;
}

/* Sends one message, in a single write so that the parent wakes only once. The text may be NULL.
 * Exits if the parent has gone. */
static void send_message(uint8_t first_byte, const char *text, const struct buffer *body)
{
    SCOPED_BUFFER message = {0};
    uint32_t size = 0;
    buffer_append(&message, &size, sizeof size);
    buffer_append_byte(&message, first_byte);
    if (text)
        protocol_write_text(&message, text);
    buffer_append(&message, body->data, body->size);
    size = (uint32_t)(message.size - sizeof size);
    memcpy(message.data, &size, sizeof size);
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
    send_message(PROTOCOL_COMPANION_REQUEST, NULL, &message);
    struct descriptors attached = {0};
    receive_message(&message, &attached);
    if (attached.count > 0)
        return attached.fds[0];
    map_put(&server->missing_companions, key, true);
    return -1;
}

/* Maps the files of a request. A file that is absent stays NULL. So does one that cannot be read,
 * which also sets problem. */
static void map_files(struct request *request, struct elf_file *files[FILE_ROLE_COUNT],
                      struct error *problem)
{
    int *next_fd = request->files.fds;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        const char *path = request->paths[role];
        errno = request->header.open_errno[role];
        if (errno != 0)
            error_errno(problem, "opening %s", path);
        else if (path[0])
            files[role] = elf_file_map(file_take(next_fd++), path, problem);
    }
}

static struct cached_image remove_from_cache(struct server *server, size_t i)
{
    struct cached_image *items = server->cache.items, removed = items[i];
    server->cache.count--;
    memmove(&items[i], &items[i + 1], (server->cache.count - i) * sizeof *items);
    return removed;
}

/* Finds or creates the image for a request, and makes it the last one in the cache. */
static struct image *get_image(struct server *server, struct request *request, struct error *err)
{
    const struct request_header *header = &request->header;
    AUTO_FREE char *identity =
        string_format("%d %d\n%s\n%s", header->use_dwarf, header->binary_kind,
                      request->paths[FILE_ROLE_CODE], request->paths[FILE_ROLE_NAMES]);
    struct cached_image entry = {.key = map_key_of_string(identity)};
    for (size_t i = server->cache.count; i > 0 && !entry.image; i--)
        if (memcmp(&server->cache.items[i - 1].key, &entry.key, sizeof entry.key) == 0)
            entry = remove_from_cache(server, i - 1);
    if (!entry.image) {
        struct image_parts parts = {.kind = header->binary_kind,
                                    .use_dwarf = header->use_dwarf,
                                    .companions = &server->companions};
        map_files(request, parts.files, &parts.problem);
        entry.image = image_create(&parts, err);
    }
    if (entry.image)
        ARRAY_PUSH(server->cache, entry);
    return entry.image;
}

/* Keeps the most recently used images that fit into the budgets, and also the most recently used
 * one that does not fit. Without that exception, a binary with very large debuginfo would be closed
 * whenever another binary is used, and would take seconds to load again for every request. */
static void trim_cache(struct server *server)
{
    struct cached_image *newest = &server->cache.items[server->cache.count - 1];
    newest->size = image_size(newest->image);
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
            image_destroy(remove_from_cache(server, i - 1).image);
    }
    if (server->cache.count > server->max_images)
        image_destroy(remove_from_cache(server, 0).image);
}

static void examine(struct request *request, struct buffer *result, struct error *status)
{
    OWNED(elf_file)
    file = elf_file_map(file_take(&request->files.fds[0]), request->paths[FILE_ROLE_CODE], status);
    if (!file)
        return;
    struct examination found = image_examine_file(file);
    buffer_append_varint(result, found.features);
    protocol_write_companion(result, &found.debuglink);
    protocol_write_id(result, &found.companion_id);
}

static void look_up_locations(struct server *server, struct request *request, struct error *status)
{
    struct image *image = get_image(server, request, status);
    if (!image)
        return;
    if (request->header.kind == REQUEST_SITES)
        sites_write(&server->result, image, server->locations.items, server->locations.count);
    else
        names_write(&server->result, image, server->locations.items, server->locations.count);
    error_set(status, ERROR_NONE, "%s", image_problem(image));
    trim_cache(server);
}

static void receive_request(struct server *server, struct request *request)
{
    receive_message(&server->received, &request->files);
    struct cursor in = cursor_over(server->received.data, server->received.size);
    cursor_read(&in, &request->header, sizeof request->header);
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        request->paths[role] = cursor_string(&in);
    server->locations.count = 0;
    while (in.left > 0) {
        struct location location = {.offset = cursor_varint(&in)};
        location.is_return = cursor_u8(&in);
        ARRAY_PUSH(server->locations, location);
    }
}

static void serve_request(struct server *server)
{
    struct request request = {0};
    receive_request(server, &request);
    map_clear(&server->missing_companions);
    server->result.size = 0;

    /* The parent enforces the timeout. The alarm ends an endless loop if the parent has died. */
    alarm(request.header.timeout_s + ORPHAN_GRACE_S);
    struct error status = {0};
    if (request.header.kind == REQUEST_EXAMINE)
        examine(&request, &server->result, &status);
    else
        look_up_locations(server, &request, &status);
    alarm(0);

    descriptors_deinit(&request.files);
    send_message(status.kind, status.text, &server->result);
}

static void lower_limit(int resource, rlim_t most)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur > most)
        setrlimit(resource, &(struct rlimit){.rlim_cur = most, .rlim_max = most});
}

/* AddressSanitizer and ThreadSanitizer reserve terabytes for their shadow memory. */
static bool has_shadow_memory(void)
{
    extern void __asan_init(void) __attribute__((weak)); /* NOLINT(bugprone-reserved-identifier) */
    extern void __tsan_init(void) __attribute__((weak)); /* NOLINT(bugprone-reserved-identifier) */
    return __asan_init != NULL || __tsan_init != NULL;
}

/* Each cached image keeps a descriptor for each of its files. */
static size_t max_cached_images(void)
{
    file_raise_limit();
    long available = (sysconf(_SC_OPEN_MAX) - SPARE_DESCRIPTORS) / FILE_ROLE_COUNT;
    return (size_t)MAX(1, MIN(available, MAX_CACHED_IMAGES));
}

void inspector_main(int argc, char **argv)
{
    if (argc != 2 || strcmp(argv[1], PROTOCOL_CHILD_ARGUMENT) != 0)
        return;
    prctl(PR_SET_NAME, "farstack-elf");
    lower_limit(RLIMIT_CORE, 0);
    if (!has_shadow_memory())
        lower_limit(RLIMIT_DATA, MEMORY_LIMIT_BYTES); /* Mapped files do not count toward it. */
    struct server server = {
        .max_images = max_cached_images(),
        .companions = {.open = request_companion, .context = &server},
    };

    struct error status = {0};
    bool is_confined = sandbox_enter(&status);
    send_message(status.kind, status.text, &server.result);
    if (!is_confined)
        _exit(EXIT_FAILURE);
    for (;;)
        serve_request(&server);
}
