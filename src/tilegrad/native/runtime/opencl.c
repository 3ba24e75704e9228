/* The OpenCL backend: blocks are buffers, and the driver builds the kernels when a session opens.
 *
 * Each launch has a kernel object of its own, whose arguments are set once.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "backend.h"
#include "error.h"
#include "opencl_driver.h"

#define MOST_PLATFORMS 16
#define MOST_QUEUED 1024 /* Launches. Display drivers reset a GPU whose queue grows too long. */

typedef struct {
    const tg_model *model;
    tg_opencl_driver cl;
    cl_handle handle, context, queue;
    /* One entry for each of the model's blocks, kernels and launches. */
    cl_handle *buffers, *programs, *kernels;
} opencl_device;

static tg_status checked(int32_t error, const char *action) {
    switch (error) {
    case CL_SUCCESS:
        return TG_OK;
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
    case CL_OUT_OF_RESOURCES:
    case CL_OUT_OF_HOST_MEMORY:
    case CL_INVALID_BUFFER_SIZE:
        return tg_fail(TG_NO_MEMORY, "the OpenCL device has no memory to %s (error %" PRId32 ")",
                       action, error);
    default:
        return tg_fail(TG_DEVICE_ERROR, "the OpenCL driver has failed to %s (error %" PRId32 ")",
                       action, error);
    }
}

/* Takes the first device of the kind that the kernels are for. A broken platform is passed over. */
static tg_status choose_device(opencl_device *device) {
    bool needs_gpu = device->model->needs_gpu;
    uint64_t type = needs_gpu ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_CPU;
    cl_handle platforms[MOST_PLATFORMS];
    uint32_t count = 0;
    if (device->cl.GetPlatformIDs(MOST_PLATFORMS, platforms, &count) != CL_SUCCESS) count = 0;
    for (uint32_t i = 0; i < count && i < MOST_PLATFORMS; i++)
        if (device->cl.GetDeviceIDs(platforms[i], type, 1, &device->handle, NULL) == CL_SUCCESS)
            return TG_OK;
    return tg_fail(TG_DEVICE_ERROR, "no OpenCL driver offers a %s; open a CPU build instead",
                   needs_gpu ? "GPU" : "CPU device");
}

/* Most drivers allocate only when a buffer is first used, and that should not be in a call. */
static tg_status create_buffer(opencl_device *device, size_t block) {
    const tg_opencl_driver *cl = &device->cl;
    int32_t error;
    cl_handle buffer = device->buffers[block] = cl->CreateBuffer(
        device->context, CL_MEM_READ_WRITE, device->model->block_bytes[block], NULL, &error);
    TG_TRY(checked(error, "allocate a buffer"));
    void *mapped = cl->EnqueueMapBuffer(device->queue, buffer, true, CL_MAP_WRITE, 0, 1, 0, NULL,
                                        NULL, &error);
    TG_TRY(checked(error, "allocate a buffer"));
    return checked(cl->EnqueueUnmapMemObject(device->queue, buffer, mapped, 0, NULL, NULL),
                   "allocate a buffer");
}

static void explain_with_log(const opencl_device *device, cl_handle program) {
    size_t bytes = 0;
    device->cl.GetProgramBuildInfo(program, device->handle, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (!log) return;
    device->cl.GetProgramBuildInfo(program, device->handle, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    tg_explain(": %s", log);
    free(log);
}

static tg_status build_program(opencl_device *device, size_t kernel) {
    const tg_opencl_driver *cl = &device->cl;
    int32_t error;
    cl_handle program = device->programs[kernel] = cl->CreateProgramWithSource(
        device->context, 1, &device->model->kernels[kernel].source, NULL, &error);
    TG_TRY(checked(error, "read a kernel"));
    error = cl->BuildProgram(program, 1, &device->handle, "", NULL, NULL);
    tg_status status = checked(error, "build a kernel");
    if (status != TG_OK) explain_with_log(device, program);
    return status;
}

/* A driver may allow a kernel fewer threads than the device has, once it is built. */
static tg_status check_fit(const opencl_device *device, cl_handle kernel, uint32_t threads) {
    const tg_opencl_driver *cl = &device->cl;
    size_t most_threads;
    uint64_t used, available;
    int32_t error = cl->GetKernelWorkGroupInfo(kernel, device->handle, CL_KERNEL_WORK_GROUP_SIZE,
                                               sizeof most_threads, &most_threads, NULL);
    TG_TRY(checked(error, "describe a kernel"));
    error = cl->GetKernelWorkGroupInfo(kernel, device->handle, CL_KERNEL_LOCAL_MEM_SIZE,
                                       sizeof used, &used, NULL);
    TG_TRY(checked(error, "describe a kernel"));
    error = cl->GetDeviceInfo(device->handle, CL_DEVICE_LOCAL_MEM_SIZE, sizeof available,
                              &available, NULL);
    TG_TRY(checked(error, "describe its device"));
    if (threads <= most_threads && used <= available) return TG_OK;
    return tg_fail(TG_DEVICE_ERROR,
                   "a kernel needs groups of %" PRIu32 " threads with %" PRIu64 " bytes, and the "
                   "OpenCL device allows %zu with %" PRIu64 "; open a CPU build instead",
                   threads, used, most_threads, available);
}

static tg_status create_kernel(opencl_device *device, size_t number) {
    const tg_opencl_driver *cl = &device->cl;
    const tg_launch *launch = &device->model->launches[number];
    int32_t error;
    cl_handle kernel = device->kernels[number] =
        cl->CreateKernel(device->programs[launch->kernel], "run", &error);
    TG_TRY(checked(error, "create a kernel"));
    TG_TRY(check_fit(device, kernel, launch->threads));

    for (uint32_t i = 0; i < launch->places.count; i++) {
        tg_place place = device->model->places[launch->places.first + i];
        uint32_t offset = (uint32_t)(place.offset / TG_ALIGNMENT);
        if (i < launch->memories)
            error = cl->SetKernelArg(kernel, i, sizeof(cl_handle), &device->buffers[place.block]);
        else
            error = cl->SetKernelArg(kernel, i, sizeof offset, &offset);
        TG_TRY(checked(error, "set a kernel's argument"));
    }
    return TG_OK;
}

static tg_status opencl_open(const tg_model *model, void **opened) {
    size_t handles = model->block_count + model->kernel_count + model->launch_count;
    opencl_device *device = *opened = calloc(1, sizeof *device + handles * sizeof(cl_handle));
    if (!device) return tg_fail(TG_NO_MEMORY, "there is no memory for a session");
    device->model = model;
    device->buffers = (cl_handle *)(device + 1);
    device->programs = device->buffers + model->block_count;
    device->kernels = device->programs + model->kernel_count;

    int32_t error;
    TG_TRY(tg_load_opencl_driver(&device->cl));
    TG_TRY(choose_device(device));
    device->context = device->cl.CreateContext(NULL, 1, &device->handle, NULL, NULL, &error);
    TG_TRY(checked(error, "create a context"));
    device->queue = device->cl.CreateCommandQueue(device->context, device->handle, 0, &error);
    TG_TRY(checked(error, "create a queue"));

    for (size_t i = 0; i < model->block_count; i++) TG_TRY(create_buffer(device, i));
    for (size_t i = 0; i < model->kernel_count; i++) TG_TRY(build_program(device, i));
    for (size_t i = 0; i < model->launch_count; i++) TG_TRY(create_kernel(device, i));
    return TG_OK;
}

static void release(int32_t (*function)(cl_handle), const cl_handle *handles, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (handles[i]) function(handles[i]);
}

static void opencl_close(void *opened) {
    opencl_device *device = opened;
    const tg_opencl_driver *cl = &device->cl;
    if (device->queue) cl->Finish(device->queue);
    release(cl->ReleaseKernel, device->kernels, device->model->launch_count);
    release(cl->ReleaseProgram, device->programs, device->model->kernel_count);
    release(cl->ReleaseMemObject, device->buffers, device->model->block_count);
    release(cl->ReleaseCommandQueue, &device->queue, 1);
    release(cl->ReleaseContext, &device->context, 1);
    free(device);
}

static tg_status opencl_map(void *opened, tg_place place, size_t bytes, tg_access access,
                            void **memory) {
    opencl_device *device = opened;
    uint64_t flags = access == TG_WRITE ? CL_MAP_WRITE : CL_MAP_READ;
    int32_t error;
    *memory = device->cl.EnqueueMapBuffer(device->queue, device->buffers[place.block], true, flags,
                                          place.offset, bytes, 0, NULL, NULL, &error);
    return checked(error, "map a buffer");
}

static tg_status opencl_unmap(void *opened, tg_place place, void *memory) {
    opencl_device *device = opened;
    int32_t error = device->cl.EnqueueUnmapMemObject(device->queue, device->buffers[place.block],
                                                     memory, 0, NULL, NULL);
    return checked(error, "unmap a buffer");
}

static tg_status opencl_run(void *opened, tg_range launches) {
    opencl_device *device = opened;
    const tg_opencl_driver *cl = &device->cl;
    for (uint32_t done = 0; done < launches.count;) {
        size_t number = launches.first + done++;
        const tg_launch *launch = &device->model->launches[number];
        size_t local = launch->threads;
        size_t offset = launch->first_group * local, global = launch->groups * local;
        int32_t error = cl->EnqueueNDRangeKernel(device->queue, device->kernels[number], 1,
                                                 offset ? &offset : NULL, &global, &local, 0, NULL,
                                                 NULL);
        TG_TRY(checked(error, "launch a kernel"));
        if (done % MOST_QUEUED == 0 || done == launches.count)
            TG_TRY(checked(cl->Finish(device->queue), "run a kernel"));
    }
    return TG_OK;
}

/* The driver has its own threads. A program that opens either build need not tell them apart. */
static tg_status opencl_set_threads(void *device, int threads) {
    (void)device, (void)threads;
    return TG_OK;
}

const tg_backend tg_opencl_backend = {
    opencl_open, opencl_close, opencl_map, opencl_unmap, opencl_run, opencl_set_threads,
};
