"""Files that other programs wrote, read without running their code."""
