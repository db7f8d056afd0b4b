/* Finding the further files that an ELF file refers to for its debuginfo. */
#pragma once
#include "collector/store/model.h"

/* Says which stored file is the dwz or dwo companion of a binary, without waiting for a source. A
 * miss is not remembered: the question comes again whenever the binary is named. */
typedef bool companion_finder(void *context, const struct binary_record *needer,
                              const struct companion *companion, char sha256[65]);

/* What a quick look at a file tells. */
struct examination {
    unsigned features;          /* enum file_feature bits. */
    struct companion debuglink; /* Its name is empty if the file has none. */
    /* The id by which others refer to a .dwo or a DWARF 5 supplementary file, which have no
     * build-id. Empty for any other file. */
    struct binary_id companion_id;
};
