/* Copies between row-major order, which callers and files use, and a tensor's own layout. */
#ifndef TG_LAYOUT_H
#define TG_LAYOUT_H

#include "model.h"

/* Walks over a tensor's elements in row-major order. `offset` counts bytes into `memory`. */
typedef struct {
    const tg_tensor *tensor;
    const size_t *strides;
    unsigned char *memory;
    size_t offset;
    size_t index[TG_MOST_AXES];
} tg_cursor;

tg_cursor tg_cursor_at_start(const tg_tensor *tensor, const tg_layout *layout, void *memory);

/* These pass over the next `bytes`, which must be whole elements. */
void tg_cursor_write(tg_cursor *cursor, const void *data, size_t bytes);
void tg_cursor_read(tg_cursor *cursor, void *data, size_t bytes);

/* Adds a type such as "float32 [8, 3]" to the error's message. */
void tg_explain_type(tg_dtype dtype, size_t rank, const size_t *shape);

#endif
