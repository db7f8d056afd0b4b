#include "collector/binaries/catalog/lending.h"

#include "collector/binaries/catalog/entry.h"

enum {
    MAX_RELATIVES = 64
};

static bool is_relative(const struct binary_id *a, const struct binary_id *b)
{
    return a->size == b->size && memcmp(a->bytes, b->bytes, a->size) == 0 &&
           fingerprints_may_be_related(a->fingerprint, b->fingerprint);
}

static void add_once(entry_list *list, struct entry *entry)
{
    ARRAY_EACH (listed, *list)
        if (*listed == entry)
            return;
    ARRAY_PUSH(*list, entry);
}

entry_list entry_list_relatives(struct catalog *catalog, const struct binary_id *id)
{
    struct binary_id_text hex = binary_id_format(id);
    AUTO_FREE binary_list stored =
        catalog_query(catalog, (struct binary_query){BINARIES_RELATED, hex.text,
                                                     (int64_t)id->fingerprint, MAX_RELATIVES});
    ARRAY_PUSH(stored, (struct listed_binary){*id});
    entry_list list = {0};
    struct entry *entry;
    ARRAY_EACH (binary, stored)
        if ((entry = entry_find(catalog, &binary->id)))
            add_once(&list, entry);
    if (catalog->saves_in_flight == 0 && !catalog->any_unsaved)
        return list;
    TAILQ_FOREACH(entry, &catalog->by_use, link)
    if (entry_is_busy(entry) && is_relative(&entry->known.record.id, id) &&
        list.count < 2 * MAX_RELATIVES)
        add_once(&list, entry);
    return list;
}

relative_list catalog_list_relatives(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_CATALOG(catalog);
    AUTO_FREE entry_list entries = entry_list_relatives(catalog, id);
    relative_list list = {0};
    ARRAY_EACH (entry, entries)
        ARRAY_PUSH(list, (struct relative){(*entry)->known.record, (*entry)->is_sampled,
                                           (*entry)->awaits_agent});
    return list;
}

static bool has_same_file(const struct entry *entry, const struct binary_record *copy,
                          enum file_role role)
{
    return entry && strcmp(entry->known.record.files[role].sha256, copy->files[role].sha256) == 0;
}

bool catalog_lend(struct catalog *catalog, const struct binary_record *lender,
                  const struct binary_file *file, unsigned roles, struct binary_record *borrower)
{
    HOLD_CATALOG(catalog);
    const struct entry *from = entry_find(catalog, &lender->id);
    if (!from || !binary_record_has_file(&from->known.record, file->sha256))
        return false;
    struct entry *to = entry_find_or_add(catalog, &borrower->id);
    if (!has_same_file(to, borrower, FILE_ROLE_CODE))
        return false;
    bool is_taken = entry_install(catalog, to, file, roles, from->debuglink);
    *borrower = to->known.record;
    return is_taken;
}

void catalog_take_back_names(struct catalog *catalog, struct binary_record *record,
                             const struct binary_id *owner)
{
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, &record->id);
    if (!has_same_file(entry, record, FILE_ROLE_NAMES))
        return;
    struct entry *keeper = entry_find_or_add(catalog, owner);
    if (!keeper || keeper == entry)
        return;
    struct binary_file *files = entry->known.record.files;
    if (!keeper->is_sampled)
        entry_install(catalog, keeper, &files[FILE_ROLE_NAMES], LEND_CODE | LEND_NAMES, NULL);
    entry_replace_file(catalog, entry, FILE_ROLE_NAMES, &files[FILE_ROLE_CODE]);
    entry->known.record.has_wrong_names = true;
    entry_request_search(catalog, entry, true);
    entry_update(catalog, entry);
    *record = entry->known.record;
}

static bool has_dwarf(const struct entry *entry)
{
    return binary_record_features(&entry->known.record) & FILE_HAS_DWARF;
}

void catalog_note_unfit_dwarf(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_CATALOG(catalog);
    struct binary_id build_id = binary_id_without_fingerprint(id);
    AUTO_FREE entry_list entries = entry_list_relatives(catalog, &build_id);
    bool is_any_stored = false;
    ARRAY_EACH (entry, entries)
        is_any_stored |= has_dwarf(*entry);
    ARRAY_EACH (entry, entries) {
        (*entry)->has_unfit_dwarf = is_any_stored && !has_dwarf(*entry);
        /* Without a search, an update would forget why the last one failed. */
        if ((*entry)->has_unfit_dwarf && (*entry)->search_failure)
            entry_update(catalog, *entry);
    }
}

void catalog_vacate(struct catalog *catalog, struct binary_record *record)
{
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, &record->id);
    if (!has_same_file(entry, record, FILE_ROLE_CODE) ||
        !has_same_file(entry, record, FILE_ROLE_NAMES) || entry->is_sampled)
        return;
    entry_delete_files(catalog, entry);
    *record = entry->known.record;
}
