// Right uses of the runtime. Each line of output is a digest of all the bits of a result.
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define OK(call) do { if (cudaError_t e = (call)) printf("line %d: %s\n", __LINE__, cudaGetErrorName(e)), exit(3); } while (0)
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
const int N = 256, BYTES = 4 * N;

__managed__ float bias = 0.3f;
__constant__ float gains[2];
__global__ void step(float* x, float a) { x[ID] = __sinf(x[ID]) * a + x[ID] * gains[ID & 1] + bias; }
__global__ void twice(const float* x, float* y) { y[ID] = 2 * x[ID]; }
__global__ void count(int* n) { atomicAdd(n, 1); }
__global__ void keep(float** at) { at[ID] = (float*)malloc(8 + 4 * ID); at[ID][ID] = ID / 3.0f; }
__global__ void drop(float** at, float* y) { y[ID] = at[ID][ID]; free(at[ID]); }
__global__ void greedy(int* got) { *got = malloc(1 << 30) != nullptr; }

float host[N];
void show(const char* name, const void* at, size_t bytes = BYTES) {
    std::vector<unsigned char> data(bytes);
    OK(cudaMemcpy(data.data(), at, bytes, cudaMemcpyDefault));
    uint64_t digest = 0;
    for (unsigned char byte : data) digest = digest * 1000003 + byte;
    printf("%s: %016llx\n", name, (unsigned long long)digest);
}
float* fresh() { float* x; OK(cudaMalloc(&x, BYTES)); OK(cudaMemcpy(x, host, BYTES, cudaMemcpyDefault)); return x; }
void say(void* text) { puts((const char*)text); }

void boxes() {
    cudaPitchedPtr box;
    OK(cudaMalloc3D(&box, {40, 5, 4})); OK(cudaMemset3D(box, 7, {40, 5, 4}));
    cudaMemcpy3DParms copy = {};
    copy.srcPtr = {host, 32, 32, 6}; copy.srcPos = {4, 1, 1}; copy.dstPtr = box; copy.dstPos = {8, 2, 1};
    copy.extent = {20, 3, 2}; copy.kind = cudaMemcpyHostToDevice;
    OK(cudaMemcpy3D(&copy));
    char rows[20 * 40];
    OK(cudaMemcpy2D(rows, 40, box.ptr, box.pitch, 40, 20, cudaMemcpyDeviceToHost));
    show("box", rows, sizeof rows);
}

void host_memory() {
    static float own[N];
    float *mapped, *pooled, *x = fresh();
    OK(cudaHostRegister(own, BYTES, cudaHostRegisterMapped)); OK(cudaHostGetDevicePointer(&mapped, own, 0));
    twice<<<2, 128>>>(x, mapped); step<<<2, 128>>>(own, 1.5f);
    OK(cudaMallocAsync(&pooled, BYTES, 0));
    twice<<<2, 128>>>(mapped, pooled);
    show("registered", own); show("pooled", pooled);
    OK(cudaFreeAsync(pooled, 0)); OK(cudaHostUnregister(own));
}

void graphs() {
    float *x = fresh(), *y = fresh(), a = 0.7f;
    void* arguments[] = {&x, &a};
    cudaGraph_t graph, captured; cudaGraphExec_t runnable; cudaGraphNode_t kernel, fill, copy, call;
    cudaKernelNodeParams launch = {(void*)step, 2, 128, 0, arguments};
    cudaMemsetParams filling = {y, 0, 0x3f812345, 4, 10, 1};
    cudaHostNodeParams calling = {say, (void*)"in the graph"};
    OK(cudaGraphCreate(&graph, 0)); OK(cudaGraphAddMemsetNode(&fill, graph, nullptr, 0, &filling));
    OK(cudaGraphAddKernelNode(&kernel, graph, nullptr, 0, &launch));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, y, x, BYTES, cudaMemcpyDefault));
    OK(cudaGraphAddHostNode(&call, graph, &copy, 1, &calling));
#if CUDART_VERSION >= 13000
    OK(cudaGraphAddDependencies(graph, &copy, &fill, nullptr, 1));
#else
    OK(cudaGraphAddDependencies(graph, &copy, &fill, 1));
#endif
    OK(cudaGraphInstantiate(&runnable, graph, 0)); OK(cudaGraphLaunch(runnable, 0));
    a = -2.1f;
    OK(cudaGraphExecKernelNodeSetParams(runnable, kernel, &launch)); OK(cudaGraphLaunch(runnable, 0)); OK(cudaDeviceSynchronize());
    show("built", y);

    cudaStream_t one, two; cudaEvent_t fork, join; cudaGraphExecUpdateResultInfo result; size_t nodes;
    OK(cudaStreamCreate(&one)); OK(cudaStreamCreate(&two)); OK(cudaEventCreate(&fork)); OK(cudaEventCreate(&join));
    for (int round = 0; round < 2; ++round) {
        OK(cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal));
        OK(cudaEventRecord(fork, one)); OK(cudaStreamWaitEvent(two, fork));
        step<<<2, 128, 0, one>>>(x, round); step<<<2, 128, 0, two>>>(y, round + 5);
        OK(cudaEventRecord(join, two)); OK(cudaStreamWaitEvent(one, join));
        twice<<<1, 128, 0, one>>>(x, y);
        OK(cudaStreamEndCapture(one, &captured)); OK(cudaGraphGetNodes(captured, nullptr, &nodes));
        OK(round ? cudaGraphExecUpdate(runnable, captured, &result) : cudaGraphInstantiate(&runnable, captured, 0));
        OK(cudaGraphLaunch(runnable, one));
    }
    printf("%zu nodes\n", nodes); show("captured", y);
    printf("another shape: %d\n", cudaGraphExecUpdate(runnable, graph, &result)); cudaGetLastError();
}

void threads() {
    float* x[3] = {fresh(), fresh(), fresh()};
    std::vector<std::thread> all;
    for (int i = 0; i < 3; ++i) all.emplace_back([=] {
        step<<<2, 128, 0, cudaStreamPerThread>>>(x[i], i); OK(cudaStreamSynchronize(cudaStreamPerThread)); cudaSetDevice(9);
    });
    for (int i = 0; i < 3; ++i) all[i].join(), show("thread", x[i]);
    printf("this thread's error: %d\n", cudaGetLastError());
}

void heap() {
    float **at, *y = fresh();
    OK(cudaMalloc(&at, 8 * 64));
    keep<<<2, 32>>>(at); drop<<<2, 32>>>(at, y); greedy<<<1, 1>>>((int*)y + 64);
    show("heap", y);
}

// A launch that is repeated must see each change to what it reads, and put back what was overwritten.
void repeats() {
    float *x = fresh(), *y = fresh(), *managed;
    int* n = (int*)fresh();
    OK(cudaMallocManaged(&managed, BYTES)); OK(cudaMemcpy(managed, x, BYTES, cudaMemcpyDefault)); OK(cudaMemset(n, 0, 4));
    for (int i = 0; i < 12; ++i) {
        if (i == 5) OK(cudaMemset(x + 3, 0x41, 4));
        if (i == 8) OK(cudaMemset(y, 0, BYTES));
        twice<<<1, 128>>>(x, y); twice<<<1, 128>>>(managed, y + 128); count<<<1, 3>>>(n);
        OK(cudaDeviceSynchronize());
        if (i == 9) managed[1] = 17;
        if (i % 3 == 2) show("repeated", y);
    }
    show("counted", n, 4);
}

int main() {
    for (int i = 0; i < N; ++i) host[i] = (i * 37 % 101) / 7.0f - 5;
    OK(cudaMemcpyToSymbol(gains, host + 9, 8));
    bias += 1;
    boxes(); host_memory(); graphs(); threads(); heap(); repeats();
    printf("%s\n", cudaGetErrorString(cudaErrorIllegalAddress));
}
