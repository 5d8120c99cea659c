"""The joint forward and backward graph, and the min-cut partitioner that splits it."""
