#include "texts.h"

#include <stdlib.h>
#include <string.h>

#include "status.h"
#include "tensors.h"

static Text *text_at(const OrtValue *tensor, size_t index) { return (Text *)tensor->data + index; }

static OrtStatus *require_strings(const OrtValue *value) {
    TRY(require_tensor(value));
    if (value->element_type == ELEMENT_STRING) return NULL;
    return invalid("The tensor holds %s, not strings.", element_name(value->element_type));
}

static OrtStatus *require_element(const OrtValue *value, size_t index) {
    TRY(require_strings(value));
    if (index < value->count) return NULL;
    return invalid("The index %zu is outside the tensor of %zu strings.", index, value->count);
}

static OrtStatus *require_all(const OrtValue *value, const void *array, size_t count) {
    TRY(require_strings(value));
    if (count == value->count && (array || !count)) return NULL;
    return invalid("The tensor has %zu strings, but the array for them has %zu elements.",
                   value->count, array ? count : 0);
}

static OrtStatus *require_room(const void *buffer, size_t room, size_t needed) {
    if (needed <= (buffer ? room : 0)) return NULL;
    return invalid("The text takes %zu bytes, but the buffer has %zu.", needed, buffer ? room : 0);
}

OrtStatus *new_strings(const int64_t *shape, size_t rank, OrtValue **out) {
    return CreateTensorAsOrtValue(&memory_at(HOST)->allocator, shape, rank, ELEMENT_STRING, out);
}

OrtStatus *set_string(OrtValue *tensor, size_t index, const char *bytes, size_t length) {
    TRY(require_element(tensor, index));
    char *copy = length < PTRDIFF_MAX ? calloc(length + 1, 1) : NULL;
    if (!copy) return out_of_memory(length);
    if (bytes) memcpy(copy, bytes, length);
    free(text_at(tensor, index)->bytes);
    *text_at(tensor, index) = (Text){.bytes = copy, .length = length};
    return NULL;
}

OrtStatus *FillStringTensorElement(OrtValue *value, const char *text, size_t index) {
    REQUIRE(value, text);
    return set_string(value, index, text, strlen(text));
}

OrtStatus *FillStringTensor(OrtValue *value, const char *const *texts, size_t count) {
    REQUIRE(value);
    TRY(require_all(value, texts, count));
    for (size_t i = 0; i < count; i++) TRY(FillStringTensorElement(value, texts[i], i));
    return NULL;
}

OrtStatus *GetResizedStringTensorElementBuffer(OrtValue *value, size_t index, size_t length,
                                               char **out) {
    REQUIRE(value, out);
    TRY(set_string(value, index, NULL, length));
    *out = text_at(value, index)->bytes;
    return NULL;
}

OrtStatus *GetStringTensorElementLength(const OrtValue *value, size_t index, size_t *out) {
    REQUIRE(value, out);
    TRY(require_element(value, index));
    *out = text_at(value, index)->length;
    return NULL;
}

OrtStatus *GetStringTensorElement(const OrtValue *value, size_t room, size_t index, void *buffer) {
    REQUIRE(value);
    TRY(require_element(value, index));
    const Text *text = text_at(value, index);
    TRY(require_room(buffer, room, text->length));
    if (text->length) memcpy(buffer, text->bytes, text->length);
    return NULL;
}

OrtStatus *GetStringTensorDataLength(const OrtValue *value, size_t *out) {
    REQUIRE(value, out);
    TRY(require_strings(value));
    *out = 0;
    for (size_t i = 0; i < value->count; i++) *out += text_at(value, i)->length;
    return NULL;
}

OrtStatus *GetStringTensorContent(const OrtValue *value, char *buffer, size_t room, size_t *offsets,
                                  size_t count) {
    size_t needed, offset = 0;
    TRY(GetStringTensorDataLength(value, &needed));
    TRY(require_all(value, offsets, count));
    TRY(require_room(buffer, room, needed));
    for (size_t i = 0; i < count; i++) {
        const Text *text = text_at(value, i);
        if (text->length) memcpy(buffer + offset, text->bytes, text->length);
        offsets[i] = offset;
        offset += text->length;
    }
    return NULL;
}
