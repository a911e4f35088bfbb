// Python's functions are looked up by name and its configuration stays opaque, so this needs no
// header of Python's, and no link to one version.
#include "interpreter.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>

#include "heap.h"
#include "installation.h"

typedef struct {
    int kind;
    const char *function, *message;
    int exit_code;
} PyStatus;

typedef struct {
    int before[7];
    int utf8_mode;
    int after[8];
} PyPreConfig;

typedef struct {
    int64_t opaque[256];
} PyConfig;

enum { PY_FILE_INPUT = 257 };

#define PYTHON_FUNCTIONS(F)                                                                        \
    F(int, Py_IsInitialized, void)                                                                 \
    F(void, PyPreConfig_InitIsolatedConfig, PyPreConfig *)                                         \
    F(PyStatus, Py_PreInitialize, const PyPreConfig *)                                             \
    F(void, PyConfig_InitIsolatedConfig, PyConfig *)                                               \
    F(PyStatus, PyConfig_SetBytesArgv, PyConfig *, intptr_t, char *const *)                        \
    F(PyStatus, Py_InitializeFromConfig, const PyConfig *)                                         \
    F(void, PyConfig_Clear, PyConfig *)                                                            \
    F(void *, PyEval_SaveThread, void)                                                             \
    F(void, PyEval_RestoreThread, void *)                                                          \
    F(void *, PyGILState_GetThisThreadState, void)                                                 \
    F(int, PyGILState_Ensure, void)                                                                \
    F(void, PyGILState_Release, int)                                                               \
    F(void *, PyRun_StringFlags, const char *, int, void *, void *, void *)                        \
    F(void, PyErr_Clear, void)                                                                     \
    F(void *, PyDict_New, void)                                                                    \
    F(void *, PyDict_GetItemString, void *, const char *)                                          \
    F(const char *, PyUnicode_AsUTF8, void *)                                                      \
    F(void, Py_DecRef, void *)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)

static const char SCRIPT[] = "try:\n"
                             "    import signal, sys\n"
                             "    if %d:\n"
                             "        sys.path[:0] = [x for x in %s if x not in sys.path]\n"
                             "    from lockstep.native.entries import connect\n"
                             "    connect('%s', %p, %p)\n"
                             "    obstacle = ''\n"
                             "except BaseException as error:\n"
                             "    obstacle = ascii(error)\n";

static bool is_own;

bool is_own_interpreter(void) { return is_own; }

static bool find_functions(void *library) {
    bool has_all = true;
#define FIND(result, name, ...) has_all &= (*(void **)&name = dlsym(library, #name)) != NULL;
    PYTHON_FUNCTIONS(FIND)
    return has_all;
}

// The isolated configuration leaves signals, the locale and the streams to the host, and reads no
// environment variables. The program's name leads Python to its environment.
static PyStatus initialize(void) {
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = true;
    PyStatus status = Py_PreInitialize(&early);
    if (status.kind) return status;

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    status = PyConfig_SetBytesArgv(&config, 1, (char *[]){PYTHON_PROGRAM});
    if (!status.kind) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    return status;
}

static char *embed(void) {
    // Extension modules take Python's functions from the global scope.
    void *library = dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    if (!library || !find_functions(library))
        return new_text("lockstep cannot load Python: %s. %s", dlerror(), PYTHON_LIBRARY_ADVICE);
    PyStatus status = initialize();
    if (status.kind)
        return new_text("lockstep cannot start %s: %s. If that environment has moved, run "
                        "`lockstep native` in it again.",
                        PYTHON_PROGRAM, status.message ?: "");
    PyEval_SaveThread();
    return NULL;
}

static char *connect_to(const void *services, void *entries) {
    char *script = new_text(SCRIPT, is_own, PACKAGE_FOLDERS, SOURCE_DIGEST, services, entries);
    int state = PyGILState_Ensure();
    void *variables = PyDict_New();
    Py_DecRef(PyRun_StringFlags(script, PY_FILE_INPUT, variables, variables, NULL));
    PyErr_Clear();
    void *outcome = PyDict_GetItemString(variables, "obstacle");
    const char *reason = outcome ? PyUnicode_AsUTF8(outcome) : "an unknown error";
    const char *python = is_own ? PYTHON_PROGRAM : "the Python of this process";
    char *obstacle = *reason ? new_text("lockstep does not start in %s: %s", python, reason) : NULL;
    Py_DecRef(variables);
    PyGILState_Release(state);
    free(script);
    return obstacle;
}

// A thread keeps its Python state until it ends. Making one for each call would triple its cost.
static pthread_key_t attached;

static void detach_thread(void *thread_state) {
    enum { WAS_UNLOCKED = 1 };
    PyEval_RestoreThread(thread_state);
    PyGILState_Release(WAS_UNLOCKED);
}

bool attach_thread(void) {
    // A host that is Python may hold the GIL while it waits for one of its threads to end.
    if (!is_own) return Py_IsInitialized();
    if (!PyGILState_GetThisThreadState()) {
        PyGILState_Ensure();
        pthread_setspecific(attached, PyEval_SaveThread());
    }
    return true;
}

char *start_interpreter(const void *services, void *entries) {
    if (find_functions(RTLD_DEFAULT) && Py_IsInitialized()) return connect_to(services, entries);
    is_own = true;
    // Destructors run in the order of their keys. This one must come before Python's is cleared.
    pthread_key_create(&attached, detach_thread);
    // Importing `signal` takes Ctrl-C over, whatever the configuration says.
    struct sigaction on_interrupt;
    sigaction(SIGINT, NULL, &on_interrupt);
    char *obstacle = embed() ?: connect_to(services, entries);
    sigaction(SIGINT, &on_interrupt, NULL);
    return obstacle;
}
