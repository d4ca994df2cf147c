"""What every part of a study shares."""
