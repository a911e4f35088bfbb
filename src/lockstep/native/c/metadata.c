// A model's metadata: fields under the names of Python's ModelMetadata, and custom entries.
#include <string.h>

#include "allocators.h"
#include "session.h"
#include "status.h"

OrtStatus *SessionGetModelMetadata(const OrtSession *session, Settings **out) {
    REQUIRE(session, out);
    *out = NEW(Settings, 1);
    add_settings(*out, &session->metadata);
    return NULL;
}

void ReleaseModelMetadata(Settings *metadata) { release_settings(metadata); }

static OrtStatus *get_field(const Settings *metadata, const char *name, OrtAllocator *allocator,
                            char **out) {
    REQUIRE(metadata, allocator, out);
    return give_text(allocator, find_text(metadata, FIELD, name), out);
}

OrtStatus *ModelMetadataGetProducerName(const Settings *metadata, OrtAllocator *allocator,
                                        char **out) {
    return get_field(metadata, "producer_name", allocator, out);
}

OrtStatus *ModelMetadataGetGraphName(const Settings *metadata, OrtAllocator *allocator,
                                     char **out) {
    return get_field(metadata, "graph_name", allocator, out);
}

OrtStatus *ModelMetadataGetDomain(const Settings *metadata, OrtAllocator *allocator, char **out) {
    return get_field(metadata, "domain", allocator, out);
}

OrtStatus *ModelMetadataGetDescription(const Settings *metadata, OrtAllocator *allocator,
                                       char **out) {
    return get_field(metadata, "description", allocator, out);
}

OrtStatus *ModelMetadataGetGraphDescription(const Settings *metadata, OrtAllocator *allocator,
                                            char **out) {
    return get_field(metadata, "graph_description", allocator, out);
}

OrtStatus *ModelMetadataGetVersion(const Settings *metadata, int64_t *out) {
    REQUIRE(metadata, out);
    *out = find_number(metadata, FIELD, "version", 0);
    return NULL;
}

// A key that is absent gives null, and no error.
OrtStatus *ModelMetadataLookupCustomMetadataMap(const Settings *metadata, OrtAllocator *allocator,
                                                const char *key, char **out) {
    REQUIRE(metadata, allocator, key, out);
    const char *text = find_text(metadata, ENTRY, key);
    *out = NULL;
    return text ? give_text(allocator, text, out) : NULL;
}

OrtStatus *ModelMetadataGetCustomMetadataMapKeys(const Settings *metadata, OrtAllocator *allocator,
                                                 char ***out, int64_t *out_count) {
    REQUIRE(metadata, allocator, out, out_count);
    char **keys;
    size_t count = 0;
    OrtStatus *status = NULL;
    TRY(allocate_with(allocator, metadata->count * sizeof *keys, (void **)&keys));
    for (size_t i = 0; i < metadata->count && !status; i++) {
        if (strcmp(metadata->items[i].group, ENTRY)) continue;
        status = give_text(allocator, metadata->items[i].key, &keys[count]);
        count += !status;
    }
    while (status && count) allocator->Free(allocator, keys[--count]);
    if (!count) allocator->Free(allocator, keys);
    *out = count ? keys : NULL;
    *out_count = (int64_t)count;
    return status;
}
