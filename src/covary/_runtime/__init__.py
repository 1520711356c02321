"""Support for every layer that knows nothing of GPs: graph capture, tensors, checks, memory, processes and files."""
