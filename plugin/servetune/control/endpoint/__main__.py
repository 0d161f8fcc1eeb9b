"""`python -m servetune.control.endpoint METHOD URI`, as ServeTuneEndpoint.java runs it."""

import json
import sys

from servetune.control.endpoint.routes import answer

code, document = answer(sys.argv[1], sys.argv[2])
print(code, json.dumps(document, indent=2), sep="\n")
