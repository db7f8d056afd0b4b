/* Shares files among relatives, which are the binaries that claim one build-id.
 *
 * Each distinct file that ran is a binary of its own, with its own fingerprint and locations. So a
 * stripped program, its original, a copy that patchelf has changed, and an unrelated program with
 * the same build-id are four binaries. An agent of release 1 sends no fingerprint, and its samples
 * belong to a fifth. A binary gets a relative's file only once the file is shown to fit it.
 *
 * A file that no agent has announced, such as a separate debug file, enters the catalog under its
 * own fingerprint. That entry gives the file up when a relative has taken it or has a better one.
 *
 * These functions read files, so the event loop may call only catalog_list_relatives. */
#pragma once
#include "collector/binaries/catalog.h"

struct relative {
    struct binary_record record;
    bool is_sampled, awaits_agent;
};
typedef ARRAY(struct relative) relative_list;

/* Lists the binaries that have this id's build-id and may have its shape, including the binary
 * itself. Of very many it lists only the newest. The caller frees the list. */
relative_list catalog_list_relatives(struct catalog *catalog, const struct binary_id *id);

/* Gives a binary without code the files of a relative, if the fingerprints show that those are as
 * good as the agent's file. That saves an upload. */
void relatives_adopt(struct catalog *catalog, const struct binary_ref *binary);

/* For a binary that came without a fingerprint, returns that of the one relative which has code and
 * was sampled under the same file name, or 0. */
uint64_t relatives_guess_fingerprint(struct catalog *catalog, const struct binary_ref *binary);

/* Gives a binary those files of its relatives that are better than its own and fit it. */
void relatives_share(struct catalog *catalog, struct inspector *inspector,
                     const struct binary_id *id);
/* Offers a binary's new file to its relatives, and takes back the names that the file shows to be
 * in doubt. Returns what has become of the file. */
enum catalog_result relatives_share_new_file(struct catalog *catalog, struct inspector *inspector,
                                             const struct binary_id *id, const char *sha256);
