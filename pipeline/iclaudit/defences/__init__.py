"""Models that are built to come with a proof."""
