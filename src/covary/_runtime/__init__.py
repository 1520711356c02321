"""What every layer stands on, and that knows nothing of GPs: capture, tensors, checks, memory, processes and files."""
