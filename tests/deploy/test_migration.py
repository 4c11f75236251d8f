import re

from baton.cli.main import SERVERS, server_command
from tests.deploy.chart import ROOT

FLAG = re.compile(r"`(--[a-z-]+)")


def test_the_migration_tables_name_flags_that_exist_and_lack_none_that_does():
    known = {name for command in SERVERS for option in server_command(command).params for name in option.opts}
    _, *sections = (ROOT / "docs/migration.md").read_text().split("\n## ")
    shared, table, dropped, lacking = sections
    ours = FLAG.findall(shared + "".join("".join(row.split("|")[3:]) for row in table.splitlines()))
    assert len(ours) > 40 and set(ours) - known == set()
    assert set(FLAG.findall(dropped + lacking)) & known == set()
