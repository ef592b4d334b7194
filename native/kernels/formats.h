// A trait for each row of WEIGHT_TYPES, under its name. formats/trait.h says what one holds.
#pragma once

#include "kernels/formats/codebooks.h"
#include "kernels/formats/floats.h"
#include "kernels/formats/fp4.h"
#include "kernels/formats/plain.h"
#include "kernels/formats/safetensors.h"
#include "kernels/formats/superblocks.h"
#include "kernels/formats/ternary.h"
