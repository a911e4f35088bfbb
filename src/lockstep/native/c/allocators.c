#include "allocators.h"

#include <stdlib.h>
#include <string.h>

#include "logging.h"
#include "python.h"
#include "status.h"

enum { VERSION_WITH_RESERVE = 18, HOST_ALIGNMENT = 64 };

static const OrtMemoryInfo *memory_of(const OrtAllocator *self) {
    return (const OrtMemoryInfo *)self;
}

static void *allocate_on_host(OrtAllocator *self, size_t size) {
    void *block;
    return posix_memalign(&block, HOST_ALIGNMENT, size) ? NULL : block;
}

static void free_on_host(OrtAllocator *self, void *block) { free(block); }

static void *allocate_on_gpu(OrtAllocator *self, size_t size) {
    void *block = NULL;
    OrtStatus *status = IN_PYTHON(allocate, memory_of(self)->place, size, &block);
    if (status) log_message(SEVERITY_ERROR, GetErrorMessage(status));
    ReleaseStatus(status);
    return block;
}

static void free_on_gpu(OrtAllocator *self, void *block) { release_later((Handle)block); }

OrtAllocator allocator_for(Place place) {
    void *(*allocate)(OrtAllocator *, size_t) = place == HOST ? allocate_on_host : allocate_on_gpu;
    return (OrtAllocator){
        .version = VERSION_WITH_RESERVE,
        .Alloc = allocate,
        .Free = place == HOST ? free_on_host : free_on_gpu,
        .Info = memory_of,
        .Reserve = allocate,
    };
}

OrtStatus *allocate_with(OrtAllocator *allocator, size_t nbytes, void **out) {
    *out = allocator->Alloc(allocator, nbytes ? nbytes : 1);
    return *out ? NULL : out_of_memory(nbytes);
}

OrtStatus *give_text(OrtAllocator *allocator, const char *text, char **out) {
    if (allocator->Alloc == allocate_on_gpu)
        return invalid("A text needs an allocator of the host's memory, such as the default one.");
    TRY(allocate_with(allocator, strlen(text) + 1, (void **)out));
    strcpy(*out, text);
    return NULL;
}

OrtStatus *GetAllocatorWithDefaultOptions(OrtAllocator **out) {
    REQUIRE(out);
    *out = &memory_at(HOST)->allocator;
    return NULL;
}

OrtStatus *CreateAllocator(const OrtSession *session, OrtMemoryInfo *memory, OrtAllocator **out) {
    REQUIRE(session, memory, out);
    TRY(require_usable(memory));
    *out = &memory->allocator;
    return NULL;
}

OrtStatus *GetSharedAllocator(OrtEnv *env, OrtMemoryInfo *memory, OrtAllocator **out) {
    REQUIRE(env, memory, out);
    *out = memory->place == NOWHERE ? NULL : &memory->allocator;
    return NULL;
}

OrtStatus *AllocatorAlloc(OrtAllocator *allocator, size_t size, void **out) {
    REQUIRE(allocator, out);
    return allocate_with(allocator, size, out);
}

OrtStatus *AllocatorFree(OrtAllocator *allocator, void *block) {
    REQUIRE(allocator);
    if (block) allocator->Free(allocator, block);
    return NULL;
}

OrtStatus *AllocatorGetInfo(const OrtAllocator *allocator, const OrtMemoryInfo **out) {
    REQUIRE(allocator, out);
    *out = allocator->Info(allocator);
    return NULL;
}

// Each session has its own arena and packed weights, so what configures or shares them is empty.
static OrtStatus *give_placeholder(void **out) {
    static char placeholder;
    REQUIRE(out);
    *out = &placeholder;
    return NULL;
}

OrtStatus *CreateArenaCfg(size_t limit, int strategy, int first_chunk, int waste, void **out) {
    return give_placeholder(out);
}

OrtStatus *CreateArenaCfgV2(const char *const *keys, const size_t *values, size_t count,
                            void **out) {
    return give_placeholder(out);
}

OrtStatus *CreatePrepackedWeightsContainer(void **out) { return give_placeholder(out); }
