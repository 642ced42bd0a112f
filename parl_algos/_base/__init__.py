"""What every layer shares: checks, nests, the machine, and atomic and versioned files."""
