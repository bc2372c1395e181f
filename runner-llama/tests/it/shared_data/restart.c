/* Qualcomm's library at the path REAL, on a DSP that is down while the file FLAG exists. */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

/* Positions in a provider, in words. */
enum { HEAD = 5, LOAD = HEAD + 13, EXECUTE = HEAD + 21, WORDS = HEAD + 68 };
enum { LINK_BROKEN = 1007 };

/* Both functions take seven arguments, each in one register or word. */
typedef uintptr_t Word;
typedef uint64_t (*Function)(Word, Word, Word, Word, Word, Word, Word);

static Function real[WORDS];
static Function faulty[WORDS];

#define FAULTY(name, index)                                                       \
    static uint64_t name(Word a, Word b, Word c, Word d, Word e, Word f, Word g) { \
        return access(FLAG, F_OK) == 0 ? LINK_BROKEN : real[index](a, b, c, d, e, f, g); \
    }
FAULTY(load, LOAD)
FAULTY(execute, EXECUTE)

uint64_t QnnInterface_getProviders(Function ***providers, uint32_t *count) {
    static Function *only = faulty;
    uint64_t (*get)(Function ***, uint32_t *) = dlsym(dlopen(REAL, RTLD_NOW), __func__);
    uint64_t status = get(providers, count);
    memcpy(real, **providers, sizeof real);
    memcpy(faulty, real, sizeof real);
    faulty[LOAD] = load;
    faulty[EXECUTE] = execute;
    *providers = &only;
    *count = 1;
    return status;
}
