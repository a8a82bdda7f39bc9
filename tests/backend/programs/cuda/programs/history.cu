// Faults that span launches. The first argument is "faulty" or "mended", and the others name cases.
#include <cuda_runtime.h>
#include <cstdio>
#include <string>

#define ID threadIdx.x
struct Padded { char tag; double value; };
__global__ void fill(int* x) { x[ID] = ID + 1; }
__global__ void copy(const int* x, int* y) { y[ID] = x[ID]; }
__global__ void add(const int* x, int* y) { y[ID] += x[ID]; }
__global__ void gather(const int* at, const int* x, int* y) { y[ID] = x[at[ID] & 31]; }
__global__ void choose(const int* x, int* y) { if (x[ID] > 0) y[ID] = 1; }
__global__ void masked(const int* x, int* y, int n) { y[ID] = ((volatile const int*)x)[ID] * (ID < n); }
__global__ void tag(Padded* all) { all[ID].tag = 1, all[ID].value = ID; }
__global__ void tally(int* n) { atomicAdd(n, 1); }
__global__ void differ(const int* x, const int* y, int* z) { z[ID] = x[ID] - y[ID]; }
__global__ void counted(const int* x, int* y, int* n) { y[ID] = x[ID] + 1, atomicAdd(n, 1); }
__constant__ int table[32];
__global__ void look_up(int* y) { y[ID] = table[ID]; }
__global__ void early(int* x) { cudaTriggerProgrammaticLaunchCompletion(); x[ID] = ID + 7; }
__global__ void late(volatile int* x, int* y, bool waits) { if (waits) cudaGridDependencySynchronize(); y[ID] = x[ID]; }

int* allocated() { int* at; cudaMalloc(&at, 512); return at; }

void run(std::string name, bool mended) {
    int *x = allocated(), *y = allocated(), *z = allocated(), *pinned, host[128];
    cudaStream_t one, two; cudaEvent_t done;
    cudaStreamCreateWithFlags(&one, cudaStreamNonBlocking); cudaStreamCreateWithFlags(&two, cudaStreamNonBlocking);
    cudaEventCreate(&done); cudaMallocHost(&pinned, 128);
    fill<<<1, 32>>>(x); fill<<<1, mended ? 32 : 31>>>(y); cudaDeviceSynchronize();
    auto fetch = [&](const void* at, int bytes = 128) { cudaMemcpy(host, at, bytes, cudaMemcpyDeviceToHost); };
    auto order = [&] { if (mended) cudaEventRecord(done, one), cudaStreamWaitEvent(two, done); };

    if (name == "tail") fetch(y);
    if (name == "chain") add<<<1, 32>>>(x, y), cudaMemcpy(z, y, 128, cudaMemcpyDefault), copy<<<1, 32>>>(z, x), fetch(x);
    if (name == "index") gather<<<1, 32>>>(y, x, z);
    if (name == "branch") choose<<<1, 32>>>(y, z);
    if (name == "mask") masked<<<1, 32>>>(z, y, !mended), fetch(y);
    if (name == "padding") tag<<<1, 32 - !mended>>>((Padded*)z), fetch(z, 512);
    if (name == "pinned") copy<<<1, 32>>>(y, pinned);
    if (name == "repeat") for (int i = 0; i < 5; ++i) fill<<<1, 31 + mended>>>(z), copy<<<1, 32>>>(z, y), i == 4 ? fetch(y) : void();
    if (name == "cancel") differ<<<1, 32>>>(mended ? x : z, mended ? x : allocated(), y), fetch(y);

    if (name == "constant") look_up<<<1, 32, 0, one>>>(y), order(), cudaMemcpyToSymbolAsync(table, x, 128, 0, cudaMemcpyDefault, two);
    if (name == "counter") counted<<<1, 8, 0, one>>>(x, z, x + 31), order(), counted<<<1, 8, 0, two>>>(z, y, x + 31);
    if (name == "overlap") cudaMemcpy(x + (mended ? 8 : 1), x, 32, cudaMemcpyDefault);
    if (name == "kernels") fill<<<1, 32, 0, one>>>(z), order(), copy<<<1, 32, 0, two>>>(z, y);
    if (name == "overwrite") copy<<<1, 32, 0, one>>>(x, y), order(), cudaMemsetAsync(x, 0, 128, two);
    if (name == "download") fill<<<1, 32, 0, one>>>(z), order(), cudaMemcpyAsync(pinned, z, 128, cudaMemcpyDefault, two);
    if (name == "halves") fill<<<1, 32, 0, one>>>(z), fill<<<1, 32, 0, two>>>(z + 31 + mended);
    if (name == "memset") cudaMemset(x, 0, 128), copy<<<1, 32, 0, mended ? 0 : one>>>(x, z);
    if (name == "atomics") tally<<<1, 1, 0, one>>>(x), (mended ? tally : fill)<<<1, 1, 0, two>>>(x);
    if (name == "free") copy<<<1, 32, 0, one>>>(x, y), order(), cudaFreeAsync(x, two);
    if (name == "graph") {
        cudaGraph_t graph; cudaGraphExec_t runnable; cudaGraphNode_t first, second;
        void *of_fill[] = {&z}, *of_copy[] = {&z, &y};
        cudaKernelNodeParams a = {(void*)fill, 1, 32, 0, of_fill}, b = {(void*)copy, 1, 32, 0, of_copy};
        cudaGraphCreate(&graph, 0); cudaGraphAddKernelNode(&first, graph, nullptr, 0, &a);
        cudaGraphAddKernelNode(&second, graph, &first, mended, &b);
        cudaGraphInstantiate(&runnable, graph); cudaGraphLaunch(runnable, one); cudaGraphLaunch(runnable, two);
    }
    if (name == "dependent") {
        cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
        attribute.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config{1, 32, 0, 0, &attribute, 1};
        early<<<1, 32>>>(x); cudaLaunchKernelEx(&config, late, x, y, mended);
    }
    if (name == "overrun") cudaMemset(x, 0, 513 - mended);
    if (name == "stale") mended || cudaFree(x), fetch(x);
    if (name == "freed") mended || cudaFree(x), copy<<<1, 32>>>(x, y);
    cudaDeviceSynchronize();
}

int main(int count, char** words) {
    for (int i = 2; i < count; ++i) run(words[i], words[1][0] == 'm');
}
