// Launches a small kernel as often as its argument says, and prints the median time of one in milliseconds.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

__global__ void add(const float* x, const float* y, float* out, int n, float scale) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + scale * y[i];
}

int main(int count, char** words) {
    float *x, *y, *out;
    for (float** at : {&x, &y, &out}) cudaMalloc(at, 4000), cudaMemset(*at, 0, 4000);
    std::vector<double> times;
    for (int i = 0; i < atoi(words[1]); ++i) {
        auto start = std::chrono::steady_clock::now();
        add<<<4, 256>>>(x, y, out, 1000, count > 2 ? 1 : i);  // with a second argument, each is a repeat
        times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    printf("%f\n", times[times.size() / 2]);
    return cudaDeviceSynchronize();
}
