"""Files that go into the archives. None of them knows of ServeTune."""
