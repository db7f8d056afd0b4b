#include "collector/binaries/identity.h"

#include <elf.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

bool identity_read(struct inspector *inspector, int fd, const char *path, struct identity *identity,
                   struct error *err)
{
    if (!binary_id_is_elf(fd))
        return error_set(err, ERROR_INPUT, "it is not an ELF file");
    struct examination found = {0};
    if (!inspector_examine(inspector, path, &found, err))
        return false;
    *identity = (struct identity){.features = found.features, .debuglink = found.debuglink};
    if (binary_id_from_build_id(&identity->id, fd))
        identity->features |= FILE_HAS_BUILD_ID;
    else if (found.companion_id.size > 0)
        identity->id = found.companion_id;
    else if (!binary_id_of_elf(&identity->id, fd))
        return error_errno(err, "reading it");
    return true;
}

bool identity_is_plain_object(int fd, const char *path)
{
    Elf32_Half type; /* At the same place in both classes. */
    struct binary_id id;
    return file_read_at(fd, &type, sizeof type, offsetof(Elf32_Ehdr, e_type)) && type == ET_REL &&
           !text_ends_with(path, ".dwo") && !text_ends_with(path, ".debug") &&
           !text_ends_with(path, ".sup") && !strstr(path, ".dwz") &&
           !binary_id_from_build_id(&id, fd);
}
