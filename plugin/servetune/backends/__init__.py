"""The runtimes that engines are built for. Each quantizes, builds, loads and runs."""
