"""What a job can ask for: one module or package for each task."""
