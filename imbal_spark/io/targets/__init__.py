"""Publishing a result. After a failure at any point, the target holds its old rows or the new rows, whole."""
