#define BFLOAT16 1
#define NAMED(name) name##_bfloat16
#include "exports.h"
