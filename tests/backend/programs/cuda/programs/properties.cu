// What a program is told of the card and of its kernels.
#include <cuda_runtime.h>
#include <cstdio>

__constant__ float taps[10];
__global__ void plain(float* x) { x[threadIdx.x] = taps[threadIdx.x]; }
__global__ void __launch_bounds__(256) tiled(float* x) { __shared__ float tile[5000]; tile[threadIdx.x] = *x; __syncthreads(); *x = tile[(int)x[1]]; }
__global__ void stacked(float* x) { float kept[50]; for (int i = 0; i < 50; ++i) kept[i] = x[i]; *x = kept[(int)x[60]]; }
__global__ void greedy(volatile float* x) {
    float kept[96];
#pragma unroll
    for (int i = 0; i < 96; ++i) kept[i] = x[i];
#pragma unroll
    for (int i = 0; i < 96; ++i) x[i] = kept[95 - i];
}

int main() {
    int n;
    for (int attribute = 1; attribute < cudaDevAttrMax; ++attribute)
        if (!cudaDeviceGetAttribute(&n, (cudaDeviceAttr)attribute, 0)) printf("attribute %d: %d\n", attribute, n);
    cudaDeviceProp card;
    cudaGetDeviceProperties(&card, 0);
    printf("name: %s\n", card.name);
    for (size_t at = offsetof(cudaDeviceProp, totalGlobalMem); at < offsetof(cudaDeviceProp, reserved); at += 4)
        printf("property at %zu: %d\n", at, *(int*)((char*)&card + at));
    size_t size;
    for (int limit = 0; limit < 7; ++limit)
        if (!cudaDeviceGetLimit(&size, (cudaLimit)limit)) printf("limit %d: %zu\n", limit, size);
    int least, greatest;
    cudaDeviceGetStreamPriorityRange(&least, &greatest);
    printf("priorities: %d to %d\n", least, greatest);
    for (void* kernel : {(void*)plain, (void*)tiled, (void*)stacked, (void*)greedy}) {
        cudaFuncAttributes a;
        cudaFuncGetAttributes(&a, kernel);
        printf("kernel: %zu %zu %zu %d %d %d %d %d %d\n", a.sharedSizeBytes, a.constSizeBytes, a.localSizeBytes, a.maxThreadsPerBlock,
               a.numRegs, a.ptxVersion, a.binaryVersion, a.maxDynamicSharedSizeBytes, a.preferredShmemCarveout);
        for (int threads : {32, 96, 256, 1024}) for (int bytes : {0, 6500, 28000, 60000})
            cudaOccupancyMaxActiveBlocksPerMultiprocessor(&n, kernel, threads, bytes), printf("%d ", n);
        cudaOccupancyMaxPotentialBlockSize(&least, &greatest, kernel);
        printf("best: %d of %d\n", least, greatest);
        cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
        cudaLaunchConfig_t config{64, 256, 0, 0, &cluster, 1};
        cluster.val.clusterDim = {2, 1, 1};
        cudaOccupancyMaxPotentialClusterSize(&n, kernel, &config);
        printf("largest cluster: %d\n", n);
        cudaOccupancyMaxActiveClusters(&n, kernel, &config);
        printf("pairs: %d\n", n);
    }
}
