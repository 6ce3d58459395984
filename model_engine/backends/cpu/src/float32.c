#define BFLOAT16 0
#define NAMED(name) name##_float32
#include "exports.h"
