"""What runs in the worker: interception, routing, recording and adoption."""
