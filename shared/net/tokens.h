/* Bearer tokens: the collector's list of accepted tokens, and the file that holds a client's token.
 *
 * Error messages never quote these files, because any word in them may be a misplaced secret. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

enum role {
    ROLE_NONE,
    ROLE_AGENT,
    ROLE_READ,
    ROLE_UPLOAD,
    ROLE_ADMIN, /* An admin has all the other roles. */
};

/* Tokens are kept and compared as SHA-256 digests, so that the time a comparison takes reveals
 * nothing, not even their length. */
struct token_digest {
    uint8_t bytes[32];
};

struct token {
    char *name;
    enum role role;
    struct token_digest digest;
    int line_number;
};

/* A zeroed struct is an empty list. */
struct tokens {
    ARRAY(struct token) list;
};

const char *role_name(enum role role);
struct token_digest token_digest(const char *secret);
bool token_has_role(const struct token *token, enum role role);

/* Reads lines of NAME ROLE TOKEN. A failure leaves the list as it was. */
bool tokens_load(struct tokens *tokens, const char *path, struct error *err);
void tokens_deinit(struct tokens *tokens);
/* Returns NULL for an unknown token. The result is valid until the next tokens_load. */
const struct token *tokens_find(const struct tokens *tokens, const struct token_digest *digest);

/* Returns the one token in a file, which holds it alone or as a NAME ROLE TOKEN line. The caller
 * frees it. */
char *token_file_read(const char *path, struct error *err);
