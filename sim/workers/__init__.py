"""Work shared among processes, or given to an executor."""
