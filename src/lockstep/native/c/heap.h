// Memory for bookkeeping. Running out of it ends the process, as a status would need some too.
// The contents of tensors are allocated elsewhere, and may fail.
#pragma once

#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

// Zeroed, and never null.
#define NEW(type, count) ((type *)zeroed(count, sizeof(type)))

void *zeroed(size_t count, size_t size);
// Makes room for one more element in an array of `count`, which only this function has allocated.
void *grown(void *array, size_t count, size_t size);
char *new_text(const char *format, ...) __attribute__((format(printf, 1, 2)));
char *new_text_from_list(const char *format, va_list arguments);

// The number of an object's owners.
typedef atomic_size_t References;

static inline void add_reference(References *references) { atomic_fetch_add(references, 1); }

static inline bool was_last_reference(References *references) {
    return atomic_fetch_sub(references, 1) == 1;
}
