"""The facts that a decision needs when no run is under way, as for `pinfold explain` and the learner."""

from collections.abc import Sequence

from pinfold._facts import answers, name_files
from pinfold._policy.decisions import Fact
from pinfold._policy.decisions import network_operations as network
from pinfold._policy.decisions.file_operations import IsOwnSocket


def fetch(fact: Fact, names: Sequence[str] = ()) -> object:
    """The sandbox has no sockets, and nothing is looked up: `names` stand for whichever address is asked about."""
    match fact:
        case network.NamesOf():
            return list(names), []
        case network.FormerNamesOf() | network.OwnListeners():
            return []
        case network.NameServers():
            return name_files.name_servers()
        case network.InHostsFile():
            return name_files.is_in_hosts_file(fact.name)
        case IsOwnSocket():
            return False
    return answers.about_files(fact)
