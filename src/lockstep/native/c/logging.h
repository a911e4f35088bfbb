// Messages go to the host's logging function, or without one to the error stream.
#pragma once

#include "onnxruntime.h"

enum { SEVERITY_WARNING = 2, SEVERITY_ERROR = 3, SEVERITY_FATAL = 4 };

typedef struct {
    OrtLoggingFunction function;
    void *parameter;
    // The lowest that is shown.
    int severity;
    const char *id;
} Logger;

// Null restores the default.
void set_process_logger(const Logger *logger);
// While a session works on this thread, its own function, severity and id count where it has them.
// Returns the logger that was set before.
const Logger *set_thread_logger(const Logger *logger);

void log_message(int severity, const char *message);
