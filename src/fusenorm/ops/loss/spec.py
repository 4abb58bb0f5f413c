"""What the loss's kernels and their launches both need."""

STEP = 4096  # the columns that PyTorch's threads take at once, and those of one program of the backward
