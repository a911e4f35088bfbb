// A host for `lockstep doctor`. It opens the library that it is given, and has it start Python.
#include <dlfcn.h>
#include <stdio.h>

// Slots of OrtApi.
enum { GET_ERROR_MESSAGE = 2, GET_AVAILABLE_PROVIDERS = 125 };

typedef struct {
    void *const *(*GetApi)(unsigned version);
} OrtApiBase;

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) {
        puts(dlerror());
        return 1;
    }
    const OrtApiBase *(*get_base)(void) = dlsym(library, "OrtGetApiBase");
    void *const *api = get_base()->GetApi(1);
    void *(*get_providers)(char ***, int *) = api[GET_AVAILABLE_PROVIDERS];
    const char *(*get_message)(void *) = api[GET_ERROR_MESSAGE];

    char **providers;
    void *status = get_providers(&providers, &count);
    if (status) puts(get_message(status));
    return status != NULL;
}
