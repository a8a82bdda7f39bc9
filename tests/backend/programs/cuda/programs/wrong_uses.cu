// Wrong uses of the runtime and the driver, and the code that each gets. With an argument, one fault of a kernel.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <cassert>
#include <cstdio>
#include <cstring>
#include <string>

#define SAY(...) (printf("%s: %d\n", #__VA_ARGS__, (int)(__VA_ARGS__)))
#define TRY(...) (SAY(__VA_ARGS__), cudaGetLastError())
#define LAUNCH(...) (__VA_ARGS__, printf("%s: %d\n", #__VA_ARGS__, (int)cudaGetLastError()))
#define QUOTE(f) #f
#define FIND(f) ((decltype(&f))dlsym(driver, QUOTE(f)))
#define DRIVER(f, ...) printf("%s(%s): %d\n", #f, #__VA_ARGS__, (int)FIND(f)(__VA_ARGS__))

__device__ int counter[4];
__global__ void store(int* at) { *at = 1; }
__global__ void __launch_bounds__(128) bounded(int* at) { *at = 1; }
__global__ void __cluster_dims__(2) paired(int* at) { *at = 1; }
__global__ void tiled(int* at) { __shared__ int tile[8192]; tile[threadIdx.x] = 1; __syncthreads(); *at = tile[0]; }
__global__ void stop() { __trap(); }
__global__ void claim(int n) { assert(n > 0); }
__global__ void shared_store(int i) { extern __shared__ int room[]; ((volatile int*)room)[i] = 1; }
__global__ void greedy(float* x) {
    float kept[96];
#pragma unroll
    for (int i = 0; i < 96; ++i) kept[i] = ((volatile float*)x)[i];
#pragma unroll
    for (int i = 0; i < 96; ++i) ((volatile float*)x)[i] = kept[95 - i];
}
void nothing(void*) {}
void* driver;
int *x, *pinned, *managed, host[64], n;
void* p;
size_t size;
float ms;

const char* PTX = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .global .u32 v;\n.visible .entry k(.param .u32 a) { ret; }";

void devices() {
    cudaDeviceProp card;
    TRY(cudaSetDevice(1)); TRY(cudaSetDevice(-1)); TRY(cudaGetDeviceProperties(&card, 3)); TRY(cudaGetDeviceProperties(nullptr, 0));
    TRY(cudaGetDeviceCount(nullptr)); TRY(cudaDeviceGetAttribute(&n, (cudaDeviceAttr)9999, 0));
    TRY(cudaDeviceGetAttribute(&n, cudaDevAttrWarpSize, 1)); TRY(cudaDeviceGetLimit(&size, (cudaLimit)99));
    TRY(cudaDeviceCanAccessPeer(&n, 0, 1)); TRY(cudaDeviceCanAccessPeer(&n, 0, 0)); TRY(cudaDeviceEnablePeerAccess(0, 0));
    TRY(cudaSetDeviceFlags(0xfff));
    cudaSetDevice(7);
    SAY(cudaDeviceSynchronize()); SAY(cudaPeekAtLastError()); SAY(cudaGetLastError()); SAY(cudaGetLastError());
}

void memory() {
    cudaPointerAttributes about;
    TRY(cudaMalloc(&p, 1ull << 50)); TRY(cudaMalloc((void**)nullptr, 4)); TRY(cudaMalloc(&p, 0)); SAY(p == nullptr);
    TRY(cudaMallocManaged(&p, 0)); TRY(cudaMallocManaged(&p, 4, 9)); TRY(cudaMallocHost(&p, 0)); TRY(cudaHostAlloc(&p, 4, 0x100));
    TRY(cudaFree(nullptr)); TRY(cudaFree(host)); TRY(cudaFree(x + 1)); TRY(cudaFree(pinned));
    TRY(cudaFreeHost(x)); TRY(cudaFreeHost(host)); TRY(cudaFreeHost(managed)); TRY(cudaFreeHost(nullptr));
    cudaMalloc(&p, 4); cudaFree(p); TRY(cudaFree(p)); TRY(cudaMemset(p, 0, 4));
    cudaGetSymbolAddress(&p, counter); TRY(cudaFree(p));
    TRY(cudaMemcpy(x, host, 260, cudaMemcpyHostToDevice)); TRY(cudaMemcpy(host, x + 60, 32, cudaMemcpyDeviceToHost));
    TRY(cudaMemcpy(x, host, 4, (cudaMemcpyKind)9)); TRY(cudaMemcpy(x, nullptr, 4, cudaMemcpyHostToDevice));
    TRY(cudaMemcpy(nullptr, x, 4, cudaMemcpyDeviceToHost)); TRY(cudaMemcpy(nullptr, nullptr, 0, cudaMemcpyDefault));
    TRY(cudaMemcpy(host, x, 4, cudaMemcpyHostToDevice)); TRY(cudaMemcpy(x, host, 4, cudaMemcpyDeviceToHost));
    TRY(cudaMemcpy(x, host, 4, cudaMemcpyDeviceToDevice)); TRY(cudaMemcpy(x, x + 1, 4, cudaMemcpyHostToDevice));
    TRY(cudaMemcpy(x, x + 1, 4, cudaMemcpyDeviceToHost)); TRY(cudaMemcpy(x, x + 1, 4, cudaMemcpyHostToHost));
    TRY(cudaMemcpy(pinned, x, 4, cudaMemcpyHostToDevice)); TRY(cudaMemcpy(pinned, x, 4, cudaMemcpyDeviceToDevice));
    TRY(cudaMemcpy(host, host + 1, 4, cudaMemcpyHostToDevice)); TRY(cudaMemcpy(pinned + 60, x, 64, cudaMemcpyDeviceToHost));
    TRY(cudaMemset(x, 0, 260)); TRY(cudaMemset(host, 0, 4)); TRY(cudaMemset(pinned, 0, 4)); TRY(cudaMemset(nullptr, 0, 0));
    TRY(cudaMemcpy2D(x, 8, host, 16, 16, 2, cudaMemcpyHostToDevice)); TRY(cudaMemcpy2D(x, 128, host, 16, 16, 3, cudaMemcpyHostToDevice));
    TRY(cudaMemcpy2D(x, 8, host, 16, 16, 1, cudaMemcpyHostToDevice)); TRY(cudaMemset2D(x, 8, 0, 16, 2));
    cudaMemcpy3DParms box = {};
    box.extent = {16, 2, 2}; box.kind = cudaMemcpyDefault; TRY(cudaMemcpy3D(&box));
    box.srcPtr = {host, 8, 8, 2}; box.dstPtr = {x, 16, 16, 2}; TRY(cudaMemcpy3D(&box));
    box.srcPtr = {host, 16, 16, 1}; TRY(cudaMemcpy3D(&box));
    TRY(cudaMemcpyToSymbol(host, host, 4)); TRY(cudaMemcpyToSymbol(counter, host, 20)); TRY(cudaMemcpyToSymbol(counter, host, 8, 12));
    TRY(cudaMemcpyToSymbol(counter, host, 4, 0, cudaMemcpyDeviceToHost)); TRY(cudaMemcpyFromSymbol(host, counter, 4, 0, cudaMemcpyHostToDevice));
    TRY(cudaGetSymbolAddress(&p, n)); TRY(cudaGetSymbolSize(&size, n));
    TRY(cudaHostGetDevicePointer(&p, host, 0)); TRY(cudaHostGetDevicePointer(&p, pinned, 1)); TRY(cudaHostGetFlags((unsigned*)&n, host));
    TRY(cudaHostUnregister(host)); TRY(cudaHostUnregister(pinned)); TRY(cudaHostRegister(pinned, 4, 0)); TRY(cudaHostRegister(host, 0, 0));
    TRY(cudaHostRegister(host, 256, 0)); TRY(cudaHostRegister(host, 256, 0)); TRY(cudaHostUnregister(host));
    TRY(cudaMemPrefetchAsync(x, 4, {cudaMemLocationTypeDevice, 0}, 0)); TRY(cudaMemPrefetchAsync(managed, 4, {cudaMemLocationTypeDevice, 0}, 0));
    TRY(cudaMemAdvise(x, 4, cudaMemAdviseSetReadMostly, {cudaMemLocationTypeDevice, 0})); TRY(cudaFreeAsync(host, 0));
    for (int* at : {x + 1, pinned + 1, managed + 1, host + 1}) {
        TRY(cudaPointerGetAttributes(&about, at));
        printf("type %d, device %d, %d, %d\n", about.type, about.device, about.devicePointer == at, about.hostPointer == at);
    }
    for (int width : {1, 512, 513}) cudaMallocPitch(&p, &size, width, 3), printf("pitch %zu\n", size);
}

void launches() {
    void* arguments[] = {&x};
    cudaFuncAttributes about;
    LAUNCH(store<<<0, 1>>>(x)); LAUNCH(store<<<1, 0>>>(x)); LAUNCH(store<<<1, 1025>>>(x)); LAUNCH(store<<<1, dim3(1, 1, 65)>>>(x));
    LAUNCH(store<<<1, dim3(64, 32)>>>(x)); LAUNCH(store<<<dim3(1, 65536), 1>>>(x)); LAUNCH(store<<<1, 1, 49153>>>(x));
    LAUNCH(store<<<1, 1, 49152>>>(x)); LAUNCH(tiled<<<1, 1, 16385>>>(x)); LAUNCH(bounded<<<1, 256>>>(x));
    LAUNCH(paired<<<3, 1>>>(x)); LAUNCH(greedy<<<1, 1024>>>((float*)x));
    TRY(cudaLaunchKernel((void*)nothing, 1, 1, arguments)); TRY(cudaLaunchKernel((void*)nullptr, 1, 1, arguments));
    TRY(cudaLaunchKernel((void*)store, 1, 1, nullptr)); TRY(cudaLaunchCooperativeKernel((void*)store, 265, 1024, arguments));
    TRY(cudaLaunchCooperativeKernel((void*)store, 264, 1024, arguments));
    TRY(cudaFuncGetAttributes(&about, (void*)nothing)); TRY(cudaFuncSetAttribute(store, cudaFuncAttributeMaxDynamicSharedMemorySize, 232449));
    TRY(cudaFuncSetAttribute(tiled, cudaFuncAttributeMaxDynamicSharedMemorySize, 232448));
    TRY(cudaFuncSetAttribute(store, cudaFuncAttributePreferredSharedMemoryCarveout, 101)); TRY(cudaFuncSetAttribute(store, (cudaFuncAttribute)0, 1));
    TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&n, store, 0, 0)); TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&n, store, 2048, 0)); SAY(n);
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cudaLaunchConfig_t config{16, 32, 0, 0, &cluster, 1};
    cluster.val.clusterDim = {3, 1, 1}; TRY(cudaLaunchKernelEx(&config, store, x));
    cluster.val.clusterDim = {16, 1, 1}; TRY(cudaLaunchKernelEx(&config, store, x));
    cluster.val.clusterDim = {4, 1, 1}; TRY(cudaLaunchKernelEx(&config, paired, x));
    cudaFuncSetAttribute(store, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    cluster.val.clusterDim = {16, 1, 1}; TRY(cudaLaunchKernelEx(&config, store, x));
    cluster.id = (cudaLaunchAttributeID)999; TRY(cudaLaunchKernelEx(&config, store, x));
}

void streams() {
    cudaStream_t stream, other;
    cudaEvent_t unrecorded, untimed, timed, inside;
    cudaGraph_t graph; cudaGraphExec_t runnable; cudaGraphNode_t a, b;
    cudaStreamCaptureStatus status;
    TRY(cudaStreamCreateWithFlags(&stream, 8)); TRY(cudaStreamDestroy(0)); TRY(cudaEventCreateWithFlags(&timed, 0x80));
    TRY(cudaEventRecord(nullptr)); TRY(cudaEventDestroy(nullptr)); TRY(cudaStreamWaitEvent(0, nullptr)); TRY(cudaLaunchHostFunc(0, nullptr, nullptr));
    cudaStreamCreate(&stream); cudaStreamCreate(&other); cudaEventCreate(&unrecorded); cudaEventCreate(&timed); cudaEventCreate(&inside);
    cudaEventCreateWithFlags(&untimed, cudaEventDisableTiming); cudaEventRecord(untimed); cudaEventRecord(timed); cudaDeviceSynchronize();
    TRY(cudaEventElapsedTime(&ms, timed, unrecorded)); TRY(cudaEventElapsedTime(&ms, timed, untimed));
    TRY(cudaEventQuery(unrecorded)); TRY(cudaEventSynchronize(unrecorded)); TRY(cudaStreamWaitEvent(stream, unrecorded));
    TRY(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal)); TRY(cudaStreamEndCapture(stream, &graph));
#define CAPTURING(...) cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal); TRY(__VA_ARGS__); \
    cudaStreamIsCapturing(stream, &status); printf("  status %d, end %d\n", status, cudaStreamEndCapture(stream, &graph)); cudaGetLastError()
    CAPTURING(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)); CAPTURING(cudaStreamSynchronize(stream));
    CAPTURING(cudaStreamQuery(stream)); CAPTURING(cudaDeviceSynchronize()); CAPTURING(cudaMalloc(&p, 4));
    CAPTURING(cudaMemcpy(x, host, 4, cudaMemcpyDefault)); CAPTURING(cudaMemsetAsync(x, 0, 4, 0)); CAPTURING(cudaStreamWaitEvent(stream, timed));
    CAPTURING((cudaEventRecord(inside, stream), cudaEventSynchronize(inside)));
    CAPTURING((cudaEventRecord(inside, stream), cudaStreamWaitEvent(other, inside), cudaMemsetAsync(x, 0, 4, other)));
    CAPTURING((cudaEventRecord(inside, stream), cudaStreamWaitEvent(other, inside), cudaStreamEndCapture(other, &graph)));
    CAPTURING((cudaStreamQuery(stream), cudaMemsetAsync(x, 0, 4, stream)));
    cudaGraphCreate(&graph, 0); cudaGraphAddEmptyNode(&a, graph, nullptr, 0); cudaGraphAddEmptyNode(&b, graph, &a, 1);
    TRY(cudaGraphAddDependencies(graph, &a, &b, nullptr, 1)); TRY(cudaGraphAddDependencies(graph, &b, &a, nullptr, 1));
    TRY(cudaGraphInstantiate(&runnable, graph)); TRY(cudaGraphLaunch(nullptr, 0)); TRY(cudaGraphCreate(&graph, 1));
}

void driver_calls() {
    CUmodule module; CUfunction kernel; CUdeviceptr at; CUdevice card; CUcontext context; CUtensorMap map;
    void* arguments[] = {&n};
    DRIVER(cuInit, 1); DRIVER(cuDeviceGet, &card, 1); DRIVER(cuDeviceGetAttribute, &n, (CUdevice_attribute)9999, 0);
    DRIVER(cuMemAlloc, &at, 0); DRIVER(cuMemAlloc, &at, 1ull << 50); DRIVER(cuMemFree, (CUdeviceptr)host); DRIVER(cuMemFree, 0);
    DRIVER(cuMemcpyHtoD, (CUdeviceptr)x, host, 260); DRIVER(cuMemsetD32, (CUdeviceptr)x + 2, 0, 1);
    DRIVER(cuMemGetAddressRange, &at, &size, (CUdeviceptr)host); DRIVER(cuPointerGetAttribute, &n, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)host);
    DRIVER(cuModuleLoadData, &module, "no module"); DRIVER(cuModuleLoadData, &module, ".version 8.0\n.target sm_80\nnonsense");
    DRIVER(cuModuleLoadData, &module, ".version 8.7\n.target sm_100\n.address_size 64\n"); DRIVER(cuModuleLoadData, &module, nullptr);
    DRIVER(cuModuleLoad, &module, "no such file"); DRIVER(cuModuleLoadData, &module, PTX);
    DRIVER(cuModuleGetFunction, &kernel, module, "v"); DRIVER(cuModuleGetGlobal, &at, &size, module, "k"); DRIVER(cuModuleGetFunction, &kernel, nullptr, "k");
    DRIVER(cuModuleGetFunction, &kernel, module, "k"); DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1025, 1, 1, 0, 0, arguments, 0);
    DRIVER(cuLaunchKernel, kernel, 0, 1, 1, 1, 1, 1, 0, 0, arguments, 0); DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 50000, 0, arguments, 0);
    DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0); DRIVER(cuLaunchKernel, nullptr, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0);
    DRIVER(cuFuncGetParamInfo, kernel, 1, &size, &size);
    CUdriverProcAddressQueryResult found;
    DRIVER(cuGetProcAddress, "cuNothing", &p, 12000, 0, &found); SAY(found); SAY(p == nullptr);
    DRIVER(cuGetProcAddress, "cuTensorMapEncodeTiled", &p, 11000, 0, &found); SAY(found);
    TRY(cudaGetDriverEntryPointByVersion("cuNothing", &p, 12000, 0));
    const char* name; DRIVER(cuGetErrorName, (CUresult)12345, &name);
    cuuint64_t shape[] = {16, 4}, pitch[] = {64}; cuuint32_t box[] = {16, 2}, steps[] = {1, 1};
#define ENCODE(rank, at, swizzle) DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, rank, at, shape, pitch, box, steps, {}, swizzle, {}, {})
    ENCODE(2, x, {}); ENCODE(0, x, {}); ENCODE(2, x + 1, {}); ENCODE(2, x, CU_TENSOR_MAP_SWIZZLE_32B); ENCODE(2, nullptr, {});
    DRIVER(cuCtxPopCurrent, &context); DRIVER(cuMemAlloc, &at, 4); DRIVER(cuCtxSynchronize); DRIVER(cuCtxPopCurrent, &context);
}

void fault(std::string kind) {
    cudaStream_t stream; cudaEvent_t event;
    cudaEventCreate(&event);
    if (kind == "address") store<<<1, 1>>>((int*)16);
    if (kind == "misaligned") store<<<1, 1>>>((int*)((char*)x + 1));
    if (kind == "trap") stop<<<1, 1>>>();
    if (kind == "assert") claim<<<1, 1>>>(0);
    if (kind == "shared") shared_store<<<1, 1>>>(50000);
    SAY(cudaDeviceSynchronize()); SAY(cudaGetLastError()); SAY(cudaGetLastError()); SAY(cudaPeekAtLastError()); SAY(cudaMalloc(&p, 4));
    SAY(cudaMemcpy(host, x, 4, cudaMemcpyDefault)); SAY(cudaFree(x)); SAY(cudaStreamCreate(&stream)); SAY(cudaEventRecord(event));
    LAUNCH(store<<<1, 1>>>(x)); SAY(cudaGetDeviceCount(&n)); SAY(cudaGetDevice(&n)); SAY(cudaSetDevice(0));
    SAY(cudaDeviceGetAttribute(&n, cudaDevAttrWarpSize, 0)); DRIVER(cuCtxSynchronize); SAY(cudaDeviceReset());
}

int main(int count, char** words) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    DRIVER(cuDeviceGetCount, &n);
    cudaMalloc(&x, 256); cudaMallocHost(&pinned, 256); cudaMallocManaged(&managed, 256);
    if (count > 1) return fault(words[1]), 0;
    devices(); memory(); launches(); streams(); driver_calls();
}
