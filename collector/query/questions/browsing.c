/* For finding one's way around the data: SQL, examples of it, and the values to filter by. */
#include "collector/query/questions/answering.h"

/* Generated from schema/: a name and a text each, and then NULL. */
extern const char *const schema_examples[], *const clickhouse_examples[];

static bool answer_sql(struct inquiry *inquiry, struct error *err)
{
    SCOPED(listing) listing = {0};
    if (!listing_init(&listing, inquiry, err) || !inquiry_source(inquiry, err))
        return false;
    listing_prefer_all(&listing, inquiry);
    struct sql_request request = {inquiry->sql ?: "", listing.limit, inquiry->is_remote};
    return inquiry->source->methods->sql(inquiry->source, &request, &listing.renderer, err);
}

static bool answer_examples(struct inquiry *inquiry, struct error *err)
{
    SCOPED(listing) listing = {0};
    if (!listing_init(&listing, inquiry, err))
        return false;
    table_add_column(&listing.table, "name", "name", COLUMN_PLAIN);
    table_add_column(&listing.table, "title", "title", COLUMN_PLAIN);
    table_add_column(&listing.table, "sql", NULL, COLUMN_PLAIN);
    const char *const *example =
        inquiry->address.clickhouse.url ? clickhouse_examples : schema_examples;
    for (; *example; example += 2) {
        const char *title = example[1] + strspn(example[1], "- ");
        table_add_text(&listing.table, example[0]);
        table_add_text_n(&listing.table, title, strcspn(title, "\n"));
        table_add_text(&listing.table, example[1]);
    }
    return listing_write(&listing, inquiry);
}

/* The limit holds for each kind. */
static bool add_choices(struct listing *listing, struct source *source, unsigned kind,
                        struct error *err)
{
    const char *name = kind == VALUES_OF_EVENTS   ? "event"
                       : kind == VALUES_OF_LABELS ? "label"
                                                  : field_names[kind];
    SCOPED(names) values = {0};
    if (!source->methods->values(source, kind, &values, err))
        return false;
    size_t count = 0;
    ARRAY_EACH (value, values.list) {
        if (**value && listing->limit && count++ >= listing->limit) {
            listing->table.omitted_rows++;
        } else if (**value) {
            table_add_text(&listing->table, name);
            table_add_text(&listing->table, *value);
        }
    }
    return true;
}

static bool answer_choices(struct inquiry *inquiry, struct error *err)
{
    static const unsigned kinds[] = {VALUES_OF_EVENTS, FIELD_HOST,  FIELD_SERVICE,
                                     FIELD_COMM,       FIELD_STATE, VALUES_OF_LABELS};
    SCOPED(listing) listing = {0};
    if (!listing_init(&listing, inquiry, err) || !inquiry_source(inquiry, err))
        return false;
    table_add_column(&listing.table, "kind", "kind", COLUMN_PLAIN);
    table_add_column(&listing.table, "value", "value", COLUMN_PLAIN);
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (!add_choices(&listing, inquiry->source, kinds[i], err))
            return false;
    return listing_write(&listing, inquiry);
}

const struct question sql_question = {"sql", {listing_options}, answer_sql, "json"};
const struct question examples_question = {"examples", {listing_options}, answer_examples, "json"};
const struct question choices_question = {"choices", {listing_options}, answer_choices, "json"};
