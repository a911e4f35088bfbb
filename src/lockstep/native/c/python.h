// The way into Python. `interface.py` mirrors what crosses, and `entries.py` has the other side.
#pragma once

#include "memory.h"
#include "settings.h"

// Stands for a Python object that is kept alive until it is released. 0 is none.
typedef int64_t Handle;

struct Request;

// Python fills these in. Each takes the GIL itself.
typedef struct {
    OrtStatus *(*load)(const char *path, const void *bytes, size_t nbytes, const Settings *options,
                       OrtSession *session, Settings *metadata, Handle *model);
    OrtStatus *(*run)(Handle model, struct Request *request);
    OrtStatus *(*explain_fault)(Handle loan);
    OrtStatus *(*end_profiling)(Handle model, Settings *answer);
    OrtStatus *(*list_providers)(Settings *answer);
    OrtStatus *(*check_provider)(const char *name, const Settings *options);
    // The block's address is its handle too.
    OrtStatus *(*allocate)(Place gpu, size_t nbytes, void **block);
    OrtStatus *(*copy)(const OrtValue *source, OrtValue *target);
    OrtStatus *(*synchronize)(Place gpu);
    OrtStatus *(*release)(const Handle *handles, size_t count);
    OrtStatus *(*finish)(void);
} Entries;

extern Entries python_entries;

// Starts Python at the first call, and does the releases that are waiting.
OrtStatus *reach_python(void);

#define IN_PYTHON(entry, ...) (reach_python() ?: python_entries.entry(__VA_ARGS__))

// It waits for the next entry, so that a finalizer never waits for the GIL.
void release_later(Handle handle);
void release_now(Handle handle);
