/* Bearer tokens: the collector's list of them, and the file that holds a client's own.
 *
 * No message quotes these files, since any word in them may be a secret in the wrong place. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

enum role {
    ROLE_NONE,
    ROLE_AGENT,
    ROLE_READ,
    ROLE_UPLOAD,
    ROLE_ADMIN, /* All of the above. */
};

/* Tokens are kept and compared as SHA-256, so that not even their length shows in the timing. */
struct token_digest {
    uint8_t bytes[32];
};

struct token {
    char *name;
    enum role role;
    struct token_digest digest;
    int line_number;
};

/* All zeroes is an empty list. */
struct tokens {
    ARRAY(struct token) list;
};

const char *role_name(enum role role);
struct token_digest token_digest(const char *secret);
bool token_has_role(const struct token *token, enum role role);

/* Reads lines of NAME ROLE TOKEN. A failure leaves the list as it was. */
bool tokens_load(struct tokens *tokens, const char *path, struct error *err);
void tokens_deinit(struct tokens *tokens);
/* NULL if it is unknown. The result lives until the next load. */
const struct token *tokens_find(const struct tokens *tokens, const struct token_digest *digest);

/* Reads a file with one token, alone or as a NAME ROLE TOKEN line. The caller frees it. */
char *token_file_read(const char *path, struct error *err);
