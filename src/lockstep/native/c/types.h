// The type of a value or of a model's input or output. One structure stands for the C API's
// OrtTypeInfo and for its tensor, sequence, map and optional forms, so a cast returns its argument.
#pragma once

#include "onnxruntime.h"

typedef struct Type {
    Kind kind;
    // That of a tensor's elements, or of a map's keys.
    int element_type;
    bool has_shape;
    size_t rank;
    // -1 for a size that is not fixed.
    int64_t *shape;
    // Null, or a name for each dimension, which may be empty.
    char **names;
    // What a container holds.
    struct Type *content;
} Type;

// A negative rank is an unknown one. It takes over `content`.
Type *new_type(Kind kind, int element_type, const int64_t *shape, const char *const *names,
               int64_t rank, Type *content);
Type *clone_type(const Type *type);
void ReleaseTypeInfo(Type *type);

// Whatever its shapes.
bool conforms(const OrtValue *value, const Type *type);
// Such as `seq(tensor(float))`. The caller frees the text.
char *spell_type(const Type *type);
char *spell_type_of(const OrtValue *value);
