"""The only thing that workers, builders and the command line share."""
