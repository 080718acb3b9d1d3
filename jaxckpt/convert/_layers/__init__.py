"""Tensors and leaves grouped into layers, and the ways in which one layer can fill another."""
