"""What a long loop saves, and when."""
