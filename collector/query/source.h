/* Where reports get their samples: so far, the SQLite database in a data directory.
 *
 * Each call sees one consistent state, also while a collector writes. One thread a source. */
#pragma once
#include "collector/inspect/companion.h"
#include "collector/query/profile.h"
#include "collector/query/render.h"
#include "collector/query/status.h"
#include "collector/store/database.h"

struct source;

struct source *source_create(const char *data_dir, struct error *err);
void source_destroy(struct source *source); /* Accepts NULL. */
DEFINE_OWNED(source)

/* Fills an empty profile. Finding no samples is not a failure. */
bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err);
bool source_status(struct source *source, const struct status_request *request,
                   struct status *status, struct error *err);
bool source_pending(struct source *source, struct database_pending *pending, struct error *err);

/* Fills an empty table with a row for each binary; see enum binary_column. */
bool source_binaries(struct source *source, struct table *table, struct error *err);
/* Visits each companion that is lacking, with the path at which an agent saw its binary. */
typedef void source_need_visitor(void *context, const char *binary_path,
                                 const struct companion *companion);
bool source_each_need(struct source *source, source_need_visitor *visit, void *context,
                      struct error *err);

/* Runs statements that only read, and renders each one's result, of at most limit rows unless
 * that is 0, as it comes. */
bool source_sql(struct source *source, const char *text, size_t limit, struct renderer *renderer,
                struct error *err);
