// Calls the toy model's `forward` as any method.

#include <assert.h>
#include <string.h>

#include "ptero.h"

int main(int argc, char **argv) {
  assert(argc == 2);
  PteroModule *module;
  assert(ptero_module_load("absent.pte", NULL, &module) == PTERO_STATUS_FAILED && !module);
  assert(ptero_module_load(argv[1], NULL, &module) == PTERO_STATUS_OK);
  assert(!strcmp(ptero_module_backend(module), "cpu") && !*ptero_module_warnings(module));

  const size_t shape[] = {1, 1};
  const int32_t token = 10, position = 0;
  PteroTensor inputs[] = {{"i32", 2, shape, &token, 4}, {"i32", 1, shape, &position, 4}};
  const PteroTensor *outputs;
  size_t count;
  assert(ptero_module_call(module, NULL, inputs, 2, &outputs, &count) == PTERO_STATUS_OK);
  assert(count == 1 && !strcmp(outputs->dtype, "f32"));
  assert(outputs->bytes == outputs->shape[outputs->rank - 1] * sizeof(float));

  PteroStatus refused = PTERO_STATUS_INVALID_ARGUMENT;
  assert(ptero_module_call(module, "backward", inputs, 2, &outputs, &count) == refused);
  assert(strstr(ptero_last_error(), "forward") && !outputs && !count);
  assert(ptero_module_call(module, NULL, inputs, 1, &outputs, &count) == refused);
  assert(ptero_module_call(module, NULL, NULL, 2, &outputs, &count) == refused);
  inputs[0].bytes = 3;
  assert(ptero_module_call(module, NULL, inputs, 2, &outputs, &count) == refused);
  ptero_module_free(module);
  return 0;
}
