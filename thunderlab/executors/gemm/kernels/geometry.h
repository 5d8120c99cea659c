// The sizes of a convolution.

// Mirrors `Geometry.plan` in Python. Tensors are contiguous; channels are counted per group.
// A dilation may be negative, which is how the input's gradient flips the weight.
typedef struct {
    i64 workers, images, groups, channels, height, width, filters, out_height, out_width;
    i64 taps_down, taps_across, stride_down, stride_across, pad_down, pad_across, dilation_down,
        dilation_across;
    i64 channels_last;  // only a depthwise convolution may be
} Convolution;
