// The kernels of contention.py. `state` starts as zeros, and each counts its turns in `total`.
#define KERNEL extern "C" __global__ void
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

__device__ void lock(int *mutex) {
    while (atomicCAS(mutex, 0, 1) != 0) {}
    __threadfence();
}

__device__ void unlock(int *mutex) {
    __threadfence();
    atomicExch(mutex, 0);
}

__device__ void add_by_cas(float *total) {
    int *bits = (int *)total, old = *bits, assumed;
    do {
        assumed = old;
        old = atomicCAS(bits, assumed, __float_as_int(__int_as_float(assumed) + 1));
    } while (old != assumed);
}

KERNEL float_by_cas(int *state, float *total) { add_by_cas(total); }

KERNEL histogram_by_cas(int *state, float *total) { add_by_cas(total + (THREAD * 2654435761u >> 26)); }

KERNEL double_by_cas(int *state, double *total) {
    unsigned long long *bits = (unsigned long long *)total, old = *bits, assumed;
    do {
        assumed = old;
        old = atomicCAS(bits, assumed, __double_as_longlong(__longlong_as_double(assumed) + 1));
    } while (old != assumed);
}

KERNEL section_after_loop(int *state, volatile float *total) {
    lock(state);
    *total += 1;
    unlock(state);
}

KERNEL section_in_loop(int *state, volatile float *total) {
    for (volatile bool done = false; !done;) {
        if (atomicCAS(state, 0, 1) == 0) {
            *total += 1;
            unlock(state);
            done = true;
        }
    }
}

KERNEL several_locks(int *state, volatile float *total) {
    lock(state + THREAD % 16);
    total[THREAD % 16] += 1;
    unlock(state + THREAD % 16);
}

KERNEL ticket_lock(int *state, volatile float *total) {
    int ticket = atomicAdd(state, 1);
    while (((volatile int *)state)[1] != ticket) {}
    *total += 1;
    __threadfence();
    atomicAdd(state + 1, 1);
}

KERNEL lock_per_cta(int *state, volatile float *total) {
    if (threadIdx.x == 0) lock(state);
    __syncthreads();
    total[threadIdx.x] += 1;
    __syncthreads();
    if (threadIdx.x == 0) unlock(state);
}

__device__ void take_turn(volatile int *state, volatile float *total, int turn) {
    if (threadIdx.x == 0) while (*state != turn) {}
    __syncthreads();
    total[threadIdx.x] += 1;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) *state = turn + 1;
}

KERNEL rising_chain(int *state, float *total) { take_turn(state, total, blockIdx.x); }

KERNEL falling_chain(int *state, float *total) { take_turn(state, total, gridDim.x - 1 - blockIdx.x); }

KERNEL scattered_chain(int *state, float *total) { take_turn(state, total, blockIdx.x * 2654435761u % gridDim.x); }
