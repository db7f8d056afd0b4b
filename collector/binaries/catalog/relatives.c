/* Decides which of its relatives' files fit a binary.
 *
 * A file can be a binary's code only if their fingerprints match, because locations are offsets in
 * the file. It can supply the names if the inspector finds that it agrees with the binary's code,
 * at whatever offsets. Unless that comparison is a proof, the file must also have no rival: another
 * program that it might describe, or another file that names the same code differently. */
#include "collector/binaries/relatives.h"

#include "collector/binaries/catalog/entry.h"
#include "collector/binaries/catalog/lending.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/base/thread.h"

/* The relatives of one binary, and what has been learnt about their files. */
struct family {
    struct catalog *catalog;
    struct inspector *inspector;
    relative_list members;
    bool has_failed; /* A comparison could not be made, so nothing is taken away from anybody. */
    ARRAY(struct elf_digest) digests;
    struct map digest_positions; /* SHA-256 -> index in digests, plus one */
    struct map fits;             /* two SHA-256s -> enum file_fit, plus one */
};

static void family_deinit(struct family *family)
{
    ARRAY_FREE(family->members);
    ARRAY_FREE(family->digests);
    map_deinit(&family->digest_positions);
    map_deinit(&family->fits);
}

static struct relative *find_member(const struct family *family, const struct binary_id *id)
{
    ARRAY_EACH (member, family->members)
        if (binary_id_equal(&member->record.id, id))
            return member;
    return NULL;
}

static const struct binary_file *code_of(const struct relative *member)
{
    return &member->record.files[FILE_ROLE_CODE];
}

static const struct binary_file *names_of(const struct relative *member)
{
    return &member->record.files[FILE_ROLE_NAMES];
}

static bool is_same_file(const struct binary_file *a, const struct binary_file *b)
{
    return strcmp(a->sha256, b->sha256) == 0;
}

static bool has_code(const struct binary_file *file)
{
    return file->features & FILE_HAS_CODE;
}

/* Returns zeroes if there is no such file, or it cannot be read. */
static struct elf_digest digest_of(struct family *family, const struct binary_file *file)
{
    uint64_t *position = map_slot(&family->digest_positions, map_key_of_string(file->sha256));
    if (!*position) {
        AUTO_FREE char *path = catalog_file_path(family->catalog, file->sha256);
        AUTO_CLOSE fd = file_open_regular(path);
        struct elf_digest digest;
        if (fd < 0 || !fingerprint_read_digest(file_part_whole(fd), &digest))
            digest = (struct elf_digest){0};
        ARRAY_PUSH(family->digests, digest);
        *position = family->digests.count;
    }
    return family->digests.items[*position - 1];
}

static enum file_fit compare(struct family *family, const struct binary_file *file,
                             const struct binary_file *other)
{
    if (is_same_file(file, other))
        return FIT_PROVEN;
    struct map_key key = {map_key_of_string(file->sha256).low,
                          map_key_of_string(other->sha256).low};
    if (!map_get(&family->fits, key)) {
        AUTO_FREE char *path = catalog_file_path(family->catalog, file->sha256);
        AUTO_FREE char *other_path = catalog_file_path(family->catalog, other->sha256);
        enum file_fit fit;
        struct error err;
        if (!inspector_compare(family->inspector, path, other_path, other->crc, &fit, &err)) {
            log_warning("comparing two files (%s; %s): %s", file->origin, other->origin, err.text);
            family->has_failed = true;
            fit = FIT_NO;
        }
        map_put(&family->fits, key, fit + 1);
    }
    return map_get(&family->fits, key) - 1;
}

/* Returns whether the file with this fingerprint has the given code. The fingerprint of an
 * unstripped file also covers its symbols, so a stripped copy needs `names` to show that. */
static bool matches(struct family *family, uint64_t fingerprint, const struct binary_file *code,
                    const struct binary_file *names)
{
    if (!has_code(code))
        return false;
    struct elf_digest digest = digest_of(family, code);
    digest.level = fingerprint_level(fingerprint);
    if (digest.level == NAMES_NONE)
        digest.symbols = 0;
    else if (fingerprint_of(digest) != fingerprint)
        digest.symbols = digest_of(family, names).symbols;
    return fingerprint_of(digest) == fingerprint;
}

/* The kernel and the vDSO are patched in memory, so only their build-id says what they are. */
static bool trusts_build_id(const struct binary_record *record)
{
    return record->kind != CODE_ELF || record->path[0] == '[';
}

static bool has_same_name(const char *path, const struct relative *lender)
{
    const char *name = text_basename(path), *origin = names_of(lender)->origin;
    const char *place = strchr(origin, ' ');
    if (lender->is_sampled)
        return strcmp(name, text_basename(lender->record.path)) == 0;
    return place && strcmp(name, text_basename(place + 1)) == 0;
}

/* Returns whether the family has a member that would need other files than the lender's. */
static bool has_other_program(const struct family *family, const struct relative *lender)
{
    uint64_t fingerprint = lender->record.id.fingerprint;
    ARRAY_EACH (member, family->members) {
        uint64_t other = member->record.id.fingerprint;
        bool has_file = names_of(member)->sha256[0];
        if (!other || member == lender || !(has_file || member->is_sampled))
            continue;
        bool is_twin = has_code(code_of(member)) == has_code(code_of(lender)) &&
                       fingerprints_conflict(other, fingerprint);
        if (is_twin || ((other ^ fingerprint) & FINGERPRINT_LAYOUT))
            return true;
    }
    return false;
}

/* A binary without a fingerprint or code can be matched only by its name, or by a file having been
 * supplied for its build-id. If its agent can upload it, that is safer than a guess in doubt. */
static bool is_best_guess(const struct family *family, const char *path, bool awaits_agent,
                          const struct relative *lender)
{
    if (has_other_program(family, lender))
        return !awaits_agent && has_same_name(path, lender);
    return !lender->is_sampled || has_same_name(path, lender);
}

/* Returns whether `other` gives reason to doubt that `file` names `code`. */
static bool is_rival(struct family *family, const struct binary_file *code,
                     const struct binary_file *file, const struct binary_file *other)
{
    if (!other->sha256[0] || is_same_file(other, code) || is_same_file(other, file) ||
        (has_code(file) && !has_code(other)))
        return false;
    if (compare(family, code, other) != FIT_NO)
        return compare(family, other, file) == FIT_NO;
    return has_code(other) && !has_code(file) && compare(family, other, file) != FIT_NO;
}

static bool names_code(struct family *family, const struct binary_file *code,
                       const struct binary_file *file)
{
    enum file_fit fit = compare(family, code, file);
    if (fit != FIT_POSSIBLE)
        return fit == FIT_PROVEN;
    ARRAY_EACH (member, family->members)
        if (is_rival(family, code, file, code_of(member)) ||
            is_rival(family, code, file, names_of(member)))
            return false;
    return true;
}

/* Without the code, only the layout can show that a separate debug file names a binary. */
static bool names_layout(struct family *family, const struct relative *borrower,
                         const struct binary_file *file)
{
    uint64_t fingerprint = borrower->record.id.fingerprint;
    if (digest_of(family, file).layout != (fingerprint & FINGERPRINT_LAYOUT))
        return false;
    ARRAY_EACH (member, family->members) {
        uint64_t other = member->record.id.fingerprint;
        if (member == borrower || ((other ^ fingerprint) & FINGERPRINT_LAYOUT))
            continue;
        bool is_twin = has_code(code_of(member))
                           ? !matches(family, fingerprint, code_of(member), file)
                           : member->is_sampled && fingerprints_conflict(other, fingerprint);
        if (is_twin ||
            (names_of(member)->sha256[0] && compare(family, names_of(member), file) == FIT_NO))
            return false;
    }
    return true;
}

/* Returns the roles in which one of the lender's files would be right for the borrower. */
static unsigned fitting_roles(struct family *family, const struct relative *borrower,
                              const struct relative *lender, const struct binary_file *file)
{
    const struct binary_record *record = &borrower->record;
    const struct binary_file *code = code_of(borrower);
    if (trusts_build_id(record))
        return LEND_CODE | LEND_NAMES;
    if (has_code(code)) {
        if (!names_code(family, code, file))
            return 0;
        if (!has_code(file))
            return LEND_NAMES;
        struct elf_digest own = digest_of(family, code), other = digest_of(family, file);
        return own.layout == other.layout && own.code == other.code ? LEND_CODE | LEND_NAMES
                                                                    : LEND_NAMES;
    }
    if (!borrower->is_sampled)
        return 0;
    if (!record->id.fingerprint)
        return is_best_guess(family, record->path, borrower->awaits_agent, lender)
                   ? LEND_CODE | LEND_NAMES
                   : 0;
    if (!has_code(file))
        return names_layout(family, borrower, file) ? LEND_NAMES : 0;
    return matches(family, record->id.fingerprint, file, names_of(borrower))
               ? LEND_CODE | LEND_NAMES
               : 0;
}

/* Lends a file where it is better and fits. Only a new file can replace an equally good one. */
static bool offer(struct family *family, struct relative *borrower, const struct relative *lender,
                  const struct binary_file *file, bool is_new)
{
    unsigned wanted = 0;
    for (enum file_role role = 0; role < FILE_ROLE_COUNT; role++)
        if (is_new ? binary_record_prefers(&borrower->record, role, file)
                   : binary_record_is_outranked(&borrower->record, role, file))
            wanted |= 1U << role;
    if (borrower == lender || !file->sha256[0] || !wanted || borrower->record.gave_up_files)
        return false;
    unsigned roles = wanted & fitting_roles(family, borrower, lender, file);
    return roles && catalog_lend(family->catalog, &lender->record, file, roles, &borrower->record);
}

static void take_back_doubtful_names(struct family *family, struct relative *member)
{
    const struct binary_file *code = code_of(member), *names = names_of(member);
    /* A file without a build-id was matched by the CRC in a debuglink. */
    if (trusts_build_id(&member->record) || !(names->features & FILE_HAS_BUILD_ID) ||
        (has_code(code) ? names_code(family, code, names)
                        : !member->is_sampled || !member->record.id.fingerprint ||
                              names_layout(family, member, names)))
        return;
    if (family->has_failed)
        return;
    if (member->is_sampled)
        log_warning("%s (%s): no longer using its debug file (%s), which may belong to another "
                    "program with the same build-id",
                    member->record.path, BINARY_ID_HEX(&member->record.id), names->origin);
    struct binary_id owner = member->record.id;
    owner.fingerprint = fingerprint_of(digest_of(family, names));
    catalog_take_back_names(family->catalog, &member->record, &owner);
    /* The file is still a rival of others, so its keeper must be listed. */
    struct relative *listed = find_member(family, &owner), added = {0};
    if (catalog_describe(family->catalog, &owner, listed ? &listed->record : &added.record) &&
        !listed)
        ARRAY_PUSH(family->members, added);
}

/* A debug file can show that a stripped file is the binary's code, and the code can show that
 * another debug file fits. So this goes on until nothing changes. */
static void borrow_all(struct family *family, struct relative *borrower)
{
    for (bool has_gained = true; has_gained;) {
        has_gained = false;
        ARRAY_EACH (lender, family->members)
            for (enum file_role role = 0; role < FILE_ROLE_COUNT; role++)
                has_gained |= offer(family, borrower, lender, &lender->record.files[role], false);
    }
}

/* Returns whether `member` has the holder's files, or has better ones in all their roles. */
static bool makes_redundant(struct family *family, const struct relative *member,
                            const struct relative *holder)
{
    for (enum file_role role = 0; role < FILE_ROLE_COUNT; role++) {
        const struct binary_file *file = &holder->record.files[role];
        if (file->sha256[0] && !is_same_file(file, &member->record.files[role]) &&
            (binary_record_is_outranked(&member->record, role, file) ||
             !(fitting_roles(family, member, holder, file) & 1U << role)))
            return false;
    }
    return true;
}

static void vacate_redundant_holders(struct family *family)
{
    ARRAY_EACH (holder, family->members)
        ARRAY_EACH (member, family->members)
            if (!holder->is_sampled && names_of(holder)->sha256[0] && member != holder &&
                makes_redundant(family, member, holder) && !family->has_failed)
                catalog_vacate(family->catalog, &holder->record);
}

static bool shares_build_id(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_CATALOG(catalog);
    struct binary_id build_id = binary_id_without_fingerprint(id);
    AUTO_FREE entry_list entries = entry_list_relatives(catalog, &build_id);
    return entries.count > 1;
}

void relatives_share(struct catalog *catalog, struct inspector *inspector,
                     const struct binary_id *id)
{
    if (!shares_build_id(catalog, id))
        return;
    HOLD_LOCK(&catalog->sharing_lock);
    SCOPED(family) family = {catalog, inspector, catalog_list_relatives(catalog, id)};
    struct relative *self = find_member(&family, id);
    if (self)
        borrow_all(&family, self);
    vacate_redundant_holders(&family);
    catalog_note_unfit_dwarf(catalog, id);
}

/* Returns whether a relative took the file. */
static bool offer_to_all(struct family *family, const struct relative *lender, const char *sha256)
{
    bool is_taken = false;
    struct binary_file file =
        *(strcmp(code_of(lender)->sha256, sha256) ? names_of : code_of)(lender);
    ARRAY_EACH (member, family->members) {
        if (!offer(family, member, lender, &file, true))
            continue;
        is_taken = true;
        borrow_all(family, member);
    }
    return is_taken;
}

enum catalog_result relatives_share_new_file(struct catalog *catalog, struct inspector *inspector,
                                             const struct binary_id *id, const char *sha256)
{
    if (!shares_build_id(catalog, id))
        return CATALOG_ADDED;
    HOLD_LOCK(&catalog->sharing_lock);
    SCOPED(family) family = {catalog, inspector, catalog_list_relatives(catalog, id)};
    /* Each member can add one more, and pointers to members must stay valid. */
    size_t count = family.members.count;
    ARRAY_RESERVE(family.members, 2 * count);
    struct relative *self = find_member(&family, id);
    if (!self || !binary_record_has_file(&self->record, sha256))
        return CATALOG_ADDED;
    for (size_t i = 0; i < count; i++)
        take_back_doubtful_names(&family, &family.members.items[i]);
    bool is_taken = offer_to_all(&family, self, sha256);
    /* A file that is surpassed goes first, or its holder would borrow the better one. */
    vacate_redundant_holders(&family);
    borrow_all(&family, self);
    vacate_redundant_holders(&family);
    catalog_note_unfit_dwarf(catalog, id);
    if (is_taken || binary_record_has_file(&self->record, sha256))
        return CATALOG_ADDED;
    ARRAY_EACH (member, family.members)
        if (binary_record_has_file(&member->record, sha256))
            return CATALOG_DUPLICATE;
    return CATALOG_OUTRANKED;
}

static bool can_stand_in(struct family *family, const struct binary_ref *binary,
                         const struct relative *lender)
{
    uint64_t fingerprint = binary->id.fingerprint;
    if (binary->kind != CODE_ELF)
        return binary_record_features(&lender->record) & FILE_HAS_SYMBOLS;
    if (!fingerprint)
        return has_code(code_of(lender)) && is_best_guess(family, binary->name, true, lender);
    return binary_record_names_level(&lender->record) >= fingerprint_level(fingerprint) &&
           matches(family, fingerprint, code_of(lender), names_of(lender));
}

void relatives_adopt(struct catalog *catalog, const struct binary_ref *binary)
{
    SCOPED(family) family = {catalog, NULL, catalog_list_relatives(catalog, &binary->id)};
    const struct relative *self = find_member(&family, &binary->id);
    struct binary_record record = self ? self->record : (struct binary_record){.id = binary->id};
    ARRAY_EACH (lender, family.members) {
        if (lender == self || !can_stand_in(&family, binary, lender))
            continue;
        const struct binary_file *code = code_of(lender), *names = names_of(lender);
        if (has_code(code))
            catalog_lend(catalog, &lender->record, code, LEND_CODE | LEND_NAMES, &record);
        /* Release 1 stored a debug file without checking it, so relatives_share must do that. */
        uint64_t fingerprint = binary->id.fingerprint;
        if (lender->record.id.fingerprint || !fingerprint ||
            (fingerprint_level(fingerprint) != NAMES_NONE &&
             matches(&family, fingerprint, code, names)))
            catalog_lend(catalog, &lender->record, names, LEND_NAMES, &record);
        if (binary_record_has_file(&record, code->sha256) &&
            binary_record_has_file(&record, names->sha256))
            catalog_vacate(catalog, &lender->record);
        return;
    }
}

uint64_t relatives_guess_fingerprint(struct catalog *catalog, const struct binary_ref *binary)
{
    AUTO_FREE relative_list members = catalog_list_relatives(catalog, &binary->id);
    uint64_t guess = 0;
    ARRAY_EACH (member, members) {
        if (!member->is_sampled || !has_code(code_of(member)) ||
            !has_same_name(binary->name, member))
            continue;
        if (guess)
            return 0;
        guess = member->record.id.fingerprint;
    }
    return guess;
}
