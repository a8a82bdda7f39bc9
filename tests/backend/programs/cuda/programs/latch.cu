// A kernel that waits for the host. With an argument the flag never comes, which would hang a card.
#include <cstdio>

__global__ void gate(volatile int* flag, int* x) { while (!*flag) {} *x += *flag; }
__global__ void scale(int* x) { *x *= 10; }

int main(int count, char**) {
    int *flag, *x, value = 3;
    cudaMallocHost(&flag, 4); cudaMalloc(&x, 4);
    *flag = 0;
    cudaMemset(x, 0, 4);
    gate<<<1, 1>>>(flag, x); scale<<<1, 1>>>(x);
    printf("%s\n", cudaGetErrorName(cudaStreamQuery(0)));
    *(volatile int*)flag = count > 1 ? 0 : 2;
    printf("%s\n", cudaGetErrorName(cudaMemcpy(&value, x, 4, cudaMemcpyDefault)));
    printf("%d\n", value);
}
