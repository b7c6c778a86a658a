import re
from pathlib import Path

from apex.store.address import DEFAULT_URL


def test_the_manuals_examples_run(url, name):
    page = (Path(__file__).parents[2] / "docs" / "replay.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert f'"{DEFAULT_URL}"' in program
    names = {}
    exec(program.replace(DEFAULT_URL, url).replace('"mine"', repr(name)), names)
    assert (len(names["replay"]), len(names["batch"].ids)) == (32, 512)
