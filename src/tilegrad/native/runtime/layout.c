#include "layout.h"

#include <string.h>

#include "error.h"

static const struct {
    const char *name;
    size_t bytes;
} DTYPES[] = {
    [TG_BOOL] = {"bool", 1},       [TG_UINT8] = {"uint8", 1},
    [TG_INT32] = {"int32", 4},     [TG_INT64] = {"int64", 8},
    [TG_FLOAT16] = {"float16", 2}, [TG_BFLOAT16] = {"bfloat16", 2},
    [TG_FLOAT32] = {"float32", 4}, [TG_FLOAT64] = {"float64", 8},
};

tg_cursor tg_cursor_at_start(const tg_tensor *tensor, const tg_layout *layout, void *memory) {
    return (tg_cursor){.tensor = tensor, .strides = layout->strides, .memory = memory};
}

/* Returns the next `run` bytes, and steps over them. With strides, a run is one element. */
static inline unsigned char *advance(tg_cursor *cursor, size_t run) {
    unsigned char *here = cursor->memory + cursor->offset;
    if (!cursor->strides) {
        cursor->offset += run;
        return here;
    }
    for (size_t axis = cursor->tensor->rank; axis--;) {
        size_t length = cursor->tensor->shape[axis], stride = cursor->strides[axis] * run;
        cursor->offset += stride;
        if (++cursor->index[axis] < length) break;
        cursor->index[axis] = 0;
        cursor->offset -= length * stride;
    }
    return here;
}

static size_t run_of(const tg_cursor *cursor, size_t bytes) {
    return cursor->strides ? DTYPES[cursor->tensor->dtype].bytes : bytes;
}

/* With a constant size, the usual element is one move and not a call. */
static inline void copy(void *to, const void *from, size_t bytes) {
    if (bytes == sizeof(float))
        memcpy(to, from, sizeof(float));
    else
        memcpy(to, from, bytes);
}

void tg_cursor_write(tg_cursor *cursor, const void *data, size_t bytes) {
    size_t run = run_of(cursor, bytes);
    for (size_t done = 0; done < bytes; done += run)
        copy(advance(cursor, run), (const unsigned char *)data + done, run);
}

void tg_cursor_read(tg_cursor *cursor, void *data, size_t bytes) {
    size_t run = run_of(cursor, bytes);
    for (size_t done = 0; done < bytes; done += run)
        copy((unsigned char *)data + done, advance(cursor, run), run);
}

void tg_explain_type(tg_dtype dtype, size_t rank, const size_t *shape) {
    tg_explain("%s [", DTYPES[dtype].name);
    for (size_t axis = 0; axis < rank; axis++) tg_explain("%s%zu", axis ? ", " : "", shape[axis]);
    tg_explain("]");
}
