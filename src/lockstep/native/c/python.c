#include "python.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "containers.h"
#include "interpreter.h"
#include "logging.h"
#include "session.h"
#include "status.h"
#include "tensors.h"
#include "texts.h"

// What Python calls, in the order of `Services` in `interface.py`.
static void *const services[] = {
    CreateStatus, log_message, add_setting, new_type,   add_port,
    adopt_tensor, adopt_items, new_strings, set_string, ReleaseValue,
};

Entries python_entries;

static pthread_once_t starting = PTHREAD_ONCE_INIT;
// Why Python did not start, if it did not.
static char *obstacle;
static pid_t started_in;
static atomic_bool is_exiting;

static pthread_mutex_t queueing = PTHREAD_MUTEX_INITIALIZER;
static Handle *released;
static size_t released_count;

// What the libraries under Python keep in static variables is destroyed next. A session that a
// static variable of the host's releases after that is left to the system.
static void finish(void) {
    // In a forked child, a thread that is gone may hold the GIL.
    if (is_own_interpreter() && getpid() == started_in) ReleaseStatus(python_entries.finish());
    is_exiting = true;
}

static void start(void) {
    started_in = getpid();
    obstacle = start_interpreter(services, &python_entries);
    if (!obstacle) atexit(finish);
}

static OrtStatus *do_releases(void) {
    pthread_mutex_lock(&queueing);
    Handle *handles = released;
    size_t count = released_count;
    released = NULL;
    released_count = 0;
    pthread_mutex_unlock(&queueing);

    OrtStatus *status = count ? python_entries.release(handles, count) : NULL;
    free(handles);
    return status;
}

OrtStatus *reach_python(void) {
    pthread_once(&starting, start);
    if (obstacle) return fail(ORT_FAIL, "%s", obstacle);
    if (is_exiting || !attach_thread())
        return fail(ORT_FAIL, "The process is exiting, so lockstep takes no more work.");
    return do_releases();
}

void release_later(Handle handle) {
    if (!handle) return;
    pthread_mutex_lock(&queueing);
    released = grown(released, released_count, sizeof handle);
    released[released_count++] = handle;
    pthread_mutex_unlock(&queueing);
}

void release_now(Handle handle) {
    release_later(handle);
    ReleaseStatus(reach_python());
}
