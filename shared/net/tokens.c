#include "shared/net/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include "shared/base/files.h"

enum {
    MAX_TOKEN_BYTES = 1024,
    LINE_WORDS = 3,
};

static const char *const role_names[] = {"none", "agent", "read", "upload", "admin"};

const char *role_name(enum role role)
{
    return role_names[role];
}

struct token_digest token_digest(const char *secret)
{
    struct token_digest digest;
    if (!SHA256((const uint8_t *)secret, strlen(secret), digest.bytes))
        abort();
    return digest;
}

bool token_has_role(const struct token *token, enum role role)
{
    return token->role == role || token->role == ROLE_ADMIN;
}

struct line {
    char *rest; /* The part of the file that is still unread. */
    int number;
    char *words[LINE_WORDS];
    size_t word_count; /* This counts all words, though `words` keeps only the first few. */
};

static char *unquote(char *word)
{
    size_t length = strlen(word);
    if (length < 3 || !strchr("\"'", *word) || word[length - 1] != *word)
        return word;
    word[length - 1] = '\0';
    return word + 1;
}

/* Advances to the next line that has words outside a comment. Returns false at the end. */
static bool next_line(struct line *line)
{
    line->word_count = 0;
    while (line->rest && line->word_count == 0) {
        char *text = strsep(&line->rest, "\n");
        line->number++;
        for (char *word; (word = strtok_r(text, " \t", &text)) && *word != '#'; line->word_count++)
            if (line->word_count < LINE_WORDS)
                line->words[line->word_count] = unquote(word);
    }
    return line->word_count > 0;
}

/* Checks that a token can be sent in an HTTP header. */
static bool check_secret(const char *secret, struct error *err)
{
    for (const char *at = secret; *at; at++)
        if ((uint8_t)*at <= ' ' || (uint8_t)*at > '~')
            return error_set(err, ERROR_USAGE,
                             "character %td of the token is not printable ASCII; type it again",
                             at - secret + 1);
    return strlen(secret) <= MAX_TOKEN_BYTES ||
           error_set(err, ERROR_USAGE, "a token has at most %d characters", MAX_TOKEN_BYTES);
}

static enum role parse_role(const char *word)
{
    for (enum role role = ROLE_AGENT; role <= ROLE_ADMIN; role++)
        if (strcasecmp(word, role_names[role]) == 0)
            return role;
    return ROLE_NONE;
}

static bool add_token(struct tokens *tokens, const struct line *line, struct error *err)
{
    if (line->word_count != LINE_WORDS)
        return error_set(err, ERROR_USAGE,
                         "expected the 3 words NAME ROLE TOKEN with spaces between, not %zu",
                         line->word_count);
    enum role role = parse_role(line->words[1]);
    if (role == ROLE_NONE)
        return error_set(err, ERROR_USAGE,
                         "the second word must be a role: agent, read, upload or admin");
    if (!check_secret(line->words[2], err))
        return false;
    struct token_digest digest = token_digest(line->words[2]);
    const struct token *twin = tokens_find(tokens, &digest);
    if (twin && twin->role != role)
        return error_set(err, ERROR_USAGE,
                         "line %d gives the same token another role; make one token for each",
                         twin->line_number);
    ARRAY_PUSH(tokens->list,
               (struct token){string_copy(line->words[0]), role, digest, line->number});
    return true;
}

bool tokens_load(struct tokens *tokens, const char *path, struct error *err)
{
    AUTO_FREE char *text = file_read_settings(path, err);
    if (!text)
        return false;
    SCOPED(tokens) loaded = {0};
    for (struct line line = {.rest = text}; next_line(&line);)
        if (!add_token(&loaded, &line, err))
            return error_wrap(err, "%s line %d", path, line.number);
    struct tokens previous = *tokens;
    *tokens = loaded;
    loaded = previous;
    return true;
}

void tokens_deinit(struct tokens *tokens)
{
    ARRAY_EACH (token, tokens->list)
        free(token->name);
    ARRAY_FREE(tokens->list);
}

const struct token *tokens_find(const struct tokens *tokens, const struct token_digest *digest)
{
    const struct token *found = NULL;
    ARRAY_EACH (token, tokens->list)
        if (CRYPTO_memcmp(&token->digest, digest, sizeof *digest) == 0)
            found = token;
    return found;
}

static bool find_only_secret(struct line *line, const char **secret, struct error *err)
{
    if (!next_line(line))
        return error_set(err, ERROR_USAGE, "the file holds no token");
    bool has_role = line->word_count == LINE_WORDS && parse_role(line->words[1]) != ROLE_NONE;
    if (line->word_count != 1 && !has_role)
        return error_set(err, ERROR_USAGE, "expected a token alone, or NAME ROLE TOKEN");
    *secret = line->words[line->word_count - 1];
    return check_secret(*secret, err) &&
           (!next_line(line) || error_set(err, ERROR_USAGE, "the file must hold only one token"));
}

char *token_file_read(const char *path, struct error *err)
{
    AUTO_FREE char *text = file_read_settings(path, err);
    if (!text)
        return NULL;
    struct line line = {.rest = text};
    const char *secret = "";
    if (find_only_secret(&line, &secret, err))
        return string_copy(secret);
    error_wrap(err, "%s line %d", path, line.number);
    return NULL;
}
