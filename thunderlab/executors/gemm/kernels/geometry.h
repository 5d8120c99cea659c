// The sizes of a convolution.

// Mirrors `Geometry.plan` in Python. Tensors are dense; channels are counted per group.
// A dilation may be negative, which is how the input's gradient flips the weight. The padding
// is that before the first row and column. The output's size says how much follows the last.
typedef struct {
    i64 workers, images, groups, channels, height, width, filters, out_height, out_width;
    i64 taps_down, taps_across, stride_down, stride_across, pad_down, pad_across, dilation_down,
        dilation_across;
    i64 channels_last, weight_channels_last;  // of gradients, only a depthwise one may be
    EpiloguePlan epilogue;
} Convolution;
