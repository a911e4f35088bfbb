// The library's entry point, and the table of functions that it leads to.
#include <pthread.h>

#include "installation.h"
#include "status.h"

// Clients copy as many slots as their own header has, whichever version they ask for.
enum { SLOTS = 1024 };

typedef void (*Slot)(void);

static OrtStatus *missing(const char *name) {
    return fail(ORT_NOT_IMPLEMENTED, "lockstep does not have onnxruntime's function %s.", name);
}

static void *nothing(void) { return NULL; }

static OrtStatus *unknown(void) { return missing("of this slot"); }

static Slot api[SLOTS], unknown_api[SLOTS];

// The tables for compiling, editing and plugins. Some clients refuse null for these.
static const Slot *table_of_unknowns(void) { return unknown_api; }

// A slot needs only the address, so each function is declared again without its type.
#define PRESENT(name) void present_##name(void) __asm__(#name);
#define WITHOUT_EFFECT(name)
#define OTHER_TABLE(name)
#define MISSING(name)                                                                              \
    static OrtStatus *missing_##name(void) { return missing(#name); }
#include "slots.h"
#undef PRESENT
#undef WITHOUT_EFFECT
#undef OTHER_TABLE
#undef MISSING

#define PRESENT(name) present_##name,
#define WITHOUT_EFFECT(name) (Slot) nothing,
#define OTHER_TABLE(name) (Slot) table_of_unknowns,
#define MISSING(name) (Slot) missing_##name,
static const Slot KNOWN[] = {
#include "slots.h"
};

static void fill_tables(void) {
    for (size_t i = 0; i < SLOTS; i++) {
        unknown_api[i] = (Slot)unknown;
        api[i] = i < COUNT_OF(KNOWN) ? KNOWN[i] : (Slot)unknown;
    }
}

static const Slot *get_api(uint32_t version) {
    static pthread_once_t filling = PTHREAD_ONCE_INIT;
    pthread_once(&filling, fill_tables);
    return api;
}

static const char *get_version(void) { return ONNXRUNTIME_VERSION; }

EXPORTED const Slot *OrtGetApiBase(void) {
    static const Slot base[] = {(Slot)get_api, (Slot)get_version};
    return base;
}
