"""What a run keeps on disk: its folder, its config and its curves."""
