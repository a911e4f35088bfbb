#include "heap.h"

#include <stdio.h>
#include <stdlib.h>

static void *checked(void *block) {
    if (block) return block;
    fputs("lockstep: the process is out of memory\n", stderr);
    abort();
}

void *zeroed(size_t count, size_t size) { return checked(calloc(count ? count : 1, size)); }

void *grown(void *array, size_t count, size_t size) {
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? checked(realloc(array, (count ? 2 * count : 1) * size)) : array;
}

char *new_text_from_list(const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, arguments);
    char *text = NEW(char, length > 0 ? (size_t)length + 1 : 1);
    if (length > 0) vsnprintf(text, (size_t)length + 1, format, again);
    va_end(again);
    return text;
}

char *new_text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = new_text_from_list(format, arguments);
    va_end(arguments);
    return text;
}
