// The inner loops of a product: a few rows times one panel.
//
// Outputs lie along the vectors and inputs are broadcast. So each sum takes its terms in the order of the
// columns, whatever the tile's shape, and a row's result does not depend on the rows beside it.

typedef Floats TileSums[TILE_ROWS][PANEL_VECTORS];

// Weights are asked for ahead of their use, by `pace` bytes for each cache line that is read.
typedef struct {
    const char *next;
    long pace;
} Lookahead;

typedef struct {
    const Panels *weights;
    const char *panel;
    const char *x; // floats, or codes if they are rounded
    long x_stride; // in bytes
    const Summary *summaries;
    long groups;
    Lookahead ahead;
    TileSums totals;
} Tile;

INLINE void look_ahead(Lookahead *ahead, int lines) {
    UNROLLED for (int line = 0; line < lines; line++) prefetch(ahead->next + line * ahead->pace);
    ahead->next += lines * ahead->pace;
}

// Which part of a panel a pass over it computes. All but `first` are constants.
typedef struct {
    enum Format format;
    int rows, vectors, first;
} Shape;

#define EACH_ROW UNROLLED for (int r = 0; r < shape.rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < shape.vectors; v++)

INLINE int lines_in(int vectors) { return pieces(vectors * sizeof(Floats), LINE); }

INLINE void float_sums(Shape shape, const Tile *tile, const char *words, long group,
                       Lookahead *ahead, TileSums sums) {
    int step = columns_in_word(shape.format);
    const char *x = tile->x + group * tile->weights->group * sizeof(float);
    EACH_ROW EACH_VECTOR sums[r][v] = 0;
    ROLLED for (long left = tile->weights->group; left > 0; left -= step, words += WORD_ROW) {
        look_ahead(ahead, lines_in(shape.vectors));
        UNROLLED for (int column = 0; column < step; column++, x += sizeof(float)) {
            __asm__ volatile("" : "+r"(words), "+r"(x)); // load words again: no register can keep them
            Floats weights[PANEL_VECTORS];
            EACH_VECTOR weights[v] = widen(shape.format, words, shape.first + v, column);
            EACH_ROW {
                Floats input = LOAD(float, x + r * tile->x_stride);
                EACH_VECTOR sums[r][v] = multiply_add(weights[v], input, sums[r][v]);
            }
        }
    }
}

INLINE void integer_sums(Shape shape, const Tile *tile, const char *words, long group,
                         Lookahead *ahead, TileSums sums) {
    int step = columns_in_word(shape.format);
    const char *x = tile->x + group * tile->weights->group;
    Ints exact[TILE_ROWS][PANEL_VECTORS];
    EACH_ROW EACH_VECTOR exact[r][v] = tile->summaries[r * tile->groups + group].offset;
    ROLLED for (long left = tile->weights->group; left > 0; left -= step, x += step, words += WORD_ROW) {
        look_ahead(ahead, lines_in(shape.vectors));
        Words codes[PANEL_VECTORS];
        EACH_VECTOR codes[v] = load_words(words, shape.first + v);
        EACH_ROW {
            Words input = LOAD(uint32_t, x + r * tile->x_stride);
            if (shape.format == INT8) {
                EACH_VECTOR exact[r][v] = dot_bytes(exact[r][v], codes[v], input);
                continue;
            }
            Words odd_input = LOAD(uint32_t, x + r * tile->x_stride + 4);
            EACH_VECTOR {
                Words even = codes[v] & 0x0f0f0f0f, odd = codes[v] >> 4 & 0x0f0f0f0f;
                exact[r][v] = dot_nibbles(exact[r][v], even, input, odd, odd_input);
            }
        }
    }
    EACH_ROW EACH_VECTOR sums[r][v] = CONVERT(Floats, exact[r][v]);
}

// Adds up a quantised panel's groups, each with its own scale and zero point.
INLINE void scaled_sums(Shape shape, bool rounded, bool has_zeros, Tile *tile, Lookahead *ahead) {
    const char *words = tile->panel;
    long word_bytes = tile->weights->group / columns_in_word(shape.format) * WORD_ROW;
    EACH_ROW EACH_VECTOR tile->totals[r][shape.first + v] = 0;
    ROLLED for (long group = 0; group < tile->groups; group++, words += tile->weights->group_bytes) {
        TileSums sums;
        if (rounded) integer_sums(shape, tile, words, group, ahead, sums);
        else float_sums(shape, tile, words, group, ahead, sums);
        look_ahead(ahead, lines_in(shape.vectors * (1 + has_zeros) / (1 + rounded)));
        const Summary *summaries = tile->summaries + group;
        const char *scales = words + word_bytes;
        if (has_zeros) EACH_VECTOR {
            Floats zero = load_scales(shape.format, rounded, scales, PANEL_VECTORS + shape.first + v);
            EACH_ROW sums[r][v] = multiply_add(-zero, summaries[r * tile->groups].sum, sums[r][v]);
        }
        EACH_VECTOR {
            Floats scale = load_scales(shape.format, rounded, scales, shape.first + v);
            EACH_ROW {
                Floats both = rounded ? scale * summaries[r * tile->groups].scale : scale;
                Floats *total = &tile->totals[r][shape.first + v];
                *total = multiply_add(sums[r][v], both, *total);
            }
        }
    }
}

// Integer tiles hold unpacked weights in registers too, so they are smaller.
INLINE int pass_vectors(bool rounded, int rows) { return tile_vectors(rounded ? rows + 1 : rows); }
INLINE int tile_height(bool rounded) { return rounded ? 4 : TILE_ROWS; }

INLINE void multiply_tile(enum Format format, bool rounded, int rows, Tile *tile) {
    if (rows > tile_height(rounded) || (rounded && format < INT8)) return; // spares the compiler
    Lookahead ahead = tile->ahead;
    Shape shape = {format, rows, pass_vectors(rounded, rows)};
    ROLLED for (shape.first = 0; shape.first < PANEL_VECTORS; shape.first += shape.vectors) {
        if (has_scales(format)) {
            scaled_sums(shape, rounded, format != FP8 && tile->weights->has_zeros, tile, &ahead);
            continue;
        }
        TileSums sums;
        float_sums(shape, tile, tile->panel, 0, &ahead, sums);
        EACH_ROW EACH_VECTOR tile->totals[r][shape.first + v] = sums[r][v];
    }
    tile->ahead = ahead;
}

// Fills the first `rows` of `tile->totals`.
static __attribute__((noinline)) void multiply(Tile *tile, int rows) {
    enum Format format = tile->weights->format;
    if (tile->weights->rounds_input) {
        WITH_CONSTANT_FORMAT(format, WITH_CONSTANT_ROWS(rows, multiply_tile(FORMAT, true, ROWS, tile)));
    } else {
        WITH_CONSTANT_FORMAT(format, WITH_CONSTANT_ROWS(rows, multiply_tile(FORMAT, false, ROWS, tile)));
    }
}
