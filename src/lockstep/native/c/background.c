#include "background.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "heap.h"
#include "status.h"

// Each run under way has an arena of its own, and one alone can keep all cores busy.
enum { MOST_THREADS = 4 };

typedef struct Job {
    void (*work)(void *);
    void *argument;
    struct Job *next;
} Job;

static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;
static Job *first, **end = &first;
static int threads;

// Without a job, the thread counts as ended.
static Job *take_job(void) {
    pthread_mutex_lock(&changing);
    Job *job = first;
    if (!job)
        threads--;
    else if (!(first = job->next))
        end = &first;
    pthread_mutex_unlock(&changing);
    return job;
}

static void *do_jobs(void *unused) {
    for (Job *job; (job = take_job()); free(job)) job->work(job->argument);
    return NULL;
}

OrtStatus *in_background(void (*work)(void *), void *argument) {
    pthread_t thread;
    int error = 0;
    pthread_mutex_lock(&changing);
    if (threads < MOST_THREADS && !(error = pthread_create(&thread, NULL, do_jobs, NULL))) {
        pthread_detach(thread);
        threads++;
    }
    bool is_queued = threads > 0;
    if (is_queued) {
        *end = NEW(Job, 1);
        **end = (Job){.work = work, .argument = argument};
        end = &(*end)->next;
    }
    pthread_mutex_unlock(&changing);
    return is_queued ? NULL : fail(ORT_FAIL, "No thread could be started: %s.", strerror(error));
}
