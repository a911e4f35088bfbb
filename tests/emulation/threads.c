/* Runs the threads of a block as coroutines, which take turns wherever one has to wait. */
#undef _FORTIFY_SOURCE /* It forbids a jump to another stack. */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

enum { WARP = 32, MOST_THREADS = 1024, WHOLE_BLOCK = MOST_THREADS / WARP, STACK_BYTES = 1 << 17 };

static void (*kernel)(void *);
static void *arguments;
static int thread, threads, block, blocks, running, created;
static long progress;
static jmp_buf scheduler, places[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES], has_ended[MOST_THREADS];
static int arrived[WHOLE_BLOCK + 1], rounds[WHOLE_BLOCK + 1], offered[MOST_THREADS];

static void fail(const char *problem) {
    fprintf(stderr, "Thread %d of block %d: %s\n", thread, block, problem);
    abort();
}

/* Unlike swapcontext, this makes no system call. */
static void switch_over(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

static void meet(int group, int members) {
    int round = rounds[group];
    progress++;
    if (++arrived[group] == members) {
        arrived[group] = 0;
        rounds[group]++;
    }
    while (rounds[group] == round) switch_over(places[thread], scheduler);
}

int emulated_tid(void) { return thread; }
int emulated_ctaid(void) { return block; }
int emulated_nctaid(void) { return blocks; }
float emulated_ex2(float x) { return exp2f(x); }
float emulated_rcp(float x) { return 1 / x; }
void emulated_barrier(int number) { meet(WHOLE_BLOCK, threads); }
void emulated_barrier_anywhere(int number) { meet(WHOLE_BLOCK, threads); }
void emulated_bar(int members) { meet(thread / WARP, WARP); }

int emulated_barrier_popc(int number, int holds) {
    static int count;
    count += holds & 1;
    meet(WHOLE_BLOCK, threads);
    int result = count;
    meet(WHOLE_BLOCK, threads);
    count = 0;
    meet(WHOLE_BLOCK, threads);
    return result;
}

/* dp4a.u32.s32 */
unsigned emulated_idp4a(unsigned codes, unsigned weights, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (uint8_t)(codes >> shift) * (int8_t)(weights >> shift);
    return sum;
}

static unsigned nearest_e4m3(float x) {
    if (isnan(x)) return 0x7F;
    float size = fminf(fabsf(x), 448);
    int exponent = ilogbf(fmaxf(size, 0x1p-6f));
    return !!signbit(x) << 7 | ((exponent + 6) * 8 + (int)rintf(ldexpf(size, 3 - exponent)));
}

/* cvt.rn.satfinite.e4m3x2.f32 */
uint16_t emulated_ff(float high, float low) { return nearest_e4m3(high) << 8 | nearest_e4m3(low); }

int emulated_shfl(int members, int value, int distance, int last) {
    offered[thread] = value;
    meet(thread / WARP, WARP);
    value = offered[thread ^ distance];
    meet(thread / WARP, WARP);
    return value;
}

/* redux.sync.add */
unsigned emulated_redux(int value, int members) {
    unsigned sum = 0;
    offered[thread] = value;
    meet(thread / WARP, WARP);
    for (int lane = 0; lane < WARP; lane++) sum += offered[thread / WARP * WARP + lane];
    meet(thread / WARP, WARP);
    return sum;
}

/* match.any.sync */
unsigned emulated_match(int members, int value) {
    unsigned bits = 0;
    offered[thread] = value;
    meet(thread / WARP, WARP);
    for (int lane = 0; lane < WARP; lane++) bits |= (unsigned)(offered[thread / WARP * WARP + lane] == value) << lane;
    meet(thread / WARP, WARP);
    return bits;
}

int emulated_vote(int members, int holds) {
    unsigned bits = 0;
    offered[thread] = holds & 1;
    meet(thread / WARP, WARP);
    for (int lane = 0; lane < WARP; lane++) bits |= (unsigned)offered[thread / WARP * WARP + lane] << lane;
    meet(thread / WARP, WARP);
    return bits;
}

/* mma.m16n8k8. A thread has a pair of the upper and of the lower rows, a pair of a column, and four sums. */
void multiply_tiles(const float *operands, float *sums) {
    static float shown[MOST_THREADS][6];
    int warp = thread / WARP * WARP, group = thread % WARP / 4, member = thread % 4;
    for (int i = 0; i < 6; i++) shown[thread][i] = operands[i];
    meet(thread / WARP, WARP);
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++)
            sums[i] += shown[warp + 4 * group + k / 2][i / 2 * 2 + k % 2] *
                       shown[warp + 4 * (2 * member + i % 2) + k / 2][4 + k % 2];
    meet(thread / WARP, WARP);
}

/* mma.m8n8k16. A thread has four bytes of a row and of a column. This is one of its two sums. */
unsigned multiply_bytes(unsigned row, unsigned column, int which) {
    static unsigned rows[MOST_THREADS], columns[MOST_THREADS];
    int warp = thread / WARP * WARP, group = thread % WARP / 4, member = thread % 4;
    unsigned sum = 0;
    rows[thread] = row, columns[thread] = column;
    meet(thread / WARP, WARP);
    for (int k = 0; k < 4; k++)
        sum = emulated_idp4a(rows[warp + 4 * group + k], columns[warp + 4 * (2 * member + which) + k], sum);
    meet(thread / WARP, WARP);
    return sum;
}

/* mma.m8n8k4. A thread has one double of a row and of a column. This is one of its two sums. */
double multiply_doubles(double row, double column, double sum, int which) {
    static double rows[MOST_THREADS], columns[MOST_THREADS];
    int warp = thread / WARP * WARP, group = thread % WARP / 4, member = thread % 4;
    rows[thread] = row, columns[thread] = column;
    meet(thread / WARP, WARP);
    for (int k = 0; k < 4; k++)
        sum = fma(rows[warp + 4 * group + k], columns[warp + 4 * (2 * member + which) + k], sum);
    meet(thread / WARP, WARP);
    return sum;
}

void require_alignment(uintptr_t address, long bytes) {
    if (address % bytes) fail("a misaligned vector");
}

/* ldmatrix.x4. Each thread names a line of 16 bytes, and gets a word of one in each eight. */
void load_matrices(const unsigned *line, unsigned *words) {
    static const unsigned *lines[MOST_THREADS];
    require_alignment((uintptr_t)line, 16);
    lines[thread] = line;
    meet(thread / WARP, WARP);
    for (int i = 0; i < 4; i++) words[i] = lines[thread / WARP * WARP + 8 * i + thread % WARP / 4][thread % 4];
    meet(thread / WARP, WARP);
}

static void run_thread(void) {
    for (;;) {
        switch_over(places[thread], scheduler);
        kernel(arguments);
        has_ended[thread] = 1;
        running--;
        progress++;
    }
}

static void create_thread(void) {
    static ucontext_t context;
    thread = created++;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
    makecontext(&context, run_thread, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void run_in_turns(void) {
    while (created < threads) create_thread();
    for (thread = 0; thread < threads; thread++) has_ended[thread] = 0;
    for (running = threads; running;) {
        long before = progress;
        for (thread = 0; thread < threads; thread++)
            if (!has_ended[thread]) switch_over(scheduler, places[thread]);
        if (progress == before) fail("a barrier that some threads never reach");
    }
}

/* The last block goes first, so that a write past a block's share is not painted over. */
void launch(void (*entry)(void *), void *values, int grid, int size, int waits) {
    kernel = entry, arguments = values, blocks = grid, threads = size;
    for (block = blocks - 1; block >= 0; block--) {
        if (waits) run_in_turns();
        else for (thread = 0; thread < threads; thread++) kernel(arguments);
    }
}
