// The limits that the kernels are measured against: reading memory, and multiplying in registers.

typedef struct {
    const Probe *op;
    long share;
} ProbeJob;

static void probe(const void *arguments, long index, void *own) {
    const ProbeJob *job = arguments;
    Floats sums[12];
    UNROLLED for (int v = 0; v < 12; v++) sums[v] = v;
    const char *memory = job->op->memory + index * job->share;
    for (long i = 0; i + WORD_ROW <= job->share; i += WORD_ROW) {
        Lookahead ahead = {memory + i + STREAM_AHEAD, LINE};
        look_ahead(&ahead, lines_in(PANEL_VECTORS));
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[v] += widen(FLOAT32, memory + i, v, 0);
    }
    for (long round = 0; round < job->op->rounds; round++)
        UNROLLED for (int v = 0; v < 12; v++) sums[v] = multiply_add(sums[v], 0.5f, 3.0f);
    UNROLLED for (int v = 1; v < 12; v++) sums[0] += sums[v];
    job->op->results[index] = sum_of_lanes(sums[0]);
}

long probe_flops_per_round(void) { return 2 * 12 * LANES; }

void run_probe(Threads *threads, const Probe *op) {
    ProbeJob job = {op, op->bytes / threads->count};
    in_parallel(threads, probe, &job, threads->count);
}
