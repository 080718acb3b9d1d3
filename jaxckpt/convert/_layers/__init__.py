"""What both matchers share: layers, and the ways in which a PyTorch layer can fill a JAX layer.

`kinds` groups tensors and leaves into layers, and lists the matches between two layers. It asks the
module for each kind of layer: `recurrent`, `attention`, `kernel` and `elementwise`. A matcher picks
among those matches, and records its picks in a `Matching`.
"""
