// The gradient of an embedding table: rows of the result's gradient, added where they were read.

// Mirrors `_scatter_kernel` in Python. The tensors are the gradient, the indices and the table.
typedef struct {
    i64 workers, rows, width, count, padding_index, clears;
} Scatter;

// Each worker owns a range of the table's rows, and adds to them in the order of the indices.
static int scatter_rows(Team *team, i64 worker) {
    const Scatter *p = team->plan;
    const Matrix grad = floats((float *)team->tensors[0], p->width),
                 table = floats((float *)team->tensors[2], p->width);
    const i64 *indices = (const i64 *)team->tensors[1];
    const i64 first = p->rows * worker / team->workers,
              end = p->rows * (worker + 1) / team->workers;
    if (p->clears) memset(address(table, first, 0), 0, 4 * (end - first) * p->width);
    for (i64 i = 0; i < p->count; i++) {
        i64 row = indices[i];
        if (row < first || row >= end || row == p->padding_index) continue;
        for (i64 j = 0; j < p->width; j += LANES)
            store_part(table, row, j, p->width - j,
                       load_part(table, row, j, p->width - j) +
                           load_part(grad, i, j, p->width - j));
    }
    return DONE;
}

ENTRY_POINT(embedding_gradient, scatter_rows)
