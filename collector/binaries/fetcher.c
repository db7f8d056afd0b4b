#include "collector/binaries/fetcher.h"

#include <fcntl.h>

#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    TOTAL_TIME_FACTOR = 6,
    RETRY_STALL_FACTOR = 9, /* A server may have to unpack a large archive first. */
    RETRY_TOTAL_FACTOR = 180,
};

struct fetcher {
    struct fetcher_settings settings;
    char *public_url;
    struct inspector *inspector;
};

struct request {
    struct fetcher *fetcher;
    const struct binary_id *id;
    bool executable, is_retry;
};

char *fetcher_public_url(const char *url)
{
    const char *scheme_end = strstr(url, "://");
    const char *authority = scheme_end ? scheme_end + 3 : url;
    const char *at = memrchr(authority, '@', strcspn(authority, "/"));
    return string_format("%.*s%s", (int)(authority - url), url, at ? at + 1 : authority);
}

/* Another source may be quicker. */
static bool is_wanted(void *context)
{
    const struct request *request = context;
    const struct fetcher_settings *settings = &request->fetcher->settings;
    struct binary_record record;
    if (*settings->stop)
        return false;
    if (!catalog_describe(settings->catalog, request->id, &record))
        return true;
    if (request->executable)
        return !holdings_are_supplied(&record);
    const struct binary_file *names = &record.files[FILE_ROLE_NAMES];
    return !(names->features & FILE_HAS_DWARF) || names->source == FILE_SOURCE_AGENT;
}

static enum download_outcome download_to(struct request *request, const char *path,
                                         struct error *err)
{
    const struct fetcher_settings *settings = &request->fetcher->settings;
    AUTO_FREE char *scratch_dir = string_format("%s%s", settings->scratch_root, strrchr(path, '/'));
    bool is_retry = request->is_retry;
    struct download download = {
        .url = settings->url,
        .id = request->id,
        .executable = request->executable,
        .scratch_dir = scratch_dir,
        .target_path = path,
        .stall_ms = settings->timeout_ms * (is_retry ? RETRY_STALL_FACTOR : 1),
        .total_ms = settings->timeout_ms * (is_retry ? RETRY_TOTAL_FACTOR : TOTAL_TIME_FACTOR),
        .max_bytes = settings->max_bytes,
        .is_wanted = is_wanted,
        .context = request,
    };
    return download_run(&download, err);
}

static bool take_in(struct request *request, struct arrival *arrival, struct error *err)
{
    struct fetcher *fetcher = request->fetcher;
    file_close(&arrival->fd); /* The download has taken that file's place. */
    arrival->fd = open(arrival->path, O_RDONLY | O_CLOEXEC);
    if (arrival->fd < 0)
        return error_errno(err, "opening %s", arrival->path);
    if (!intake_run(fetcher->settings.intake, fetcher->inspector, arrival, err))
        return error_wrap(err, "refused its file");
    if (arrival->verdict == CATALOG_ADDED)
        log_info("downloaded %s/%s from %s", BINARY_ID_HEX(request->id),
                 request->executable ? "executable" : "debuginfo", fetcher->public_url);
    return true;
}

static enum download_outcome fetch(struct request *request, struct error *err)
{
    struct fetcher *fetcher = request->fetcher;
    if (!is_wanted(request))
        return DOWNLOAD_UNWANTED;
    struct arrival arrival = {*request->id};
    intake_set_origin(&arrival, FILE_SOURCE_DEBUGINFOD, fetcher->public_url);
    if (!intake_begin(fetcher->settings.intake, &arrival, err))
        return DOWNLOAD_FAILED;
    enum download_outcome outcome = download_to(request, arrival.path, err);
    if (outcome == DOWNLOAD_RELAYED) {
        arrival.file.source = FILE_SOURCE_AGENT;
        outcome = DOWNLOAD_DONE;
    }
    if (outcome == DOWNLOAD_DONE && !take_in(request, &arrival, err))
        outcome = DOWNLOAD_FAILED;
    intake_abandon(&arrival);
    return outcome;
}

struct tally {
    enum download_outcome worst;
    struct error *failure;
};

/* Fetches one file, unless the server has just proved unreachable. */
static void fetch_into(struct tally *tally, struct request request, bool is_companion)
{
    if (tally->worst == DOWNLOAD_UNREACHABLE)
        return;
    struct error err;
    enum download_outcome outcome = fetch(&request, &err);
    if (outcome == DOWNLOAD_DONE && !is_companion && is_wanted(&request)) {
        error_set(&err, ERROR_INPUT, "its file has no %s", request.executable ? "code" : "DWARF");
        outcome = DOWNLOAD_NOT_FOUND;
    }
    if (outcome != DOWNLOAD_UNWANTED && outcome > tally->worst) {
        tally->worst = outcome;
        *tally->failure = err;
    }
}

enum download_outcome fetcher_search(struct fetcher *fetcher, const struct binary_id *id,
                                     bool is_retry, struct error *failure)
{
    struct tally tally = {DOWNLOAD_DONE, failure};
    SCOPED(lacks) lacks = {0};
    catalog_read_lacks(fetcher->settings.catalog, id, &lacks);
    if (lacks.debug_file || (lacks.trust && !is_retry))
        fetch_into(&tally, (struct request){fetcher, id, false, is_retry}, false);
    if (lacks.code)
        fetch_into(&tally, (struct request){fetcher, id, true, is_retry}, false);
    ARRAY_EACH (companion, lacks.companions)
        if (companion->kind == COMPANION_DWZ)
            fetch_into(&tally, (struct request){fetcher, &companion->id, false, is_retry}, true);
    return tally.worst;
}

struct fetcher *fetcher_create(const struct fetcher_settings *settings)
{
    struct fetcher *fetcher = NEW(struct fetcher);
    fetcher->settings = *settings;
    fetcher->public_url = fetcher_public_url(settings->url);
    fetcher->inspector = intake_create_inspector(settings->intake);
    return fetcher;
}

void fetcher_destroy(struct fetcher *fetcher)
{
    if (!fetcher)
        return;
    inspector_destroy(fetcher->inspector);
    free(fetcher->public_url);
    free(fetcher);
}
