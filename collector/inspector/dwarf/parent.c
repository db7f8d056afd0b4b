#include "collector/inspector/dwarf/parent.h"

#include <unistd.h>

#include "collector/inspector/protocol.h"
#include "shared/base/files.h"

static struct map misses;

static bool receive(void *out, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = read(STDIN_FILENO, (char *)out + done, size - done);
        if (count <= 0)
            return false;
        done += (size_t)count;
    }
    return true;
}

static bool receive_message(struct buffer *message)
{
    uint32_t size;
    message->size = 0;
    if (!receive(&size, sizeof size) || size > PROTOCOL_MAX_MESSAGE_BYTES ||
        !receive(buffer_reserve(message, size), size))
        return false;
    message->size = size;
    return true;
}

bool parent_receive_request(struct buffer *request)
{
    map_clear(&misses);
    return receive_message(request);
}

bool parent_send(const struct buffer *head, const struct buffer *body)
{
    uint32_t size = (uint32_t)(head->size + body->size);
    SCOPED_BUFFER message = {0}; /* In one piece, it wakes the parent once. */
    buffer_append(&message, &size, sizeof size);
    buffer_append(&message, head->data, head->size);
    buffer_append(&message, body->data, body->size);
    return file_write_all(STDIN_FILENO, message.data, message.size);
}

char *parent_find_companion(const struct companion *companion)
{
    struct map_key key = binary_id_key(&companion->id);
    if (map_get(&misses, key))
        return NULL;
    SCOPED_BUFFER question = {0};
    SCOPED_BUFFER path = {0};
    buffer_append_byte(&question, PROTOCOL_QUESTION);
    protocol_write_companion(&question, companion);
    if (parent_send(&question, &path) && receive_message(&path) && path.size > 1)
        return buffer_take_string(&path);
    map_put(&misses, key, true);
    return NULL;
}
