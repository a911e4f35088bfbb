#include "logging.h"

#include <pthread.h>
#include <stdio.h>

enum { MOST_ID_BYTES = 256 };

static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;
// The id is copied with the rest, since the environment may be released during a message.
static struct ProcessLogger {
    Logger logger;
    char id[MOST_ID_BYTES];
} of_process = {.logger = {.severity = SEVERITY_WARNING}};
static _Thread_local const Logger *of_thread;

void set_process_logger(const Logger *logger) {
    pthread_mutex_lock(&changing);
    of_process.logger = logger ? *logger : (Logger){.severity = SEVERITY_WARNING};
    snprintf(of_process.id, sizeof of_process.id, "%s", logger ? logger->id : "");
    pthread_mutex_unlock(&changing);
}

const Logger *set_thread_logger(const Logger *logger) {
    const Logger *earlier = of_thread;
    of_thread = logger;
    return earlier;
}

void log_message(int severity, const char *message) {
    pthread_mutex_lock(&changing);
    struct ProcessLogger process = of_process;
    pthread_mutex_unlock(&changing);

    const Logger *own = of_thread, *sink = own && own->function ? own : &process.logger;
    if (severity < (own && own->severity >= 0 ? own->severity : process.logger.severity)) return;
    const char *id = own && own->id ? own->id : process.id;
    if (sink->function)
        sink->function(sink->parameter, severity, "lockstep", id, "lockstep", message);
    else
        fprintf(stderr, "lockstep: %s\n", message);
}
