/* The entry points of OpenCL 1.2 that the backend uses, found at run time.
 *
 * They are declared here so that building needs neither OpenCL's headers nor its library, and so
 * that a program still starts on a device that has no driver.
 */
#ifndef TG_OPENCL_DRIVER_H
#define TG_OPENCL_DRIVER_H

#include "tilegrad.h"

/* A platform, device, context, queue, buffer, program or kernel. */
typedef struct cl_object *cl_handle;

enum {
    CL_SUCCESS = 0,
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_RESOURCES = -5,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_INVALID_BUFFER_SIZE = -61,

    CL_DEVICE_TYPE_CPU = 1 << 1,
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_MAP_READ = 1 << 0,
    CL_MAP_WRITE = 1 << 1,

    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11b0,
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11b2
};

/* Callbacks, property lists and events are always NULL here, so they are plain pointers. */
typedef struct {
    int32_t (*GetPlatformIDs)(uint32_t most, cl_handle *platforms, uint32_t *count);
    int32_t (*GetDeviceIDs)(cl_handle platform, uint64_t type, uint32_t most, cl_handle *devices,
                            uint32_t *count);
    int32_t (*GetDeviceInfo)(cl_handle device, uint32_t name, size_t bytes, void *value,
                             size_t *needed);
    cl_handle (*CreateContext)(const void *properties, uint32_t count, const cl_handle *devices,
                               void *callback, void *argument, int32_t *error);
    cl_handle (*CreateCommandQueue)(cl_handle context, cl_handle device, uint64_t properties,
                                    int32_t *error);
    cl_handle (*CreateBuffer)(cl_handle context, uint64_t flags, size_t bytes, void *host,
                              int32_t *error);
    cl_handle (*CreateProgramWithSource)(cl_handle context, uint32_t count,
                                         const char *const *sources, const size_t *lengths,
                                         int32_t *error);
    int32_t (*BuildProgram)(cl_handle program, uint32_t count, const cl_handle *devices,
                            const char *options, void *callback, void *argument);
    int32_t (*GetProgramBuildInfo)(cl_handle program, cl_handle device, uint32_t name, size_t bytes,
                                   void *value, size_t *needed);
    cl_handle (*CreateKernel)(cl_handle program, const char *name, int32_t *error);
    int32_t (*GetKernelWorkGroupInfo)(cl_handle kernel, cl_handle device, uint32_t name,
                                      size_t bytes, void *value, size_t *needed);
    int32_t (*SetKernelArg)(cl_handle kernel, uint32_t position, size_t bytes, const void *value);
    int32_t (*EnqueueNDRangeKernel)(cl_handle queue, cl_handle kernel, uint32_t dimensions,
                                    const size_t *offset, const size_t *global, const size_t *local,
                                    uint32_t waits, const void *events, void *event);
    void *(*EnqueueMapBuffer)(cl_handle queue, cl_handle buffer, uint32_t blocks, uint64_t flags,
                              size_t offset, size_t bytes, uint32_t waits, const void *events,
                              void *event, int32_t *error);
    int32_t (*EnqueueUnmapMemObject)(cl_handle queue, cl_handle buffer, void *mapped,
                                     uint32_t waits, const void *events, void *event);
    int32_t (*Finish)(cl_handle queue);
    int32_t (*ReleaseKernel)(cl_handle kernel);
    int32_t (*ReleaseProgram)(cl_handle program);
    int32_t (*ReleaseMemObject)(cl_handle buffer);
    int32_t (*ReleaseCommandQueue)(cl_handle queue);
    int32_t (*ReleaseContext)(cl_handle context);
} tg_opencl_driver;

/* Uses the library that TILEGRAD_OPENCL_LIBRARY names, or else one that the program has loaded
 * already, or else the system's. */
tg_status tg_load_opencl_driver(tg_opencl_driver *driver);

#endif
