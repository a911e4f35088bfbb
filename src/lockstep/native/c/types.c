#include "types.h"

#include <stdlib.h>
#include <string.h>

#include "status.h"
#include "tensors.h"

static void clear_shape(Type *type) {
    for (size_t axis = 0; type->names && axis < type->rank; axis++) free(type->names[axis]);
    free(type->names);
    free(type->shape);
}

// `shape` and `names` may be the type's own.
static void set_shape(Type *type, const int64_t *shape, const char *const *names, size_t rank) {
    Type earlier = *type;
    type->has_shape = true;
    type->rank = rank;
    type->shape = NEW(int64_t, rank);
    type->names = names ? NEW(char *, rank) : NULL;
    for (size_t axis = 0; axis < rank; axis++) {
        type->shape[axis] = shape[axis];
        if (names) type->names[axis] = new_text("%s", names[axis] ? names[axis] : "");
    }
    clear_shape(&earlier);
}

Type *new_type(Kind kind, int element_type, const int64_t *shape, const char *const *names,
               int64_t rank, Type *content) {
    Type *type = NEW(Type, 1);
    *type = (Type){.kind = kind, .element_type = element_type, .content = content};
    if (rank >= 0) set_shape(type, shape, names, (size_t)rank);
    return type;
}

Type *clone_type(const Type *type) {
    if (!type) return NULL;
    return new_type(type->kind, type->element_type, type->shape, (const char *const *)type->names,
                    type->has_shape ? (int64_t)type->rank : -1, clone_type(type->content));
}

void ReleaseTypeInfo(Type *type) {
    if (!type) return;
    ReleaseTypeInfo(type->content);
    clear_shape(type);
    free(type);
}

void ReleaseTensorTypeAndShapeInfo(Type *type) { ReleaseTypeInfo(type); }

static Type *shapeless(Kind kind, int64_t element_type, Type *content) {
    return new_type(kind, (int)element_type, NULL, NULL, -1, content);
}

static Type *type_of(const OrtValue *value);

static Type *item_type(const OrtValue *container, size_t index) {
    if (index >= container->count) return shapeless(KIND_TENSOR, container->element_type, NULL);
    const OrtValue *item = item_of(container, index);
    return is_container(item) ? type_of(item) : shapeless(KIND_TENSOR, item->element_type, NULL);
}

static Type *type_of(const OrtValue *value) {
    switch (value->kind) {
    case KIND_TENSOR:
        return new_type(KIND_TENSOR, (int)value->element_type, value->shape, NULL,
                        (int64_t)value->rank, NULL);
    case KIND_SEQUENCE:
        return shapeless(KIND_SEQUENCE, ELEMENT_UNDEFINED, item_type(value, 0));
    case KIND_MAP:
        return shapeless(KIND_MAP, item_of(value, 0)->element_type, item_type(value, 1));
    default:
        return shapeless(KIND_NOTHING, ELEMENT_UNDEFINED, NULL);
    }
}

bool conforms(const OrtValue *value, const Type *type) {
    if (type->kind == KIND_OPTIONAL)
        return value->kind == KIND_NOTHING || conforms(value, type->content);
    if (value->kind != type->kind) return false;
    if (type->kind == KIND_TENSOR)
        return value->element_type == type->element_type || type->element_type == ELEMENT_UNDEFINED;
    if (type->kind == KIND_MAP)
        return item_of(value, 0)->element_type == type->element_type &&
               conforms(item_of(value, 1), type->content);
    for (size_t i = 0; i < value->count; i++)
        if (!conforms(item_of(value, i), type->content)) return false;
    return true;
}

char *spell_type(const Type *type) {
    const char *element = element_name(type->element_type);
    if (type->kind == KIND_TENSOR) return new_text("tensor(%s)", element);
    if (!type->content) return new_text("empty optional");
    char *content = spell_type(type->content), *text;
    if (type->kind == KIND_MAP)
        text = new_text("map(%s,%s)", element, content);
    else
        text = new_text("%s(%s)", type->kind == KIND_SEQUENCE ? "seq" : "optional", content);
    free(content);
    return text;
}

char *spell_type_of(const OrtValue *value) {
    Type *type = type_of(value);
    char *text = spell_type(type);
    ReleaseTypeInfo(type);
    return text;
}

OrtStatus *GetTypeInfo(const OrtValue *value, Type **out) {
    REQUIRE(value, out);
    *out = value->kind == KIND_NOTHING ? NULL : type_of(value);
    return NULL;
}

OrtStatus *GetTensorTypeAndShape(const OrtValue *value, Type **out) {
    REQUIRE(value, out);
    TRY(require_tensor(value));
    *out = type_of(value);
    return NULL;
}

OrtStatus *CreateTensorTypeAndShapeInfo(Type **out) {
    REQUIRE(out);
    *out = new_type(KIND_TENSOR, ELEMENT_UNDEFINED, NULL, NULL, 0, NULL);
    return NULL;
}

OrtStatus *SetTensorElementType(Type *type, int element_type) {
    REQUIRE(type);
    type->element_type = element_type;
    return NULL;
}

OrtStatus *SetDimensions(Type *type, const int64_t *shape, size_t rank) {
    REQUIRE(type);
    TRY(require_shape(shape, rank));
    set_shape(type, shape, rank == type->rank ? (const char *const *)type->names : NULL, rank);
    return NULL;
}

OrtStatus *SetSymbolicDimensions(Type *type, const char *const *names, size_t count) {
    REQUIRE(type);
    if (count != type->rank)
        return invalid("The shape has %zu dimensions, but there are %zu names.", type->rank, count);
    set_shape(type, type->shape, names, count);
    return NULL;
}
