/* The child's end of the socket to its inspector. protocol.h gives the messages. */
#pragma once
#include "collector/model/binary.h"
#include "shared/base/buffer.h"

/* These return false once the parent has gone. The two parts form one message. */
bool parent_receive_request(struct buffer *request);
bool parent_send(const struct buffer *head, const struct buffer *body);

/* The path of the stored file, which the caller frees, or NULL. A miss is remembered until the next
 * request. */
char *parent_find_companion(const struct companion *companion);
