/* The child process: answers requests on its standard input, a socket, until that closes. */
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "collector/inspector/child/names.h"
#include "collector/inspector/child/sites.h"
#include "collector/inspector/dwarf/companions.h"
#include "collector/inspector/dwarf/open_guard.h"
#include "collector/inspector/dwarf/parent.h"
#include "collector/inspector/inspector.h"
#include "collector/inspector/protocol.h"
#include "shared/base/files.h"

#define MEMORY_LIMIT_BYTES (4 * GIB)
#define OPEN_BUDGET_BYTES GIB

enum {
    MAX_OPEN_IMAGES = 1024,
    ORPHAN_GRACE_S = 5,
};

struct open_image {
    struct map_key key;
    struct image *image;
    size_t bytes;
};

struct server {
    ARRAY(struct open_image) images; /* Least recently used first. */
    struct buffer request, answer;
};

static struct open_image remove_image(struct server *server, size_t i)
{
    struct open_image *items = server->images.items, removed = items[i];
    memmove(&items[i], &items[i + 1], (--server->images.count - i) * sizeof *items);
    return removed;
}

/* Leaves the image last in the list. */
static struct image *use_image(struct server *server, const char *code_path, const char *names_path,
                               const struct request_header *header, struct error *err)
{
    AUTO_FREE char *identity = string_format("%d %d\n%s\n%s", header->use_dwarf,
                                             header->binary_kind, code_path, names_path);
    struct open_image wanted = {.key = map_key_of_string(identity)};
    for (size_t i = server->images.count; i > 0 && !wanted.image; i--)
        if (memcmp(&server->images.items[i - 1].key, &wanted.key, sizeof wanted.key) == 0)
            wanted = remove_image(server, i - 1);
    if (!wanted.image)
        wanted.image =
            image_create(code_path, names_path, header->use_dwarf, header->binary_kind, err);
    if (wanted.image)
        ARRAY_PUSH(server->images, wanted);
    return wanted.image;
}

/* The image just used stays whatever its size, since more of its addresses are likely to come. */
static void keep_budget(struct server *server)
{
    struct open_image *last = &server->images.items[server->images.count - 1];
    last->bytes = image_bytes(last->image);
    size_t total_bytes = 0;
    ARRAY_EACH (entry, server->images)
        total_bytes += entry->bytes;
    while (server->images.count > 1 &&
           (total_bytes > OPEN_BUDGET_BYTES || server->images.count > MAX_OPEN_IMAGES)) {
        struct open_image oldest = remove_image(server, 0);
        total_bytes -= oldest.bytes;
        image_destroy(oldest.image);
    }
}

/* On success the outcome may still get a text: see protocol.h. */
static void answer_request(struct server *server, struct error *outcome)
{
    struct cursor in = cursor_over(server->request.data, server->request.size);
    struct request_header header;
    cursor_read(&in, &header, sizeof header);
    const char *code_path = cursor_string(&in);
    const char *names_path = cursor_string(&in);
    /* The parent enforces the timeout. This ends an endless loop if the parent has died. */
    alarm(header.timeout_s + ORPHAN_GRACE_S);

    if (header.kind == REQUEST_EXAMINE) {
        OWNED(elf_file) file = elf_file_create(code_path, outcome);
        if (!file)
            return;
        struct examination found = {.features = image_file_features(file)};
        companions_examine(file, &found);
        buffer_append_varint(&server->answer, found.features);
        protocol_write_companion(&server->answer, &found.debuglink);
        protocol_write_id(&server->answer, &found.companion_id);
        return;
    }
    struct image *image = use_image(server, code_path, names_path, &header, outcome);
    if (!image)
        return;
    (header.kind == REQUEST_SITES ? sites_answer : names_answer)(image, in, &server->answer);
    error_set(outcome, ERROR_NONE, "%s", image_problem(image));
    keep_budget(server);
}

static bool serve_one(struct server *server)
{
    if (!parent_receive_request(&server->request))
        return false;
    struct error outcome = {0};
    server->answer.size = 0;
    answer_request(server, &outcome);
    alarm(0);

    SCOPED_BUFFER head = {0};
    buffer_append_byte(&head, outcome.kind);
    buffer_append(&head, outcome.text, strlen(outcome.text) + 1);
    return parent_send(&head, &server->answer);
}

static void lower_limit(int resource, rlim_t most)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur > most)
        setrlimit(resource, &(struct rlimit){.rlim_cur = most, .rlim_max = most});
}

static bool is_sanitized(void)
{
    /* AddressSanitizer reserves terabytes for its shadow memory. */
    extern void __asan_init(void) __attribute__((weak)); /* NOLINT(bugprone-reserved-identifier) */
    return __asan_init != NULL;
}

void inspector_main(int argc, char **argv)
{
    if (argc != 2 || strcmp(argv[1], PROTOCOL_CHILD_ARGUMENT) != 0)
        return;
    prctl(PR_SET_NAME, "farstack-elf");
    lower_limit(RLIMIT_CORE, 0);
    if (!is_sanitized())
        lower_limit(RLIMIT_DATA, MEMORY_LIMIT_BYTES); /* Mapped files do not count. */
    open_guard_raise();

    struct server server = {0};
    while (serve_one(&server))
        continue;
    _exit(EXIT_SUCCESS);
}
