#include "environment.h"

#include <pthread.h>
#include <stdlib.h>

#include "heap.h"
#include "installation.h"
#include "logging.h"
#include "status.h"

typedef struct {
    int threads;
} OrtThreadingOptions;

struct OrtEnv {
    pthread_mutex_t changing;
    size_t owners;
    Logger logger;
    atomic_int threads;
};

static OrtEnv the_env = {.changing = PTHREAD_MUTEX_INITIALIZER};

int global_threads(void) { return the_env.threads; }

static OrtStatus *require_severity(int severity) {
    if (severity >= 0 && severity <= SEVERITY_FATAL) return NULL;
    return invalid("The logging level must be from 0 to %d, not %d.", SEVERITY_FATAL, severity);
}

OrtStatus *CreateEnvWithCustomLoggerAndGlobalThreadPools(OrtLoggingFunction function,
                                                         void *parameter, int severity,
                                                         const char *log_id,
                                                         const OrtThreadingOptions *threading,
                                                         OrtEnv **out) {
    REQUIRE(out);
    TRY(require_severity(severity));
    pthread_mutex_lock(&the_env.changing);
    if (the_env.owners++ == 0) {
        the_env.threads = threading ? threading->threads : 0;
        the_env.logger = (Logger){
            .function = function,
            .parameter = parameter,
            .severity = severity,
            .id = new_text("%s", log_id ? log_id : ""),
        };
        set_process_logger(&the_env.logger);
    }
    pthread_mutex_unlock(&the_env.changing);
    *out = &the_env;
    return NULL;
}

OrtStatus *CreateEnvWithCustomLogger(OrtLoggingFunction function, void *parameter, int severity,
                                     const char *log_id, OrtEnv **out) {
    return CreateEnvWithCustomLoggerAndGlobalThreadPools(function, parameter, severity, log_id,
                                                         NULL, out);
}

OrtStatus *CreateEnvWithGlobalThreadPools(int severity, const char *log_id,
                                          const OrtThreadingOptions *threading, OrtEnv **out) {
    return CreateEnvWithCustomLoggerAndGlobalThreadPools(NULL, NULL, severity, log_id, threading,
                                                         out);
}

OrtStatus *CreateEnv(int severity, const char *log_id, OrtEnv **out) {
    return CreateEnvWithGlobalThreadPools(severity, log_id, NULL, out);
}

OrtStatus *UpdateEnvWithCustomLogLevel(OrtEnv *env, int severity) {
    REQUIRE(env);
    TRY(require_severity(severity));
    pthread_mutex_lock(&env->changing);
    env->logger.severity = severity;
    if (env->owners) set_process_logger(&env->logger);
    pthread_mutex_unlock(&env->changing);
    return NULL;
}

void ReleaseEnv(OrtEnv *env) {
    if (!env) return;
    pthread_mutex_lock(&env->changing);
    if (env->owners && --env->owners == 0) {
        set_process_logger(NULL);
        free((char *)env->logger.id);
    }
    pthread_mutex_unlock(&env->changing);
}

// lockstep has no plugin providers, whose devices these would be.
OrtStatus *GetEpDevices(const OrtEnv *env, const void **devices, size_t *count) {
    REQUIRE(env, devices, count);
    *devices = NULL;
    *count = 0;
    return NULL;
}

OrtStatus *CreateThreadingOptions(OrtThreadingOptions **out) {
    REQUIRE(out);
    *out = NEW(OrtThreadingOptions, 1);
    return NULL;
}

OrtStatus *SetGlobalIntraOpNumThreads(OrtThreadingOptions *threading, int threads) {
    REQUIRE(threading);
    threading->threads = threads;
    return NULL;
}

void ReleaseThreadingOptions(OrtThreadingOptions *threading) { free(threading); }

const char *GetBuildInfoString(void) { return BUILD_INFO; }
