// The options of a session and of a run.
#pragma once

#include "heap.h"
#include "logging.h"
#include "settings.h"

struct OrtSessionOptions {
    Settings settings;
    OrtLoggingFunction logging_function;
    void *logging_parameter;
};

// Python reads the fields up to `settings`.
struct OrtRunOptions {
    _Atomic int64_t terminate;
    Settings settings;
    References references;
};

// Both accept null.
OrtRunOptions *retain_run_options(const OrtRunOptions *options);
void ReleaseRunOptions(OrtRunOptions *options);

// Whether only Python can do what the options ask for. They may be null.
bool needs_python(const OrtRunOptions *options);
