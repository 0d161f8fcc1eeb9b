"""The pipeline for a served module: from its recording, and for its workers."""
