"""Text tables, HTML tables and charts for reports."""
