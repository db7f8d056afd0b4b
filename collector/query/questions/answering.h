/* The steps that most answers share. */
#pragma once
#include "collector/query/questions/question.h"
#include "collector/query/reports/ranking.h"

/* Opens it at the first call, so that wrong usage is reported before a missing database. */
struct source *inquiry_source(struct inquiry *inquiry, struct error *err);
void inquiry_note(struct inquiry *inquiry, const char *format, ...) PRINTF_LIKE(2);

/* Loads what the filter options select, and describes it. The request's filter is ignored. */
bool inquiry_load(struct inquiry *inquiry, struct profile_request request, struct profile *profile,
                  struct error *err);
/* Notes what the profile is of, or why it is empty, after the prefix, and sets the summary. */
void inquiry_describe(struct inquiry *inquiry, const char *prefix, const struct profile *profile);
/* The members of a summary that come from a profile. */
json_t *profile_summary(const struct profile *profile);

/* Sets index to the place of the option's value in a list that ends with NULL; 0 is the default. */
bool inquiry_choose(const struct inquiry *inquiry, const char *option, const char *const *values,
                    unsigned *index, struct error *err);
bool inquiry_order(const struct inquiry *inquiry, enum report_order *order, struct error *err);

/* An answer that is a table, as the options "format" and "limit" ask for it. Starts as zeroes. */
struct listing {
    struct renderer renderer;
    uint64_t limit;
    struct table table;
};

extern const struct option_spec listing_options[];

bool listing_init(struct listing *listing, struct inquiry *inquiry, struct error *err);
void listing_deinit(struct listing *listing);
/* Lifts the limit that a table has by default. */
void listing_prefer_all(struct listing *listing, const struct inquiry *inquiry);
bool listing_write(struct listing *listing, struct inquiry *inquiry); /* Returns true. */
