#include "opencl_driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"

static const char *const LIBRARIES[] = {
    "libOpenCL.so.1",
    "libOpenCL.so",
#ifdef __ANDROID__
    "libGLES_mali.so",
    "libPVROCL.so",
#endif
};

#define ENTRY(name) {"cl" #name, offsetof(tg_opencl_driver, name)}

static const struct {
    const char *symbol;
    size_t offset;
} ENTRIES[] = {
    ENTRY(GetPlatformIDs),
    ENTRY(GetDeviceIDs),
    ENTRY(GetDeviceInfo),
    ENTRY(CreateContext),
    ENTRY(CreateCommandQueue),
    ENTRY(CreateBuffer),
    ENTRY(CreateProgramWithSource),
    ENTRY(BuildProgram),
    ENTRY(GetProgramBuildInfo),
    ENTRY(CreateKernel),
    ENTRY(GetKernelWorkGroupInfo),
    ENTRY(SetKernelArg),
    ENTRY(EnqueueNDRangeKernel),
    ENTRY(EnqueueMapBuffer),
    ENTRY(EnqueueUnmapMemObject),
    ENTRY(Finish),
    ENTRY(ReleaseKernel),
    ENTRY(ReleaseProgram),
    ENTRY(ReleaseMemObject),
    ENTRY(ReleaseCommandQueue),
    ENTRY(ReleaseContext),
};

/* It is never closed: drivers leave threads behind, which would crash without their code. */
static tg_status open_library(void **library) {
    const char *chosen = getenv("TILEGRAD_OPENCL_LIBRARY");
    *library = dlopen(NULL, RTLD_NOW);
    if (!chosen && *library && dlsym(*library, ENTRIES[0].symbol)) return TG_OK;

    const char *const *names = chosen ? &chosen : LIBRARIES;
    size_t count = chosen ? 1 : sizeof LIBRARIES / sizeof *LIBRARIES;
    for (size_t i = 0; i < count; i++)
        if ((*library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL))) return TG_OK;
    return tg_fail(TG_DEVICE_ERROR, "there is no OpenCL driver (%s); open a CPU build instead",
                   dlerror());
}

tg_status tg_load_opencl_driver(tg_opencl_driver *driver) {
    void *library = NULL;
    TG_TRY(open_library(&library));
    for (size_t i = 0; i < sizeof ENTRIES / sizeof *ENTRIES; i++) {
        void *function = dlsym(library, ENTRIES[i].symbol);
        if (!function)
            return tg_fail(TG_DEVICE_ERROR, "the OpenCL driver lacks %s; open a CPU build instead",
                           ENTRIES[i].symbol);
        memcpy((char *)driver + ENTRIES[i].offset, &function, sizeof function);
    }
    return TG_OK;
}
