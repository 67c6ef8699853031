"""Config, the command line, the four jobs and their reports."""
