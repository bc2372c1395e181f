/* The first file has no probe, the second passes its own, and the third fails another model's. */
#undef NDEBUG
#include <assert.h>
#include <string.h>

#include "ptero.h"

int main(int argc, char **argv) {
    PteroSelftest result = {0};
    assert(argc == 4);
    assert(ptero_selftest(argv[2], NULL, &result) == PTERO_STATUS_INVALID_ARGUMENT);
    result.size = sizeof result;
    assert(ptero_selftest(NULL, NULL, &result) == PTERO_STATUS_INVALID_ARGUMENT);
    assert(ptero_selftest(argv[2], NULL, NULL) == PTERO_STATUS_INVALID_ARGUMENT);

    assert(ptero_selftest(argv[2], NULL, &result) == PTERO_STATUS_OK);
    assert(result.ok && result.kl < 1e-6 && result.top1 == 1.0);
    assert(strstr(result.json, "\"backend\":\"cpu\""));

    assert(ptero_selftest(argv[1], NULL, &result) == PTERO_STATUS_FAILED);
    assert(!result.ok && strstr(ptero_last_error(), "no probe"));

    assert(ptero_selftest(argv[3], NULL, &result) == PTERO_STATUS_OK);
    assert(!result.ok && result.kl > 1.0 && strstr(result.json, "\"ok\":false"));
    return 0;
}
