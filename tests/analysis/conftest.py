from tests.cli.conftest import cli as cli
from tests.quantised.conftest import converted as converted
