// An audit module for glibc's loader, which hands out the stand-in wherever onnxruntime is asked
// for. Unlike LD_PRELOAD, it also reaches `dlopen` of an absolute path. It is loaded into every
// process under `lockstep exec`, so it uses no library at all.
#include "../onnxruntime.h"
#include "installation.h"

EXPORTED unsigned la_version(unsigned version) { return version; }

// Whatever version follows the stem.
static bool is_named(const char *file, const char *stem) {
    while (*stem && *file == *stem) file++, stem++;
    return !*stem && (!*file || *file == '.');
}

EXPORTED const char *la_objsearch(const char *path, uintptr_t *cookie, unsigned flag) {
    const char *file = path;
    for (const char *letter = path; *letter; letter++)
        if (*letter == '/') file = letter + 1;
    bool is_ours = is_named(file, "libonnxruntime.so") || is_named(file, "onnxruntime.so");
    return is_ours ? STAND_IN : path;
}
