"""What a config would need and cost on a GPU, asked of its compiler on any machine."""
