// A mixture of experts. Tokens are sorted by expert, so that a chosen expert's weights are read once.

#define MAX_EXPERTS 1024

static void route(const void *arguments, long token) {
    const Experts *op = arguments;
    const float *logits = row_of(op->logits, token);
    int *chosen = op->chosen + token * op->top_k;
    long experts = op->logits.width;
    bool taken[MAX_EXPERTS];
    __builtin_memset(taken, 0, experts);
    for (long rank = 0; rank < op->top_k; rank++) {
        int best = -1;
        for (int expert = 0; expert < experts; expert++)
            if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
        taken[best] = true;
        chosen[rank] = best;
    }

    float odds[MAX_EXPERTS], total = 0;
    for (long i = 0; i < experts; i += LANES)
        store(odds + i, exponential(load_some(logits + i, experts - i) - logits[chosen[0]]));
    for (long expert = 0; expert < experts; expert++)
        if (taken[expert] || !op->normalize) total += odds[expert];
    for (long rank = 0; rank < op->top_k; rank++)
        op->shares[token * op->top_k + rank] = odds[chosen[rank]] / total;
}

// Gives each choice a row, and returns how many blocks those rows make.
static long sort_choices(const Experts *op, long choices) {
    int next_row[MAX_EXPERTS];
    __builtin_memset(next_row, 0, op->logits.width * sizeof *next_row);
    for (long choice = 0; choice < choices; choice++) next_row[op->chosen[choice]]++;
    long blocks = 0;
    for (long expert = 0, first = 0; expert < op->logits.width; expert++) {
        Block rows = {first, next_row[expert], expert};
        long parts = pieces(rows.count, BLOCK_ROWS);
        for (long part = 0; part < parts; part++) op->blocks[blocks++] = part_of(rows, part, parts);
        next_row[expert] = first;
        first += rows.count;
    }
    for (long choice = 0; choice < choices; choice++) op->places[choice] = next_row[op->chosen[choice]]++;
    return blocks;
}

static void hand_out(const void *arguments, long choice) {
    const Experts *op = arguments;
    copy_row(row_of(op->up.x, op->places[choice]), row_of(op->x, choice / op->top_k), op->x.width);
}

static void combine(const void *arguments, long token) {
    const Experts *op = arguments;
    for (long i = 0; i < op->out.width; i += LANES) {
        long left = op->out.width - i;
        Floats sum = 0;
        for (long choice = token * op->top_k; choice < (token + 1) * op->top_k; choice++) {
            Floats answer = load_some(row_of(op->down.out, op->places[choice]) + i, left);
            sum = multiply_add(answer, op->shares[choice], sum);
        }
        store_some(row_of(op->out, token) + i, sum, left);
    }
}

void run_experts(Threads *threads, const Experts *op) {
    long tokens = *op->x.count, choices = tokens * op->top_k;
    for_each(threads, route, op, tokens, op->logits.width * op->top_k);
    long blocks = sort_choices(op, choices);
    for_each(threads, hand_out, op, choices, op->x.width);
    Product up = op->up, down = op->down;
    up.x.count = down.x.count = &choices;
    multiply_blocks(threads, &up, op->blocks, blocks);
    multiply_blocks(threads, &down, op->blocks, blocks);
    for_each(threads, combine, op, tokens, op->out.width * op->top_k);
}
