"""Running the released code, or today's, in processes of its own.

The tests of this folder see today's code only as a user or an older process does.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import servetune

RELEASED = "37c46ed"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Release:
    plugin: Path
    """The folder that holds the package."""

    def python(self, *arguments, home=None, **options):
        """Gives what was printed. `home` is the store."""
        env = os.environ | {"PYTHONPATH": str(self.plugin)}
        if home:
            env["SERVETUNE_HOME"] = str(home)
        command = [sys.executable, "-P", *map(str, arguments)]
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=900, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def command(self, *arguments, home=None):
        return self.python("-m", "servetune", *arguments, home=home)

    def status(self, home, *model):
        return json.loads(self.command("status", *model, "--json", home=home))

    def ask(self, script, *arguments):
        """What a file of `scripts` finds out about this release."""
        return json.loads(self.python(HERE / "scripts" / script, *arguments))

    def value(self, module, expression):
        """For the released code alone, whose modules stay where they are."""
        code = f"import json, {module} as m; print(json.dumps(eval({expression!r}, vars(m))))"
        return json.loads(self.python("-c", code))


TODAY = Release(Path(servetune.__file__).parents[1])
