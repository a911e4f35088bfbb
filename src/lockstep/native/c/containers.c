#include "containers.h"

#include <stdlib.h>
#include <string.h>

#include "status.h"
#include "tensors.h"
#include "texts.h"

OrtValue *adopt_items(Kind kind, OrtValue *const *items, size_t count) {
    OrtValue *value = new_value(kind, NULL, 0);
    if (kind == KIND_NOTHING) return value;
    value->data = NEW(OrtValue *, count);
    value->count = count;
    if (count) memcpy(value->data, items, count * sizeof *items);
    return value;
}

// A copy that is independent of the caller's buffers. What cannot change or be copied is shared.
static OrtStatus *copy_item(const OrtValue *item, OrtValue **out) {
    if (item->kind != KIND_TENSOR || item->place != HOST) {
        *out = retain_value(item);
        return NULL;
    }
    OrtAllocator *allocator = &memory_at(HOST)->allocator;
    TRY(CreateTensorAsOrtValue(allocator, item->shape, item->rank, (int)item->element_type, out));
    if (item->element_type != ELEMENT_STRING) {
        if (item->nbytes) memcpy((*out)->data, item->data, item->nbytes);
        return NULL;
    }
    OrtStatus *status = NULL;
    const Text *texts = item->data;
    for (size_t i = 0; i < item->count && !status; i++)
        status = set_string(*out, i, texts[i].bytes, texts[i].length);
    if (status) {
        ReleaseValue(*out);
        *out = NULL;
    }
    return status;
}

static OrtStatus *require_sequence(const OrtValue *const *items, size_t count) {
    for (size_t i = 0; i < count; i++) {
        bool is_alike =
            items[i]->kind == items[0]->kind && items[i]->element_type == items[0]->element_type;
        if (!is_alike || (items[i]->kind != KIND_TENSOR && items[i]->kind != KIND_MAP))
            return invalid("A sequence holds maps, or tensors of one type. Check value %zu.", i);
    }
    return NULL;
}

static OrtStatus *require_map(const OrtValue *const *items, size_t count) {
    if (count != 2 || items[0]->kind != KIND_TENSOR || items[1]->kind != KIND_TENSOR ||
        items[0]->place != HOST || items[1]->place != HOST)
        return invalid("A map is made of two tensors on the host: its keys and its values.");
    int64_t key_type = items[0]->element_type;
    if (key_type != ELEMENT_INT64 && key_type != ELEMENT_STRING)
        return invalid("A map's keys are int64 or strings, not %s.", element_name(key_type));
    if (items[0]->count != items[1]->count)
        return invalid("The map has %zu keys, but %zu values.", items[0]->count, items[1]->count);
    return NULL;
}

OrtStatus *CreateValue(const OrtValue *const *items, size_t count, Kind kind, OrtValue **out) {
    REQUIRE(out);
    if (count) REQUIRE(items);
    for (size_t i = 0; i < count; i++) REQUIRE(items[i]);
    if (kind != KIND_SEQUENCE && kind != KIND_MAP)
        return invalid("CreateValue makes a sequence or a map, not the type %d.", kind);
    TRY(kind == KIND_MAP ? require_map(items, count) : require_sequence(items, count));

    OrtStatus *status = NULL;
    OrtValue **copies = NEW(OrtValue *, count);
    for (size_t i = 0; i < count && !status; i++) status = copy_item(items[i], &copies[i]);
    OrtValue *container = adopt_items(kind, copies, count);
    free(copies);
    if (status)
        ReleaseValue(container);
    else
        *out = container;
    return status;
}

OrtStatus *GetValueCount(const OrtValue *value, size_t *out) {
    REQUIRE(value, out);
    if (!is_container(value)) return invalid("The value is neither a sequence nor a map.");
    *out = value->count;
    return NULL;
}

OrtStatus *GetValue(const OrtValue *value, int index, OrtAllocator *allocator, OrtValue **out) {
    REQUIRE(value, out);
    size_t count;
    TRY(GetValueCount(value, &count));
    if (index < 0 || (size_t)index >= count)
        return invalid("The index %d is outside the container of %zu values.", index, count);
    return copy_item(item_of(value, (size_t)index), out);
}
