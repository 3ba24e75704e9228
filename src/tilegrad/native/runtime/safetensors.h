/* Holds the header of a safetensors file against a model's variables.
 *
 * The file is eight bytes that give the header's length, little-endian, then the header in JSON,
 * and then the tensors' data, each in row-major order.
 */
#ifndef TG_SAFETENSORS_H
#define TG_SAFETENSORS_H

#include "model.h"

#define TG_ABSENT UINT64_MAX

/* Sets starts[i] to where variable i begins among the file's data, or to TG_ABSENT if its optional
 * part is left out. It fails unless the whole file can be loaded. The header is overwritten. */
tg_status tg_locate_variables(const tg_model *model, const char *path, char *header,
                              size_t header_bytes, uint64_t data_bytes, uint64_t *starts);

#endif
