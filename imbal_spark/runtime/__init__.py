"""Access to Spark: session capabilities, SQL fragments, intermediate results, file systems, progress and signals."""
