#include "collector/profile/sql_text.h"

#include <ctype.h>
#include <strings.h>

#include "shared/base/text.h"

#define ELLIPSIS "..."
#define MIN_CAUSE_BYTES 160
#define PREFIX_BYTES 24 /* The error keeps room for a prefix such as "statement 2: ". */

static const char *skip_past(const char *at, const char *ending)
{
    const char *found = strstr(at, ending);
    return found ? found + strlen(ending) : at + strlen(at);
}

static const char *skip_word(const char *at)
{
    while (isalnum((unsigned char)*at) || *at == '_')
        at++;
    return at;
}

/* Only ClickHouse lets such comments nest. */
static const char *skip_block_comment(const char *at, enum sql_dialect dialect)
{
    for (size_t depth = 1; *at && depth > 0; at++) {
        bool opens = dialect == SQL_CLICKHOUSE && text_starts_with(at, "/*");
        if (opens || text_starts_with(at, "*/")) {
            depth = opens ? depth + 1 : depth - 1;
            at++;
        }
    }
    return at;
}

/* Returns the end of the white space or the comment at `at`, or `at` if there is neither. */
static const char *skip_blank(const char *at, enum sql_dialect dialect)
{
    if (text_starts_with(at, "--") ||
        (dialect == SQL_CLICKHOUSE &&
         (text_starts_with(at, "# ") || text_starts_with(at, "#!") || text_starts_with(at, "//"))))
        return skip_past(at, "\n");
    if (text_starts_with(at, "/*"))
        return skip_block_comment(at + 2, dialect);
    return isspace((unsigned char)*at) ? at + 1 : at;
}

/* A doubled quote needs no care, because it reads as two quoted texts in a row. */
static const char *skip_quoted(const char *at, enum sql_dialect dialect)
{
    char quote = *at++;
    for (; *at && *at != quote; at++)
        if (dialect == SQL_CLICKHOUSE && *at == '\\' && at[1])
            at++;
    return *at ? at + 1 : at;
}

static const char *skip_token(const char *at, enum sql_dialect dialect)
{
    const char *end = MAX(skip_blank(at, dialect), skip_word(at));
    if (end > at)
        return end;
    if (strchr("'\"`", *at))
        return skip_quoted(at, dialect);
    if (dialect == SQL_SQLITE && *at == '[')
        return skip_past(at, "]");
    if (dialect == SQL_CLICKHOUSE && *at == '$' && *skip_word(at + 1) == '$') {
        AUTO_FREE char *tag = string_copy_n(at, (size_t)(skip_word(at + 1) + 1 - at));
        return skip_past(at + strlen(tag), tag); /* The text is written as $tag$text$tag$. */
    }
    return at + 1;
}

char *sql_copy_statement(const char **text, enum sql_dialect dialect)
{
    const char *start = *text;
    while (*start == ';' || skip_blank(start, dialect) > start)
        start = skip_token(start, dialect);
    const char *end = start;
    while (*end && *end != ';')
        end = skip_token(end, dialect);
    *text = end;
    return end > start ? string_copy_n(start, (size_t)(end - start)) : NULL;
}

void sql_catalog_deinit(struct sql_catalog *catalog)
{
    names_deinit(&catalog->tables);
    ARRAY_EACH (columns, catalog->columns)
        buffer_deinit(columns);
    ARRAY_FREE(catalog->columns);
}

void sql_catalog_add(struct sql_catalog *catalog, const char *table, const char *column)
{
    uint32_t number = names_intern(&catalog->tables, table);
    while (number >= catalog->columns.count)
        ARRAY_PUSH(catalog->columns, (struct buffer){0});
    struct buffer *columns = &catalog->columns.items[number];
    buffer_printf(columns, "%s%s", columns->size ? ", " : "", column);
}

static void append_cut(struct buffer *out, const char *text, size_t max_bytes)
{
    if (strlen(text) <= max_bytes)
        buffer_append_string(out, text);
    else
        buffer_printf(out, "%.*s" ELLIPSIS, (int)(max_bytes - strlen(ELLIPSIS)), text);
}

static void append_to_error(struct buffer *list, struct error *err)
{
    size_t room = sizeof err->text - PREFIX_BYTES;
    SCOPED_BUFFER text = {0};
    append_cut(&text, err->text, MAX(MIN_CAUSE_BYTES, room - MIN(room, list->size)));
    append_cut(&text, buffer_string(list), room - text.size);
    error_set(err, err->kind, "%s", buffer_string(&text));
}

void sql_catalog_list_views(const struct sql_catalog *catalog, struct error *err)
{
    SCOPED_BUFFER list = {0};
    ARRAY_EACH (table, catalog->tables.list)
        if (**table != '_')
            buffer_printf(&list, "%s%s", list.size ? ", " : "; the views are ", *table);
    append_to_error(&list, err);
}

static bool names_table(const char *statement, enum sql_dialect dialect, const char *table)
{
    for (const char *at = statement; *at; at = skip_token(at, dialect)) {
        const char *word = strchr("\"`[", *at) ? at + 1 : at;
        if ((size_t)(skip_word(word) - word) == strlen(table) &&
            strncasecmp(word, table, strlen(table)) == 0)
            return true;
    }
    return false;
}

void sql_catalog_list_columns(const struct sql_catalog *catalog, const char *statement,
                              enum sql_dialect dialect, struct error *err)
{
    SCOPED_BUFFER list = {0};
    for (uint32_t i = 0; i < catalog->columns.count; i++) {
        const char *table = names_text(&catalog->tables, i);
        if (names_table(statement, dialect, table))
            buffer_printf(&list, "; %s has %s", table, buffer_string(&catalog->columns.items[i]));
    }
    if (list.size > 0)
        append_to_error(&list, err);
    else
        sql_catalog_list_views(catalog, err);
}
