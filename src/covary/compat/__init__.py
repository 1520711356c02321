"""All that exists only because GPyTorch has it. `covary.compat.paths` lists the paths under which users import it."""
