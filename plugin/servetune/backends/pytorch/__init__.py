"""A private copy of the module in 16 bits, replayed as CUDA graphs. It needs no export."""
