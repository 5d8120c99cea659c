void *malloc(unsigned long), free(void *), *memcpy(void *, const void *, unsigned long);

/* `data` holds the words, and then pairs: a word's position, and the tensor whose address is to
   be added to it. Tensor -1 is the words themselves. A command is a function, the number of its
   integer arguments, DOUBLES doubles, and those integers. */
struct program { long command_count, first_command, word_count, address_count, data[]; };

/* Returns non-zero if a command has no result. No input has been changed. */
int run_commands(const struct program *program, const long *tensors, int threads) {
    long *words = malloc(program->word_count * sizeof *words);
    if (!words) return 1;
    memcpy(words, program->data, program->word_count * sizeof *words);
    const long *pair = program->data + program->word_count;
    for (long k = 0; k < program->address_count; k++, pair += 2)
        words[pair[0]] += pair[1] < 0 ? (long)words : tensors[pair[1]];
    const long *command = words + program->first_command;
    int failed = 0;
    for (long k = 0; k < program->command_count && !failed; k++) {
        const long *integers = command + 2 + DOUBLES;
        failed = call((void *)command[0], command[1], integers, (double *)command + 2, threads);
        command = integers + command[1];
    }
    free(words);
    return failed;
}

struct matmul {
    void (*sgemm)(const char *, const char *, const int *, const int *, const int *, const float *,
                  const float *, const int *, const float *, const int *, const float *, float *,
                  const int *);
    long rows, columns, bias_stride;
    int m, n, k, a_leading, b_leading;
    char a_form, b_form;
};

/* As torch's `addmm` does it: the bias is copied into each row, and BLAS adds the product. */
int matmul(const struct matmul *plan, const float *a, const float *b, const float *bias,
           float *restrict c, int threads) {
    for (long row = 0; bias && row < plan->rows; row++)
        for (long column = 0; column < plan->columns; column++)
            c[row * plan->columns + column] = bias[column * plan->bias_stride];
    float alpha = 1, beta = bias != 0;
    plan->sgemm(&plan->a_form, &plan->b_form, &plan->m, &plan->n, &plan->k, &alpha, a,
                &plan->a_leading, b, &plan->b_leading, &beta, c, &plan->m);
    return 0;
}
