/* Hides AVX-512, VNNI and AMX from a process, so that every engine in it chooses its AVX2 kernels.
 *
 * onnxruntime has no setting for that: it asks CPUID. Linux can make that instruction fault where
 * /proc/cpuinfo has the flag cpuid_fault, and the handler here answers in its place.
 *
 *     cc -O2 -shared -fPIC -o /tmp/only_avx2.so benchmarks/only_avx2.c
 *     LD_PRELOAD=/tmp/only_avx2.so python -m benchmarks.quantized
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { EXTENDED_FEATURES = 7 };
static const unsigned char CPUID_OPCODE[] = {0x0F, 0xA2};

static long allow_cpuid(int is_allowed) {
    return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer(int number, siginfo_t *details, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const void *instruction = (const void *)registers[REG_RIP];
    if (details->si_code != SI_KERNEL || memcmp(instruction, CPUID_OPCODE, sizeof CPUID_OPCODE)) {
        signal(number, SIG_DFL); /* A real fault, which ends the process when it repeats. */
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == EXTENDED_FEATURES && subleaf == 0) {
        b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW |
               bit_AVX512VL);
        c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG |
               bit_AVX512VPOPCNTDQ);
        d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
    } else if (leaf == EXTENDED_FEATURES) {
        a = b = c = d = 0; /* AVX-VNNI, and all that came after it. */
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += sizeof CPUID_OPCODE;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
        perror("only_avx2: this machine cannot make CPUID fault");
        exit(EXIT_FAILURE);
    }
}
