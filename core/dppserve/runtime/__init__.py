"""What all numerical code stands on: checked arrays, compiled loops, threads, random streams and costs."""
