#include "collector/profile/warning.h"

#include <stdio.h>

const char *const duty_names[DUTY_COUNT] = {"nothing", "storing", "expiring", "forwarding",
                                            "reading"};

const struct warning_type warning_types[WARNING_KIND_COUNT] = {
    [WARNING_DISK_FULL] = {"disk_full", DUTY_STORING,
                           "the disk is full, so samples cannot be stored; free some space"},
    [WARNING_DAMAGE] = {"database_damaged", DUTY_STORING,
                        "the database is damaged, so some samples cannot be stored, read or "
                        "deleted; stop the collector and run `farstack check --repair`"},
    [WARNING_WRITES_FAILING] = {"writes_failing", DUTY_STORING,
                                "the database cannot be written, so samples cannot be stored; "
                                "check whether its disk is read-only, full or failing"},
    [WARNING_LOCKED] = {"database_locked", DUTY_STORING,
                        "the database is locked by another program, so samples cannot be stored; "
                        "end that program's transaction"},
    [WARNING_WRITER_STUCK] = {"writer_stuck", DUTY_STORING,
                              "the database's writer is stuck, so samples are not being stored; "
                              "check whether the disk responds"},
    [WARNING_INSPECTORS] = {"inspectors_failing", DUTY_STORING,
                            "the inspectors, which read binaries, cannot start, so samples cannot "
                            "be unwound and stored; check the limits on processes, files and "
                            "memory"},
    [WARNING_BATCHES_FAILING] = {"batches_failing", DUTY_STORING,
                                 "one batch after another cannot be stored; see the log"},
    [WARNING_UPKEEP_FAILING] = {"retention_failing", DUTY_EXPIRING,
                                "retention is failing, so old samples are not being deleted or "
                                "merged; see the log"},
    [WARNING_OVER_MAX_SIZE] = {"over_max_size", DUTY_EXPIRING,
                               "the database is over --max-size, with only the newest samples "
                               "left; raise the limit"},
    [WARNING_RETENTION_HELD] = {"retention_held", DUTY_EXPIRING,
                                "samples that may be past --retention are being kept, because the "
                                "clock has jumped; check the clock"},
    [WARNING_CLOCK] = {"clock_jumped", DUTY_NONE,
                       "the clock has jumped, so retention does not follow it; check the clock"},
    [WARNING_FORWARDING] = {"forwarding_failing", DUTY_FORWARDING,
                            "forwarding to ClickHouse, or its retention there, is failing"},
    [WARNING_FORWARDING_STUCK] = {"forwarding_stuck", DUTY_FORWARDING,
                                  "ClickHouse does not answer, so samples are not being "
                                  "forwarded; check its load and the network"},
    [WARNING_LOG_PINNED] = {"log_pinned", DUTY_NONE,
                            "a reader pins the write-ahead log; end its query or transaction"},
    [WARNING_UNREADABLE] = {"unreadable", DUTY_READING,
                            "the data directory or ClickHouse cannot be read"},
};

void warning_list_set(struct warning_list *list, enum warning_kind kind, const char *text)
{
    snprintf(list->texts[kind], WARNING_TEXT_BYTES, "%s", text ?: warning_types[kind].summary);
}

bool warning_list_is_ready(const struct warning_list *list)
{
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++)
        if (*list->texts[kind] && warning_types[kind].stops != DUTY_NONE)
            return false;
    return true;
}
